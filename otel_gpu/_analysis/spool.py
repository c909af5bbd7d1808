"""Spans kept on disk. Which traces are wanted is known only at the end, and a pipe cannot be read twice."""

from __future__ import annotations

import pickle
import tempfile
from collections.abc import Collection, Iterator

from otel_gpu._analysis.model import Span, TraceError

_BATCH_SPANS = 250
_IN_MEMORY_BYTES = 16 << 20


class Spool:
    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(max_size=_IN_MEMORY_BYTES)  # noqa: SIM115
        self._batch: list[Span] = []
        self._sizes: list[tuple[int, int]] = []  # of each batch's trace ids, and of its spans

    def add(self, span: Span) -> None:
        self._batch.append(span)
        if len(self._batch) == _BATCH_SPANS:
            self._write_batch()

    def spans_of(self, trace_ids: Collection[str] | None, *, or_linking: bool = False) -> Iterator[Span]:
        """Call it after the last `add`. With None, it gives all; `or_linking` adds those that link to the traces."""
        every, wanted = trace_ids is None, set(trace_ids or ())

        def batches() -> Iterator[Span]:
            position = 0
            for ids_size, spans_size in self._sizes:
                self._file.seek(position)
                position += ids_size + spans_size
                if not wanted.isdisjoint(self._file.read(ids_size).decode().split()) or every:
                    yield from map(Span._make, pickle.loads(self._file.read(spans_size)))
            yield from self._batch

        for span in batches():
            is_linking = or_linking and any(one in wanted for one, _ in span.links)
            if every or is_linking or span.trace_id in wanted:
                yield span

    def close(self) -> None:
        self._file.close()

    def _write_batch(self) -> None:
        linked = (trace_id for span in self._batch for trace_id, _ in span.links)
        ids = " ".join({span.trace_id for span in self._batch}.union(linked)).encode()
        spans = pickle.dumps(list(map(tuple, self._batch)), pickle.HIGHEST_PROTOCOL)
        try:
            self._sizes.append((self._file.write(ids), self._file.write(spans)))
        except OSError as error:
            raise TraceError(f"cannot write a temporary file ({error.strerror}); set TMPDIR") from None
        self._batch.clear()
