"""Tells from a thread's innermost instruction that it waits for the GPU. Asking the stream could end a capture."""

from __future__ import annotations

import dis
import sys
from types import CodeType

from otel_gpu._util.frames import Place

_SYNCHRONIZING = ("torch.cuda", "torch.cuda.streams", "torch.accelerator")
#: These read a tensor's values, or copy from pageable memory, and so wait for all the work on its stream.
_METHODS = frozenset({"item", "tolist", "cpu", "to", "cuda", "nonzero", "equal"})
_BUILTINS = frozenset({"float", "int", "bool"})
_MAKERS = frozenset({"tensor", "as_tensor"})
#: A thread stands in a test of truth only while `__bool__` blocks. Python 3.10 also switches threads there.
_TESTS = ("POP_JUMP_IF", "POP_JUMP_FORWARD_IF", "JUMP_IF", "TO_BOOL", "UNARY_NOT") * (
    sys.version_info >= (3, 11)
)
_MAX_KNOWN = 512
#: By the id of the code, since not all code has a hash. Disassembling a long script takes milliseconds.
_known: dict[int, tuple[CodeType, frozenset[int]]] = {}


def synchronizes(place: Place) -> bool:
    return place.code.co_name == "synchronize" and place.module in _SYNCHRONIZING


def may_read_a_tensor(place: Place) -> bool:
    if place.module == "torch._tensor_str":
        return True
    if (known := _known.get(id(place.code))) is None:
        if len(_known) > _MAX_KNOWN:
            _known.clear()
        known = _known[id(place.code)] = place.code, _reading_offsets(place.code)
    return place.offset in known[1]


def _reading_offsets(code: CodeType) -> frozenset[int]:
    """A call is known by the names that were loaded since the one before."""
    found, reads, makes = set(), False, False
    for each in dis.get_instructions(code):
        name = each.opname
        if name.startswith(_TESTS) or (reads and "CALL" in name):
            found.add(each.offset)
        if name.startswith(("CALL", "STORE", "POP")):
            reads = makes = False
        elif name in ("LOAD_ATTR", "LOAD_METHOD"):
            reads, makes = reads or each.argval in _METHODS, makes or each.argval in _MAKERS
        elif name in ("LOAD_GLOBAL", "LOAD_NAME"):
            reads |= each.argval in _BUILTINS
        elif makes and name in ("LOAD_CONST", "KW_NAMES"):
            keywords = code.co_consts[each.arg or 0]
            reads |= type(keywords) is tuple and "device" in map(str, keywords)
    return frozenset(found)
