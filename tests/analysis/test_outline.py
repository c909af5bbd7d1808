"""What a step's span says of its iteration under OTEL_GPU_RANKS."""

from otel_gpu._model import names
from otel_gpu._model.finished import FinishedSpan
from otel_gpu._outputs import outline


def test_an_evaluation_keeps_the_time_of_its_calls_but_not_of_its_waits():
    def span(name, start_ms, end_ms, role):
        return FinishedSpan(name, start_ms * 10**6, end_ms * 10**6, 0, None, None, role)

    spans = [
        span("evaluation", 0, 500, names.EVALUATION_ROLE),
        span("forward", 0, 400, names.FORWARD_ROLE),
        span("collective_wait", 350, 400, names.WAIT_ROLE),
        span("forward", 500, 530, names.FORWARD_ROLE),
    ]
    times = outline._own_times(span("step", 500, 600, names.STEP_ROLE), spans)
    assert times == {"evaluation": 450, "forward": 30, "step": 70}
