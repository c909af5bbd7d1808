"""What a finished span is handed to, on the resolver's thread."""

from __future__ import annotations

from otel_gpu._model.finished import FinishedSpan
from otel_gpu._util.log import own_failure


class Output:
    """Override `write`, and list an instance in `_assembly.py`."""

    def wants_unsampled(self) -> bool:
        """Whether spans that will not be exported are to be measured for it."""
        return False

    def write(self, span: FinishedSpan) -> None:
        raise NotImplementedError


registered: list[Output] = []


def want_unsampled() -> bool:
    return any(output.wants_unsampled() for output in registered)


def write(span: FinishedSpan) -> None:
    for output in registered:
        try:
            output.write(span)
        except Exception:
            own_failure()
