"""Runs pytest with another release of torch: `python -m tests.nccl.other_torch 2.14 tests/nccl`.

That torch is installed once, in the user's cache. A thin environment in `build/` puts it ahead of this environment's
packages, so that every process that a test starts has it too. It must be built for the same major version of CUDA.
"""

import fcntl
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

ROOT = Path(__file__).parents[2]
#: What torch 2.14 links against and the newest no longer brings.
LIBRARIES = ["nvidia-curand~=10.4"]


def cached_packages(release):
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "otel-gpu")
    target = cache / f"torch-{release}-{sysconfig.get_config_var('SOABI')}"
    partial = Path(f"{target}.partial")
    cache.mkdir(parents=True, exist_ok=True)
    with open(f"{target}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not target.exists():
            shutil.rmtree(partial, ignore_errors=True)
            install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", partial]
            subprocess.run([*install, f"torch=={release}.*", *LIBRARIES], check=True)
            partial.rename(target)
    return target


def interpreter(release):
    home = ROOT / "build" / f"torch-{release}"
    venv.create(home, clear=True, symlinks=True)
    (packages,) = home.glob("lib/*/site-packages")
    shared = f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})"
    (packages / "other_torch.pth").write_text(f"{cached_packages(release)}\n{shared}\n")
    return home / "bin" / "python"


def main(release, *arguments):
    python = interpreter(release)
    ask = [python, "-c", "import torch; print(torch.__version__)"]
    found = subprocess.run(ask, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()
    if not found.startswith(f"{release}."):
        sys.exit(f"{python} imports torch {found}, not {release}: take the other off PYTHONPATH")
    print(f"torch {found}, with {python}", flush=True)
    os.execv(python, [python, "-m", "pytest", *arguments])


if __name__ == "__main__":
    main(*sys.argv[1:])
