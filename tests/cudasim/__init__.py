"""Builds and loads the simulated CUDA runtime. README.md, beside this file, states its model."""

import ctypes
import functools
import hashlib
import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
BUILD = HERE.parents[1] / "build" / "cudasim"


class UnavailableError(Exception):
    pass


@functools.cache
def has_real_gpu():
    """Whether there is one that torch can use: a driver serves CUDA up to its own major version."""
    from otel_gpu._cuda.facts import versions

    ask = """
import ctypes
driver, version = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
assert driver.cuInit(0) == driver.cuDriverGetVersion(ctypes.byref(version)) == 0
print(version.value // 1000)
"""
    answer = subprocess.run([sys.executable, "-c", ask], capture_output=True)
    cuda = versions()[1]
    return answer.returncode == 0 and cuda is not None and int(answer.stdout) >= int(cuda.split(".")[0])


@functools.cache
def library():
    """The path of the library, built for the CUDA that this environment's torch uses. It brings NCCL and NVML."""
    from otel_gpu._cuda.facts import versions

    cuda = versions()[1]
    if cuda is None or sys.platform != "linux":
        raise UnavailableError(
            "there is no GPU, and the simulated runtime needs a CUDA build of torch on Linux"
        )
    package = importlib.util.find_spec("nvidia")
    folders = ["cu13"] if cuda.startswith("13") else ["cuda_runtime", "cuda_nvcc", "nvml_dev"]
    includes = [
        Path(root, name, "include")
        for root in (package and package.submodule_search_locations) or ()
        for name in (*folders, "nccl")
    ]
    if not any((include / "crt").is_dir() for include in includes):
        raise UnavailableError("the simulated runtime needs CUDA's crt headers: see tests/cudasim/README.md")
    sources = b"".join(source.read_bytes() for source in sorted([*HERE.glob("*.cpp"), *HERE.glob("*.h")]))
    built = BUILD / hashlib.sha256(sources + cuda.encode()).hexdigest()[:12] / "libcuda.so.1"
    if not built.exists():
        if not shutil.which("g++"):
            raise UnavailableError("the simulated runtime needs g++")
        built.parent.mkdir(parents=True, exist_ok=True)
        options = [f"-I{each}" for each in includes]
        _compile(nvml := built.with_name("libnvidia-ml.so.1"), *options, HERE / "nvml.cpp")
        runtime = HERE / "cudasim.cpp", HERE / "nccl.cpp"
        _compile(built, *options, *runtime, "-Wl,--no-as-needed,-rpath,$ORIGIN", nvml)
    return built


def _compile(target, *arguments):
    partial = target.with_name(f"{os.getpid()}.so")
    # The soname makes a dlopen of NVIDIA's library find this one.
    flags = ["-std=c++17", "-O2", "-shared", "-fPIC", "-Wall", f"-Wl,-soname,{target.name}"]
    subprocess.run(["g++", *flags, *arguments, "-o", partial], check=True)
    partial.rename(target)


def environment():
    """What a new process needs in order to have CUDA."""
    return {} if has_real_gpu() else {"LD_PRELOAD": str(library()), "DISABLE_ADDMM_CUDA_LT": "1"}


def load():
    """Gives this process CUDA. It must come before the import of torch."""
    if not has_real_gpu():
        os.environ["DISABLE_ADDMM_CUDA_LT"] = "1"
        ctypes.CDLL(str(library()), ctypes.RTLD_GLOBAL)


def calls(*names):
    """How often those runtime functions have been called in this process."""
    return sum(ctypes.CDLL(None).cudasim_calls(name.encode()) for name in names)


def contexts():
    """The devices on which this process has a context."""
    return [device for device in range(8) if ctypes.CDLL(None).cudasim_contexts() >> device & 1]


def fail(device):
    """Gives the device a sticky error, as an illegal memory access does."""
    ctypes.CDLL(None).cudasim_fail_device(device, 700)


def hold_driver_lock(ms):
    """Holds the lock that nearly every call needs, as loading a kernel does. It returns when it lets go."""
    ctypes.CDLL(None).cudasim_hold_driver_lock(ms)


def busy_until(device=0):
    """When the device's queued work ends, by `time.monotonic_ns()`, or 2**63 - 1 while it waits for other ranks."""
    ask = ctypes.CDLL(None).cudasim_busy_until
    ask.restype = ctypes.c_int64
    return ask(device)


def nccl_fail(error=6):
    """Gives this process's communicators an asynchronous error, by default `ncclRemoteError`."""
    ctypes.CDLL(None).cudasim_nccl_fail(error)


def throttle(device, mask):
    """Has NVML give these reasons for the device's clocks, such as 0x40 for `hw_thermal`."""
    ctypes.CDLL(None).cudasim_throttle(device, mask)


def xid(device, number, instance=-1):
    """An Xid of the whole card, or of that MIG instance. Ours is number 1."""
    ctypes.CDLL(None).cudasim_xid(device, number, instance)


def ecc(device, corrected=0, uncorrected=0):
    """Adds to the card's counts of memory errors."""
    ctypes.CDLL(None).cudasim_ecc(device, corrected, uncorrected)


def nvml_fail(function, error):
    """Has that function of NVML, or all if it is "", return the error from now on. 0 ends that."""
    ctypes.CDLL(None).cudasim_nvml_fail(function.encode(), error)


def nvml_hang(ms):
    """Has every call of NVML block until that much time from now. It returns at once."""
    ctypes.CDLL(None).cudasim_nvml_hang(ms)


def nvml_calls(device):
    """How often NVML has been asked about the device."""
    return ctypes.CDLL(None).cudasim_nvml_calls(device)
