"""What a finished span is handed to, on the resolver's thread."""

from __future__ import annotations

from otel_gpu._model.finished import FinishedSpan
from otel_gpu._util.log import own_failure


class Output:
    """Override `write`, and list an instance in `_assembly.py`."""

    def wants_unsampled(self) -> bool:
        """Whether spans that will not be exported are to be measured for it."""
        return False

    def is_on(self) -> bool:
        """Whether it has a use for spans now. It is asked once for many of them."""
        return True

    def write(self, span: FinishedSpan) -> None:
        raise NotImplementedError


registered: list[Output] = []
_on: list[Output] = []


def want_unsampled() -> bool:
    return any(output.wants_unsampled() for output in registered)


def choose() -> None:
    """Before each of the resolver's turns."""
    _on.clear()
    for output in registered.copy():
        try:
            if output.is_on():
                _on.append(output)
        except Exception:
            own_failure()


def write(span: FinishedSpan) -> None:
    for output in _on:
        try:
            output.write(span)
        except Exception:
            own_failure()
