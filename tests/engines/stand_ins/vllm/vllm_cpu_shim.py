"""A vLLM platform plugin: put this folder on PYTHONPATH, and PyPI's CUDA wheel of vLLM 0.36 serves on any CPU."""


def platform():
    return "vllm_cpu_shim_ops.Platform"
