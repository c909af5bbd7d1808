"""A network of a test's own, in which a program may use default ports, or listen on every address."""

import functools
import shutil
import subprocess
import sys

import pytest


@functools.cache
def prefix():
    """Of a command, which then has nothing but a loopback of its own. Empty where that is not permitted."""
    if shutil.which("unshare") and shutil.which("ip"):
        for flags in ("-n", "-rn"):
            words = ["unshare", flags, "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
            if subprocess.run([*words, "true"], capture_output=True).returncode == 0:
                return words
    return []


def on_loopback_only(*words):
    """The command for `python WORDS` there."""
    if not prefix():
        pytest.skip("it needs a network namespace: unshare, ip, and the right to use them")
    return [*prefix(), sys.executable, *words]
