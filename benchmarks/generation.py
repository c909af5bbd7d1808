"""What tracing adds to a `generate()` of distilgpt2, on the GPU if there is one.

    python -m benchmarks.generation [--rounds N] [--tokens N]

A shared machine's speed changes within one call by far more than is to be measured. So each case runs in a process
of its own, and they take turns token by token, each with its clock stopped while the others run. The cases change
processes each round. A case's figure is the median of its time against the untraced one of the same round. The time
includes delivering the spans and the metrics over OTLP/HTTP to a receiver on loopback.
"""

import argparse
import contextlib
import functools
import multiprocessing
import os
import random
import sys
import time
from statistics import median

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import otel_gpu
from benchmarks.uncertainty import interval
from otel_gpu._entry import automatic
from tests.support.receiver import Receiver

MODEL = "distilbert/distilgpt2"
PROMPT = "A trace shows where the time of a request went, and"
TARGET = 1.02
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@contextlib.contextmanager
def instrumented(model, level="info"):
    otel_gpu.set_level(level)
    handle = otel_gpu.instrument(model)
    yield
    handle.remove()
    otel_gpu.set_level("info")


@contextlib.contextmanager
def with_no_code_change(model):
    automatic.install()
    yield
    automatic.uninstall()


UNTRACED, AGAIN = "Untraced", "Untraced again, which shows the noise"
JUDGED = {"`instrument(model)`": instrumented, "`otel-gpu run`": with_no_code_change}
TRACED = JUDGED | {"`instrument(model)` at level `debug`": functools.partial(instrumented, level="debug")}
CASES = [UNTRACED, AGAIN, *TRACED]


class Stopwatch:
    """A logits processor that changes nothing, and waits for its next turn."""

    def __init__(self, pipe):
        self._pipe, self._seconds, self._since = pipe, 0, time.perf_counter()

    def read(self):
        if DEVICE == "cuda":
            torch.cuda.synchronize()
        return self._seconds + time.perf_counter() - self._since

    def __call__(self, tokens, scores):
        self._seconds = self.read()
        self._pipe.send(None)
        self._pipe.recv()
        self._since = time.perf_counter()
        return scores


def serve(pipe, tokens):
    model = AutoModelForCausalLM.from_pretrained(MODEL).to(DEVICE).eval()
    inputs = AutoTokenizer.from_pretrained(MODEL)(PROMPT, return_tensors="pt").to(DEVICE)
    settings = {"max_new_tokens": tokens, "min_new_tokens": tokens, "pad_token_id": 0}
    otel_gpu.configure()
    while case := pipe.recv():
        with TRACED.get(case, contextlib.nullcontext)(model):
            watch = Stopwatch(pipe)
            output = model.generate(**inputs, **settings, logits_processor=[watch])
            if case in TRACED:
                otel_gpu.flush(60)
            seconds = watch.read()
        pipe.send((seconds, output.tolist()))


def one_round(pipes, tokens, shuffled):
    """The seconds of each case."""
    cases = list(zip(shuffled(CASES), pipes, strict=True))
    answers = {}
    for _ in range(tokens + 1):
        for case, pipe in shuffled(cases):
            pipe.send(case)
            answers[case] = pipe.recv()
    if any(output != answers[UNTRACED][1] for _, output in answers.values()):
        sys.exit("tracing changed the output")
    return {case: seconds for case, (seconds, _) in answers.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rounds", type=int, default=60)
    parser.add_argument("--tokens", type=int, default=32)
    options = parser.parse_args()
    if options.rounds < 2 or options.tokens < 2:
        parser.error("it needs at least 2 rounds and 2 tokens")

    receiver = Receiver()
    for name in [name for name in os.environ if name.startswith("OTEL_")]:
        del os.environ[name]
    os.environ.update(
        OTEL_EXPORTER_OTLP_ENDPOINT=receiver.http(), OTEL_METRICS_EXPORTER="otlp", no_proxy="127.0.0.1"
    )
    spawn = multiprocessing.get_context("spawn")
    pipes, processes = [], []
    for _ in CASES:
        ours, theirs = spawn.Pipe()
        pipes.append(ours)
        processes.append(spawn.Process(target=serve, args=[theirs, options.tokens], daemon=True))
        processes[-1].start()
        theirs.close()

    rng, rounds = random.Random(0), []
    wanted = 3 * len(TRACED) + options.tokens - 1  # at debug, each token after the first is a span too
    for _ in range(options.rounds + 1):
        receiver.spans.clear()
        rounds.append(one_round(pipes, options.tokens, lambda items: rng.sample(items, len(items))))
        delivered = sum(each in ("generate", "prefill", "decode", "token") for each in receiver.names)
        if delivered != wanted:
            sys.exit(f"{delivered} spans of {wanted} arrived")
    del rounds[0]
    for pipe, process in zip(pipes, processes, strict=True):
        pipe.send(None)
        process.join()
    receiver.close()

    untraced = median(each[UNTRACED] for each in rounds) * 1e3
    print(
        f"{options.tokens} tokens on {DEVICE}, {torch.get_num_threads()} threads: {untraced:.0f} ms untraced\n"
    )
    print(f"| | Time | 95% interval | At most {TARGET}× |\n|---|--:|--:|---|")
    missed = False
    for case in CASES[1:]:
        ratios = [each[case] / each[UNTRACED] for each in rounds]
        verdict = "" if case not in JUDGED else "met" if median(ratios) <= TARGET else "MISSED"
        missed |= verdict == "MISSED"
        print(f"| {case} | {median(ratios):.3f}× | {interval(ratios)} | {verdict} |")
    sys.exit(missed)


if __name__ == "__main__":
    main()
