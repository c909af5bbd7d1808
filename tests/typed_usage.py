"""Only the type checker reads this. Under `--strict`, an ignore that is not needed is an error too."""

from collections.abc import AsyncIterator

import torch
from opentelemetry.trace import Span
from typing_extensions import assert_type

import otel_gpu


@otel_gpu.span
def bare(x: int) -> str:
    return str(x)


@otel_gpu.span("name", device=torch.device("cuda"), stream=torch.cuda.current_stream())
async def called(*, x: int) -> AsyncIterator[int]:
    async with otel_gpu.span() as span:
        assert_type(span, Span)
        yield x


with otel_gpu.step() as step:
    assert_type(step, Span)
assert_type(bare(1), str)
assert_type(called(x=1), AsyncIterator[int])
assert_type(otel_gpu.worker(bare)(1), str)
otel_gpu.instrument(torch.nn.ReLU()).remove()

bare("1")  # type: ignore[arg-type]
called(y=1)  # type: ignore[call-arg]
otel_gpu.set_level("loud")  # type: ignore[arg-type]
