"""The package as users get it: built, and installed away from the checkout."""

import shutil
import subprocess
import sys

import pytest

from tests.support.needs import program
from tests.support.programs import ROOT


def run(*command, cwd):
    result = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def files(package):
    return {path.relative_to(package) for path in package.rglob("*.*") if path.suffix != ".pyc"}


def wheel(home):
    run(sys.executable, "-m", "build", "--wheel", "--outdir", home, ROOT, cwd=home)
    return next(home.glob("*.whl"))


def git_url(home):
    repository = home / "repository"
    shutil.copytree(ROOT / "otel_gpu", repository / "otel_gpu")
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, repository)
    git = [program("git"), "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for words in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--message", "test"]):
        run(*git, *words, cwd=repository)
    return f"git+{repository.as_uri()}"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_the_installed_package_is_whole_and_runs_the_demo(programs, source):
    site = programs.home / "site"
    run(
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--target",
        site,
        source(programs.home),
        cwd=site.parent,
    )
    assert files(site / "otel_gpu") == files(ROOT / "otel_gpu")
    assert not list(site.glob("*.pth"))
    found = programs.run("print(json.dumps(otel_gpu.__file__))", PYTHONPATH=site).value
    assert found == str(site / "otel_gpu/__init__.py")
    demo = programs.spawn([site / "bin/otel-gpu", "demo"], PYTHONPATH=site, OTEL_GPU_TRACE_DIR=None)
    assert programs.finish(demo).out.count("train_step") == 3


def test_decorated_functions_keep_their_types():
    run(sys.executable, "-m", "mypy", "tests/typed_usage.py", cwd=ROOT)
