"""Reads the dumps of PyTorch's Flight Recorder, pickled or JSON. Nothing in a pickle is imported or called."""

import contextlib
import json
import pickletools
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta, Struct, ValidationError, convert

MAX_BYTES, MAX_VALUES, MAX_DEPTH = 64 << 20, 5_000_000, 16
_START = re.compile(rb'\x80[\x02-\x05]|[^{]{0,9}\{.*"(pg_config|comm_lib_version|pg_id)"\s*:', re.DOTALL)
_TAKES = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3, "APPEND": 1, "SETITEM": 2}
_Count = Annotated[int, Meta(ge=-1, le=2**63 - 1)]
_Name = Annotated[str, Meta(max_length=1000)]


class Entry(Struct):
    process_group: tuple[_Name, _Name]  # its name and description
    pg_id: _Count  # the group's key in `pg_status`, which can differ between ranks
    profiling_name: _Name
    record_id: _Count
    collective_seq_id: _Count
    p2p_seq_id: _Count
    time_created_ns: _Count
    state: _Name
    retired: bool = False
    timeout_ms: _Count = 600_000
    input_sizes: list[Annotated[list[_Count], Meta(max_length=64)]] = []
    input_dtypes: list[_Name] = []
    frames: Annotated[list[dict[str, _Name | int]], Meta(max_length=5000)] = []  # innermost first


class Dump(Struct):
    pg_config: dict[str, dict[str, str]]
    pg_status: dict[str, dict[str, _Count]] = {}
    entries: list[Entry] = []
    rank: int = -1
    written: int = 0  # the file's time, which copying makes later; 0 if the file could not be read


def among(paths: Iterable[Path]) -> set[Path]:
    """The files that start like a dump, and those named like one but for a number, which may be damaged."""
    patterns, found = {path: re.sub(r"\d+", "0", str(path)) for path in paths if path.is_file()}, {}
    for path in patterns:
        with contextlib.suppress(OSError), path.open("rb") as file:
            found[patterns[path], bool(_START.match(file.read(1 << 14).replace(b"\0", b"")))] = path
    return {path for path in patterns if (patterns[path], True) in found}


def read(path: Path, warn: Callable[[str], None]) -> Dump:
    rank = int((re.findall(r"(?i)rank\D?(\d+)", path.name) or re.findall(r"\d+", path.name) or [-1])[-1])
    try:
        _limit((status := path.stat()).st_size, MAX_BYTES, "bytes")
        _limit(0 if (data := path.read_bytes())[:1] == b"\x80" else sum(map(data.count, b"[{,")))
        level, total = [raw := _unpickle(data) if data[:1] == b"\x80" else json.loads(data)], 0
        for depth in range(MAX_DEPTH + 2):  # a value counts each time that it is referred to
            _limit(depth * bool(level), MAX_DEPTH, "levels of nesting")
            inner = [one for one in level if isinstance(one, dict | list)]
            _limit(total := total + sum(map(len, inner)))
            level = [item for one in inner for item in (one.values() if isinstance(one, dict) else one)]
        dump = convert(raw | {"rank": rank, "written": max(1, status.st_mtime_ns)}, Dump, strict=False)
        groups = {group.get("ranks", "") for group in dump.pg_config.values()} - {"", "[]"}
        if rank < 0 or (groups and not any(re.search(rf"\b{rank}\b", ranks) for ranks in groups)):
            raise ValidationError("its name must hold its global rank, as in rank_3")
        return dump
    except (ValueError, OSError, LookupError, TypeError, AttributeError, RecursionError) as error:
        cause = "" if isinstance(error, ValidationError | OSError) else "it is cut off, damaged or no dump: "
        warn(f"skipped {path}, as a Flight Recorder dump: {cause}{error!s:.200}")
        return Dump({}, rank=rank)


def _limit(count: int, most: int = MAX_VALUES, unit: str = "values, with repeats") -> None:
    if count > most:
        raise ValidationError(f"it has more than {most:,} {unit}")


def _unpickle(data: bytes) -> Any:
    """Builds plain data only. With `pickle.Unpickler`, a few bytes can exhaust the memory or the C stack."""
    stack, marks, memo = list[Any](), list[int](), dict[object, Any]()
    for count, (opcode, value, _) in enumerate(pickletools.genops(data)):
        _limit(count)
        if (name := opcode.name) in ("BINPUT", "LONG_BINPUT", "MEMOIZE"):
            memo[len(memo) if value is None else value] = stack[-1]
        elif name.endswith(("BINGET", "BINUNICODE", "BINFLOAT", "LONG1", "NONE")) or "BININT" in name:
            stack.append(memo[value] if name.endswith("GET") else value)
        elif name.startswith("EMPTY_") or name in ("NEWTRUE", "NEWFALSE"):
            stack.append({"EMPTY_DICT": {}, "NEWTRUE": True, "NEWFALSE": False}.get(name, []))
        elif name == "MARK":
            marks.append(len(stack))
        elif name.startswith(("TUPLE", "APPEND", "SETITEM")):
            start = -_TAKES[name] if name in _TAKES else marks.pop()
            items, stack[start:] = stack[start:], [stack[start:]] * name.startswith("TUPLE")
            if name.startswith("APPEND"):
                stack[-1].extend(items)
            elif name.startswith("SETITEM"):  # keys must be text: numbers' hashes can be made to collide
                stack[-1].update(zip(map(str.__str__, items[::2]), items[1::2], strict=True))
        elif name not in ("PROTO", "FRAME", "STOP"):
            raise ValidationError(f"the pickle holds {name}, and only plain data is loaded")
    return stack.pop()
