"""Stands in for SGLang's compiled kernels, which it imports by name but does not call on a CPU."""

import signal

signal.signal(signal.SIGUSR2, lambda *_: {}["planted"])  # a test's way to raise an error between two steps


def __getattr__(name):
    if not name.endswith("_cpu"):
        raise AttributeError(name)

    def missing(*args, **kwargs):
        raise NotImplementedError(f"sgl_kernel.{name}")

    return missing
