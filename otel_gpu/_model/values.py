"""Turns whatever a user passes as an attribute into something that OTLP carries and Jaeger shows."""

from __future__ import annotations

import itertools
import json
import math
import numbers
import os
import sys
from collections.abc import Collection, Mapping
from enum import Enum
from typing import Any

from otel_gpu._util.interrupts import reraise_interrupt

MAX_NAME_BYTES = 1024
MAX_TEXT_BYTES = 256 * 1024
MAX_SPAN_BYTES = 1024 * 1024
MAX_ITEMS = 1024
_LEAST_TEXT_BYTES = 64  # what a text keeps even in a span that is full
_CUT = "…[cut]"


def text(value: str, limit: int = MAX_TEXT_BYTES) -> str:
    """Valid UTF-8 of at most `limit` bytes. A longer text keeps its start and its end."""
    if len(value) <= limit and value.isascii():
        return value
    if len(value) > 2 * limit:
        value = value[:limit] + value[-limit:]
    data = value.encode("utf-8", "backslashreplace")
    if len(data) <= limit:
        return data.decode()
    half = (limit - len(_CUT.encode())) // 2
    return data[:half].decode("utf-8", "ignore") + _CUT + data[-half:].decode("utf-8", "ignore")


def number(value: float) -> float | str:
    """A float, or the text for one that is not finite: as a number, that breaks Jaeger's UI."""
    if math.isfinite(value):
        return value
    return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"


def is_tensor(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch._tensor"), "Tensor", ()))


def describe_tensor(tensor: Any) -> str:
    """Type and shape, such as `float32[8, 128]`. It reads no element."""
    shape = "nested" if getattr(tensor, "is_nested", False) else ", ".join(map(str, tensor.shape))
    return f"{str(tensor.dtype).removeprefix('torch.')}[{shape}]"


def size(value: Any) -> int:
    """About how many bytes a cleaned value takes on the wire."""
    if isinstance(value, str):
        return 8 + (len(value) if value.isascii() else 4 * len(value))
    return sum(map(size, value)) if isinstance(value, tuple) else 12


def size_of_all(cleaned: Collection[Any]) -> int:
    """About the bytes of a span's attribute values, with room for their keys. It has no loop in Python, as a rule."""
    if tuple in map(type, cleaned):
        return 64 * len(cleaned) + sum(map(size, cleaned))
    return 64 * len(cleaned) + size("".join(filter(str.__instancecheck__, cleaned)))


def clean(value: Any, room: int = MAX_TEXT_BYTES) -> Any:
    """A text, number, boolean or uniform tuple of them in about `room` bytes, or None to leave it out.

    It never waits for a GPU and never raises. An unknown object goes as its type's name, since its own
    `__str__` might print a tensor.
    """
    kind = type(value)
    if kind is str and len(value) <= _LEAST_TEXT_BYTES and value.isascii():  # as most are
        return value
    if (kind is int and -(2**63) <= value < 2**63) or (kind is float and math.isfinite(value)):
        return value
    room = max(min(room, MAX_TEXT_BYTES), _LEAST_TEXT_BYTES)
    try:
        value = _plain(value)
        if isinstance(value, list | tuple | set | frozenset | range):
            return _sequence(value, room)
        if isinstance(value, dict):
            entries = itertools.islice(value.items(), MAX_ITEMS)
            return text(
                json.dumps({str(_scalar(k, 256)): _scalar(_plain(v), 1024) for k, v in entries}), room
            )
        return _scalar(value, room)
    except Exception:
        reraise_interrupt()
        return f"<{type(value).__name__}>"


def clean_all(attributes: Mapping[Any, Any], room: int = MAX_SPAN_BYTES) -> tuple[dict[str, Any], int]:
    """The attributes cleaned to fit `room` bytes together, and about how many they take."""
    cleaned, used = {}, 0
    for key, value in attributes.items():
        if isinstance(key, str) and key and (value := clean(value, room - used)) is not None:
            cleaned[text(key, MAX_NAME_BYTES)] = value
            used += len(key) + size(value)
    return cleaned, used


def _plain(value: Any) -> Any:
    """Python's own values for NumPy's, and for a tensor in host memory."""
    if type(value) in (str, int, float, bool):
        return value
    if is_tensor(value):
        if value.device.type == "cpu" and value.dim() <= 1 and value.numel() <= MAX_ITEMS:
            return value.tolist()
        return f"{describe_tensor(value)} on {value.device}"
    numpy = sys.modules.get("numpy")
    if numpy is not None and isinstance(value, numpy.ndarray | numpy.generic):
        return value.tolist() if value.ndim <= 1 and value.size <= MAX_ITEMS else describe_tensor(value)
    return value


def _scalar(value: Any, room: int) -> Any:
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, Enum):
        return _scalar(value.value if isinstance(value, str | int) else value.name, room)
    if isinstance(value, str):
        return text(str.__str__(value), room)
    if isinstance(value, numbers.Integral):
        value = int(value)
        if -(2**63) <= value < 2**63:
            return value
        return text(str(value) if value.bit_length() < 2000 else hex(value), room)
    if isinstance(value, numbers.Real):
        return number(float(value))
    if isinstance(value, bytes | bytearray):
        return text(value[: room + 1].decode("utf-8", "backslashreplace"), room)
    kind = type(value)
    if isinstance(value, os.PathLike) or kind.__module__ in ("torch", "uuid", "datetime", "decimal"):
        return text(str(value), room) if "Storage" not in kind.__name__ else f"<{kind.__name__}>"
    return f"<{kind.__name__}>"


def _sequence(values: Any, room: int) -> tuple[Any, ...]:
    items = []
    for value in itertools.islice(values, MAX_ITEMS):
        items.append(_scalar(_plain(value), max(room, _LEAST_TEXT_BYTES)))
        if (room := room - size(items[-1])) <= 0:
            break
    kinds = set(map(type, items))
    if kinds == {int, float}:
        return tuple(map(float, items))
    return tuple(items if len(kinds) == 1 and items[0] is not None else map(str, items))
