"""Files that are private, appear whole or not at all, and are checked when read."""

from __future__ import annotations

import contextlib
import json
import os
import secrets
from pathlib import Path
from typing import TypeVar

import msgspec

from otel_gpu.profiling._store.model import ProfilingError

T = TypeVar("T")


def create(path: Path, content: bytes = b"") -> None:
    """Raises FileExistsError if another writer was first."""
    with open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(content)


def write(path: Path, content: bytes) -> None:
    draft = path.with_name(f"{path.name}.{secrets.token_hex(4)}.tmp")
    try:
        create(draft, content)
        os.replace(draft, path)
    except OSError:
        with contextlib.suppress(OSError):
            draft.unlink()
        raise


def write_json(path: Path, value: object) -> None:
    write(path, json.dumps(value, default=vars).encode() + b"\n")


def read_json(path: Path, kind: type[T]) -> T | None:
    """None if it is missing, and ProfilingError if it is damaged. Fields that a later release adds are ignored."""
    try:
        # msgspec's own parser refuses the lone surrogates that a file name can hold.
        return msgspec.convert(json.loads(path.read_bytes()), kind)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError, RecursionError, msgspec.ValidationError) as error:
        raise ProfilingError(f"{path} is damaged: {error}") from None


def read_if_whole(path: Path, kind: type[T]) -> T | None:
    with contextlib.suppress(ProfilingError):
        return read_json(path, kind)
    return None
