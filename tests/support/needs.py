"""What a test does when a program that it needs is not installed."""

import os
import shutil

import pytest


def missing(reason):
    """Skips the test, or fails it under CI=true, where everything is meant to be installed."""
    if os.environ.get("CI", "").lower() == "true":
        pytest.fail(f"{reason} (a skip is a failure under CI=true)", pytrace=False)
    pytest.skip(reason)


def program(*names):
    """The path of the first of these programs that is on PATH."""
    for name in names:
        if path := shutil.which(name):
            return path
    return missing(f"{names[0]} is not on PATH")
