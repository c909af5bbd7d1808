"""Turns gzip, zstd and the binary files of the Collector's file exporter into JSON's bytes."""

from __future__ import annotations

import gzip
import importlib
import io
import json
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from typing import IO, Any

from otel_gpu._analysis.model import TraceError

CHUNK_BYTES = 1 << 18
_ZSTD = b"\x28\xb5\x2f\xfd"
#: Each batch follows its length. It is protobuf or JSON, and may be compressed on its own.
_BATCH = re.compile(rb"(?!\0{4})[\0-\x07]...(\x0a|" + re.escape(_ZSTD) + b")", re.DOTALL)
_MOST_BATCH_BYTES = 1 << 27
_OTHER_FORMATS = {
    rb"PK\x03\x04": "a zip archive; unpack it first",
    rb".{257}ustar[\0 ]": "a tar archive; unpack it first",
    rb"BZh|\xfd7zXZ": "compressed with bzip2 or xz; only gzip and zstd are read",
}


def unpacked(
    stream: IO[bytes], name: str, warn: Callable[[str], None], advance: Callable[[int], None]
) -> Iterator[bytes]:
    source: Any = io.BufferedReader(_Counted(stream, advance), CHUNK_BYTES)
    start, kind, damage = source.peek(8), "", tuple[type[Exception], ...]()
    if start.startswith(b"\x1f\x8b"):
        source, kind, damage = gzip.GzipFile(fileobj=source), "gzip", (gzip.BadGzipFile, zlib.error)
    elif _ZSTD in (start[:4], start[4:8]):
        zstd = importlib.import_module(
            "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
        )
        source, kind, damage = zstd.open(source) if start[:4] == _ZSTD else source, "zstd", (zstd.ZstdError,)
    try:
        start = source.peek(300)
        for signature, cause in _OTHER_FORMATS.items():
            if re.match(signature, start, re.DOTALL):
                raise TraceError(f"{name}: {cause}")
        if not _BATCH.match(start):
            yield from iter(lambda: source.read1(CHUNK_BYTES), b"")
        while header := source.read(4):
            length = int.from_bytes(header, "big")
            if len(batch := source.read(min(length, _MOST_BATCH_BYTES))) < length or len(header) < 4:
                raise EOFError
            if kind == "zstd" and batch.startswith(_ZSTD):
                batch = zstd.open(io.BytesIO(batch)).read(_MOST_BATCH_BYTES)
            yield (batch if batch.startswith(b"{") else _as_json(batch, name)) + b"\n"
    except EOFError:
        warn(f"{name}: the {kind or 'binary'} data is cut off, so spans may be missing")
    except damage as error:
        raise TraceError(f"{name}: damaged {kind} data: {error}") from None


def _as_json(batch: bytes, name: str) -> bytes:
    from google.protobuf import json_format, message  # type: ignore[import-untyped]
    from opentelemetry.proto.trace.v1.trace_pb2 import TracesData

    try:
        return json.dumps(json_format.MessageToDict(TracesData.FromString(batch))).encode()
    except message.DecodeError:
        raise TraceError(
            f"{name}: protobuf that is damaged, or holds metrics or logs and not traces"
        ) from None


class _Counted(io.RawIOBase):
    def __init__(self, stream: IO[bytes], advance: Callable[[int], None]) -> None:
        self._stream, self._advance = stream, advance

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._stream.read(len(buffer))
        buffer[: len(data)] = data
        self._advance(len(data))
        return len(data)
