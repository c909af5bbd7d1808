"""An environment for each engine, in which it serves on a CPU.

The engine is installed once, in the user's cache: its makers' wheel, without the libraries for a GPU. A thin
environment puts it, stand-ins for its compiled operators and its own release of torch ahead of our packages.
"""

import fcntl
import importlib.metadata
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

from tests.nccl import other_torch

RELEASES = {"vllm": "0.36.0", "sglang": "0.5.23"}
STAND_INS = Path(__file__).with_name("stand_ins")
TORCH, TORCHVISION = "2.14", "0.29"
FOR_A_GPU = re.compile(
    "torch|flash|nvidia|nvshmem|nccl|cuda|humming|quack|sgl|tilelang|tokenspeed|tml-|deepseek|smg-|modelscope|py-spy"
    "|timm|fastsafe|instant|pynv",
    re.IGNORECASE,
)


def cached_packages(engine):
    cache = other_torch.cached_packages(TORCH).parent
    target = cache / f"{engine}-{RELEASES[engine]}-{sysconfig.get_config_var('SOABI')}"
    partial = Path(f"{target}.partial")
    with open(f"{target}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not target.exists():
            shutil.rmtree(partial, ignore_errors=True)
            install = [sys.executable, "-m", "uv", "pip", "install", "--quiet", "--system-certs"]
            install += ["--target", partial]
            wheels = [f"{engine}=={RELEASES[engine]}", f"torchvision=={TORCHVISION}.*"]
            subprocess.run([*install, "--no-deps", *wheels], check=True)
            (wheel,) = importlib.metadata.distributions(name=engine, path=[str(partial)])
            needs = [each for each in wheel.requires if "extra ==" not in each and not FOR_A_GPU.match(each)]
            needs += ["opentelemetry-sdk", "opentelemetry-exporter-otlp"]  # to match the API that it brings
            (partial / "excluded.txt").write_text("torch\ntriton\n")
            subprocess.run([*install, "--excludes", partial / "excluded.txt", *needs], check=True)
            partial.rename(target)
    return target


def scripts(engine, home):
    """Makes the thin environment, and gives its `bin`."""
    venv.create(home, clear=True, symlinks=True)
    (packages,) = home.glob("lib/*/site-packages")
    cached = cached_packages(engine)
    paths = [STAND_INS / engine, cached, other_torch.cached_packages(TORCH), other_torch.ROOT]
    lines = [*map(str, paths), f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})"]
    (packages / "engine.pth").write_text("\n".join(lines) + "\n")
    body = (cached / "bin" / engine).read_text().partition("\n")[2]
    (home / "bin" / engine).write_text(f"#!{home / 'bin' / 'python'}\n{body}")
    (home / "bin" / engine).chmod(0o755)
    return home / "bin"
