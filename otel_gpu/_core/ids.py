"""Trace and span ids that leave the program's `random` alone."""

from __future__ import annotations

import random

_random = random.Random()
after_fork = _random.seed


class IdGenerator:
    def generate_trace_id(self) -> int:
        return _random.getrandbits(128) or 1

    def generate_span_id(self) -> int:
        return _random.getrandbits(64) or 1

    def is_trace_id_random(self) -> bool:
        return True


class FixedIds(IdGenerator):
    """For one span, whose ids are known beforehand."""

    def __init__(self, trace_id: int, span_id: int) -> None:
        self._trace_id, self._span_id = trace_id, span_id

    def generate_trace_id(self) -> int:
        return self._trace_id

    def generate_span_id(self) -> int:
        return self._span_id
