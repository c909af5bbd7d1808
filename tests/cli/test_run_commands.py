"""`otel-gpu run` with something other than a Python script."""

import os
import sys

import pytest

from tests.support.programs import named


@pytest.mark.parametrize("word", ["serve", "bin/serve"])
def test_a_command_is_executed_and_its_python_traced(programs, word):
    script = programs.write("otel_gpu.span('work')(dir)()\nprint(json.dumps(sys.argv[1:]))\nexit(3)")
    for folder in ("bin", "serve"):  # a checkout has a folder with its command's name
        (programs.home / folder).mkdir()
    (command := programs.home / "bin/serve").write_text(f'#!/bin/sh\n"{sys.executable}" "{script}" "$@"\n')
    command.chmod(0o755)
    path = f"{command.parent}{os.pathsep}{os.environ['PATH']}"
    result = programs.command("run", word, "-m", "a b", status=3, PATH=path)
    assert result.value == ["-m", "a b"] and named(result.spans, "work")


def test_a_word_that_is_neither_is_named(programs):
    assert "can't open vlmm: No such file or directory, and it is no command on PATH" in (
        programs.command("run", "vlmm", "serve", status=2).err
    )
