"""Seeded traces of services: requests arrive, wait for a worker or a batch, and are served."""

import heapq
import random

from tests.analysis.samples import span


def arrivals(rng, count, gap_ms, shape="random"):
    now = 0
    for number in range(count):
        yield now
        burst = 8 * gap_ms * (number % 8 == 7) + 0.05
        now += {"random": rng.expovariate(1 / gap_ms), "even": gap_ms, "bursts": burst}[shape]


def served(
    work=lambda n, rng: 20,
    *,
    count=300,
    gap_ms=50,
    shape="random",
    workers=1,
    queue="queue",
    seed=0,
    start=0,
    fails=lambda n, rng: None,
):
    """`work` gives a request's milliseconds, or those and its attributes. With no `queue`, it has no children."""
    rng, free, spans = random.Random(seed), [0] * workers, []
    for number, at in enumerate(arrivals(rng, count, gap_ms, shape)):
        ms, more = given if isinstance(given := work(number, rng), tuple) else (given, {})
        ms = ms * rng.lognormvariate(0, 0.05) + rng.expovariate(3) + 400 * (number == 0 and seed % 2)
        wait = max(0, free[0] - at)
        heapq.heapreplace(free, at + wait + ms)
        failure = {}
        if error := fails(number, rng):
            failure, more = {"status": {"code": 2, "message": error[1]}}, more | {"error.type": error[0]}
        spans.append(
            call := span("request", start + at, wait + ms, more=more | {"number": number}, **failure)
        )
        if queue:
            spans.append(span(queue, start + at, wait, parent=call))
            more = {"error.type": more.get("error.type")}
            spans.append(span("infer", start + at + wait, ms, parent=call, more=more, **failure))
    return spans


def in_any_order(gap_ms, queue, seed):
    """Two workers that take whichever request they like."""
    rng, free, spans = random.Random(seed), [0, 0], []
    coming = list(arrivals(rng, 200, gap_ms))
    while coming:
        now = max(free[0], coming[0])
        coming.remove(at := rng.choice([one for one in coming if one <= now]))
        heapq.heapreplace(free, now + (ms := rng.uniform(20, 60)))
        spans.append(call := span("request", at, now + ms - at))
        spans += (
            [span(queue, at, now - at, parent=call), span("infer", now, ms, parent=call)] if queue else []
        )
    return spans


def link(to):
    return {"traceId": to["traceId"], "spanId": to["spanId"]}


def batched(reload_ms=lambda n: 0, *, count=400, gap_ms=10, linked_from="both", seed=0):
    """Each batch is a trace of its own, which gathers for 10 ms and takes up to 16 requests."""
    rng, spans, now = random.Random(seed), [], 0
    waiting = list(arrivals(rng, count, gap_ms))
    for number in range(count):
        if not waiting:
            break
        now = max(now, waiting[0]) + 10
        taken = [at for at in waiting[:16] if at <= now]
        del waiting[: len(taken)]
        ms = reload_ms(number) + rng.uniform(20, 30) + len(taken)
        calls = [span("request", at, now + ms - at + 0.1) for at in taken]
        batch = span("batch", now, ms, more={"batch.size": len(taken)})
        batch["links"] = [link(call) for call in calls if linked_from != "request"]
        spans += [batch, *calls, span("model", now + reload_ms(number), ms - reload_ms(number), parent=batch)]
        spans += [span("reload", now, reload_ms(number), parent=batch)] if reload_ms(number) else []
        for call, at in zip(calls, taken, strict=True):
            spans.append(
                span("wait", at, now + ms - at, parent=call, links=[link(batch)] * (linked_from != "batch"))
            )
        now += ms
    return spans


def by_tokens(n, rng):
    tokens = int(min(4000, rng.lognormvariate(5, 0.9)))
    return 3 + tokens / 10, {"tokens": tokens}


def generation(n, rng):
    prompt, made = int(rng.lognormvariate(6, 1)), 1 + int(rng.expovariate(1 / 80))
    more = {"gen_ai.usage.input_tokens": prompt, "gen_ai.usage.output_tokens": made}
    return 10 + prompt / 5 + 8 * made, more | {"generation.first_token_ms": 10 + prompt / 5}


def by_shape(n, rng):
    side = rng.choice([256] * 8 + [512, 1024])
    return 5 + side**2 / 5000, {"torch.inputs": f"float32[1, 3, {side}, {side}]"}


def by_area_and_steps(n, rng):
    side, steps = rng.choice([512] * 6 + [1024]), rng.choice([4, 20, 20, 20, 50])
    return 30 + side**2 * steps / 20_000, {"height": side, "width": side, "steps": steps}


def quadratic(n, rng):
    length = int(min(2048, rng.lognormvariate(6, 0.7)))
    return 4 + length / 50 + length**2 / 20_000, {"seq_len": length}


HEALTHY = {
    "light load": lambda seed: served(gap_ms=200, seed=seed),
    "half of the capacity": lambda seed: served(gap_ms=40, seed=seed),
    "70% of the capacity": lambda seed: served(gap_ms=29, count=600, seed=seed),
    "no span for the queue": lambda seed: served(gap_ms=40, queue=None, seed=seed),
    "four workers": lambda seed: served(gap_ms=8, workers=4, seed=seed),
    "all at once": lambda seed: served(lambda n, rng: 500, gap_ms=10, workers=999, queue=None, seed=seed),
    "side by side, with a few instant answers": lambda seed: [
        span("request", at, 1 if n % 40 == 7 else 300)
        for n, at in enumerate(arrivals(random.Random(seed), 300, 20))
    ],
    "a busy host now and then": lambda seed: served(
        lambda n, rng: (140, {"host.core_wait_ms": 100.0}) if n % 10 == 9 else 40, workers=99, seed=seed
    ),
    "regular bursts": lambda seed: served(shape="bursts", seed=seed),
    "tokens": lambda seed: served(by_tokens, gap_ms=70, seed=seed),
    "tokens, with no span for the queue": lambda seed: served(by_tokens, gap_ms=70, queue=None, seed=seed),
    "a language model": lambda seed: served(generation, workers=64, seed=seed),
    "shapes": lambda seed: served(by_shape, workers=8, seed=seed),
    "images": lambda seed: served(by_area_and_steps, workers=99, seed=seed),
    "attention": lambda seed: served(quadratic, workers=8, seed=seed),
    "wide work and no attribute": lambda seed: served(
        lambda n, rng: rng.lognormvariate(5, 0.8), workers=99, seed=seed
    ),
    "in any order": lambda seed: in_any_order(45, "get_model", seed),
    "batches": lambda seed: batched(seed=seed),
    "a rare error": lambda seed: served(
        fails=lambda n, rng: n % 200 == 9 and ("ValueError", "empty"), seed=seed
    ),
}
