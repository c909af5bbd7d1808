"""Starts an engine on a CPU and on loopback, with a tiny model of random weights."""

import contextlib
import json
import os
import signal
import subprocess
import time
import urllib.error
import urllib.request
from pathlib import Path

from tests.engines import environments
from tests.support.backends import free_address
from tests.support.programs import Programs, spans_in

VLLM = {
    "dtype": "float32",
    "max_model_len": 512,
    "enforce_eager": True,
    "compilation_config": {"custom_ops": ["none"]},
    "kernel_config": {"enable_jit_warmup": False},
    "kv_cache_memory_bytes": 10**8,
}
_SGLANG = (
    "--device cpu --attention-backend torch_native --sampling-backend pytorch --dtype float32 --context-length 512 "
    "--disable-overlap-schedule --sleep-on-idle --served-model-name tiny"
)
_SETTINGS = {
    **dict.fromkeys(("DO_NOT_TRACK", "VLLM_NO_USAGE_STATS", "HF_HUB_OFFLINE", "TORCHDYNAMO_DISABLE"), 1),
    **dict.fromkeys(("VLLM_HOST_IP", "SGLANG_HOST_IP"), "127.0.0.1"),
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "SGLANG_USE_CPU_ENGINE": 1,
    "CUDA_VISIBLE_DEVICES": -1,  # with an empty one, vLLM expects a GPU to come
    "PYTHONDONTWRITEBYTECODE": None,  # compiling the sources takes most of a start
    "PYTHONPATH": None,
}
_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def write_model(folder, layers=2, width=96):
    """A Llama whose words are w0 to w383, and which never stops by itself. Three ranks can share it."""
    import tokenizers
    import torch
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": width, "intermediate_size": 2 * width, "num_hidden_layers": layers}
    config = transformers.LlamaConfig(
        vocab_size=384, num_attention_heads=3, head_dim=32, initializer_range=0.2, eos_token_id=None, **sizes
    )
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(384)}, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    return folder


def prompt(length, first=1):
    return " ".join(f"w{(first + 7 * n) % 383 + 1}" for n in range(length))


class Launch:
    """One start of a program in an engine's environment. Its output goes to a file."""

    def __init__(self, engine, home, words, traced=True, **settings):
        home.mkdir(exist_ok=True)
        scripts, programs = environments.scripts(engine, home / "environment"), Programs(home, False)
        self.folder, self._log = programs.folder, home / "output.txt"
        own = {"PATH": f"{scripts}{os.pathsep}{os.environ['PATH']}", "XDG_CACHE_HOME": home / "cache"}
        environment = programs.environment(**_SETTINGS | own | settings)
        command = [*[scripts / "python", "-m", "otel_gpu", "run"] * traced, *words]
        if not traced and words[0] != engine:
            command.insert(0, "python")
        with open(self._log, "w") as log:
            self.process = subprocess.Popen(
                list(map(str, command)),
                env=environment,
                cwd=home,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    @property
    def output(self):
        return self._log.read_text()

    def spans(self, records=False):
        return spans_in(self.folder, records)

    def wait_until(self, condition, seconds=900):
        deadline = time.monotonic() + seconds
        while not (found := condition()):
            assert self.process.poll() is None and time.monotonic() < deadline, self.output[-3000:]
            time.sleep(0.2)
        return found

    def stop(self):
        self.process.terminate()
        return self.process.wait(120)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()


class Server(Launch):
    def __init__(self, engine, home, model, *flags, **settings):
        self.address = free_address()
        words = ["-m", "sglang.launch_server", "--model-path", model, *_SGLANG.split()]
        if engine == "vllm":
            words = ["vllm", "serve", model, "--served-model-name", "tiny"]
            for name, value in VLLM.items():
                text = value if isinstance(value, str) else json.dumps(value)
                words += [f"--{name.replace('_', '-')}", *[text] * (value is not True)]
        words += ["--host", "127.0.0.1", "--port", self.address.rpartition(":")[2], *flags]
        super().__init__(engine, Path(home), words, **settings)

    def __enter__(self):
        try:
            self.wait_until(self._is_ready)
        except BaseException:
            self.__exit__()
            raise
        return self

    def _is_ready(self):
        with contextlib.suppress(urllib.error.URLError, ConnectionError):
            return _OPENER.open(f"http://{self.address}/health", timeout=60).close() is None

    def open(self, text, tokens, trace=None, flags="01", **more):
        """`trace` is a number, for the caller's trace and span."""
        body = {"model": "tiny", "prompt": text, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
        headers = {"Content-Type": "application/json"}
        if trace is not None:
            headers["traceparent"] = f"00-{trace:032x}-{trace:016x}-{flags}"
        url = f"http://{self.address}/v1/completions"
        return _OPENER.open(
            urllib.request.Request(url, json.dumps(body | more).encode(), headers), timeout=200
        )

    def complete(self, *args, **kwargs):
        with self.open(*args, **kwargs) as answer:
            return json.load(answer)
