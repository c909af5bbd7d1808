"""The program behaves as it would untraced."""

import copy
import io
import pickle
import random

import pytest
import torch

from otel_gpu import span
from otel_gpu.testing import capture


@pytest.mark.parametrize("provider", ["ours", "the application's"])
def test_seeded_ranks_get_unique_ids_and_their_own_random_numbers(programs, receiver, provider):
    theirs = """
        from opentelemetry import trace
        from otel_gpu._export import otlp, senders, transports
        class Exporter(transports.OtlpSender):  # the SDK's own draws from `random`, for any span
            def export(self, spans):
                self.send(senders.Batch([(span, span.resource) for span in spans]), 30)
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor
        trace.set_tracer_provider(TracerProvider())
        trace.get_tracer_provider().add_span_processor(BatchSpanProcessor(Exporter(otlp.destination("traces"))))
    """
    code = """
        import random
        random.seed(42)
        numbers = []
        for _ in range(5):
            with otel_gpu.span("outer"), otel_gpu.span("inner"):
                numbers.append(random.random())
            assert otel_gpu.flush(30)
        print(numbers)
    """
    code = ("\n        otel_gpu.configure()" if provider == "ours" else theirs) + code
    settings = receiver.settings("http/protobuf") | {"OTEL_METRICS_EXPORTER": "otlp"}
    ranks = [programs.start(code, **settings, RANK=rank) for rank in range(2)]
    untraced = random.Random(42)
    assert [programs.finish(rank).value for rank in ranks] == [[untraced.random() for _ in range(5)]] * 2
    assert len({each.span_id for each in receiver.spans}) == 20
    assert len({each.trace_id for each in receiver.spans}) == 10


@span
def double(x):
    return 2 * x


class Net(torch.nn.Linear):
    @span("net")
    def forward(self, x):
        return super().forward(x)


def test_decorated_functions_and_models_are_pickled_copied_and_saved():
    net, x, saved = Net(2, 2), torch.ones(2), io.BytesIO()
    net.block = span("kept on the model")
    with capture() as spans, net.block:
        expected = net(x)
        torch.save(net, saved)
        saved.seek(0)
        for twin in (copy.deepcopy(net), torch.load(saved, weights_only=False)):
            assert torch.equal(twin(x), expected)
        assert pickle.loads(pickle.dumps(double))(2) == 4
    assert [s.name for s in spans if "[" not in s.name and "checkpoint" not in s.name] == [
        "kept on the model",
        "net",
        "net",
        "net",
        "double",
    ]


def test_cloudpickle_carries_every_kind_to_another_process(programs):
    programs.run(
        """
        import cloudpickle

        @otel_gpu.span
        def plain(): return 1
        @otel_gpu.span("generator", attributes={"a": 1}, device="cpu")
        def generator(): yield 2
        @otel_gpu.span
        async def coroutine(): return 3
        @otel_gpu.span
        async def stream(): yield 4

        otel_gpu.configure()
        plain()
        open("functions.pickle", "wb").write(cloudpickle.dumps([plain, generator, coroutine, stream]))
        """
    )
    result = programs.run(
        """
        import asyncio, pickle
        otel_gpu.configure()
        plain, generator, coroutine, stream = pickle.load(open("functions.pickle", "rb"))
        async def main():
            return [plain(), *generator(), await coroutine(), *[each async for each in stream()]]
        print(asyncio.run(main()))
        """
    )
    assert result.value == [1, 2, 3, 4]
    assert [each["name"] for each in result.spans] == ["plain", "plain", "generator", "coroutine", "stream"]


@pytest.mark.parametrize(
    "broken",
    [
        "_core.ranks.current",
        "_core.device.Segment",
        "_core.device.Segment.close",
        "_core.resolver.submit_span",
        "_core.device.DeviceUsage.figures",
        "_model.finished.FinishedSpan.figures",
        "_core.failures.describe",
        "_core.failures.Failure.mark",
        "_export.records.weigh",
    ],
)
def test_a_bug_in_the_library_gets_one_warning_and_the_program_goes_on(programs, broken):
    code = f"""
        from opentelemetry import trace
        otel_gpu.configure()
        otel_gpu.{broken} = lambda *args, **kwargs: [][0]

        @otel_gpu.span
        def tokens():
            yield 1
            yield 2

        for _ in range(3):
            with otel_gpu.span("block") as current:
                current.set_attribute("a", 1)
                assert list(tokens()) == [1, 2]
            try:
                otel_gpu.span("failing")(lambda: int("text"))()
            except ValueError as error:
                assert error.__context__ is None
            assert trace.get_current_span() is trace.INVALID_SPAN
        print(42)
    """
    result = programs.finish(programs.start(code), failures=1)
    assert (result.value, len(result.warnings)) == (42, 1)
