"""What must hold for any engine's server, on one run of it. A test module gives the `server` fixture."""

import itertools
import json
import time
from concurrent.futures import ThreadPoolExecutor

import torch
import transformers

from tests.analysis.samples import lines, report
from tests.engines.servers import prompt
from tests.support.backends import RECORDS
from tests.support.programs import named, one

_traces = itertools.count(1)


def trace_of(server, number, count=1):
    def whole():
        own = [span for span in server.spans() if int(span["trace_id"], 16) == number]
        return len(named(own, "generate")) == count == len(named(own, "prefill")) and own

    return server.wait_until(whole, 60)


def steps_of(server, generate, ranks, tokens):
    """By rank, once they have all come."""

    def whole():
        linked = [
            step
            for step in named(server.spans(), "engine.step")
            if generate["span_id"] in [link["span_id"] for link in step["links"]]
        ]
        by_rank = [[s for s in linked if s["attributes"]["distributed.rank"] == n] for n in range(ranks)]
        return all(total(own, "engine.steps") >= tokens for own in by_rank) and by_rank

    return server.wait_until(whole, 60)


def total(spans, key):
    return sum(span["attributes"][key] for span in spans)


def together(server, count, length, tokens, at_once=None):
    """Gives their `generate` spans."""
    numbers = [next(_traces) for _ in range(count)]
    with ThreadPoolExecutor(at_once or count) as pool:
        list(pool.map(lambda number: server.complete(prompt(length, number), tokens, number), numbers))
    return [one(trace_of(server, number), "generate") for number in numbers]


def findings(server, since_ns=0):
    """Those of the report on the spans that began after then, and the processes' records."""
    part = server.folder.with_name(f"since-{since_ns}")
    part.mkdir(exist_ok=True)
    for file in server.folder.glob("*.jsonl"):
        batches = [
            json.loads(line) for line in file.read_text().splitlines(keepends=True) if line[-1] == "\n"
        ]
        for scope in (
            s for batch in batches for group in batch["resourceSpans"] for s in group["scopeSpans"]
        ):
            scope["spans"] = [
                span
                for span in scope["spans"]
                if int(span["startTimeUnixNano"]) >= since_ns or span["name"].startswith(RECORDS)
            ]
        (part / file.name).write_text(lines(*batches))
    return report(part)["findings"]


def greedy(model, text, tokens):
    """What the model says in transformers."""
    words = transformers.AutoTokenizer.from_pretrained(model)
    ids = torch.tensor([words.encode(text)])
    made = transformers.LlamaForCausalLM.from_pretrained(model).generate(ids, max_new_tokens=tokens)
    return words.decode(made[0, -tokens:]).split()


class AnyServer:
    ranks = 1
    #: How many requests the engine makes of a call with `n=2`.
    two_choices = 2

    def test_a_request_is_one_trace_under_its_caller_and_each_rank_links_to_it(self, server, model):
        answer = server.complete(prompt(20), 60, number := next(_traces))
        assert answer["choices"][0]["text"].split() == greedy(model, prompt(20), 60)
        spans = trace_of(server, number)
        generate, queue, prefill, decode = (
            one(spans, name) for name in ("generate", "queue", "prefill", "decode")
        )
        assert int(generate["parent_id"], 16) == number
        assert {span["parent_id"] for span in (queue, prefill, decode)} == {generate["span_id"]}
        assert generate["start"] <= queue["start"] < queue["end"] == prefill["start"]
        assert prefill["start"] < prefill["end"] == decode["start"] < decode["end"] == generate["end"]
        found = generate["attributes"]
        assert (found["gen_ai.usage.input_tokens"], found["gen_ai.usage.output_tokens"]) == (20, 60)
        assert (found["gen_ai.request.model"], found["engine.preemptions"]) == ("tiny", 0)
        assert abs(found["generation.first_token_ms"] - (decode["start"] - generate["start"]) / 1e6) < 0.01

        by_rank = steps_of(server, generate, self.ranks, 60)
        for steps in by_rank:
            assert (total(steps, "engine.prefill_tokens"), total(steps, "engine.decode_tokens")) == (20, 59)
            assert steps[0]["attributes"]["engine.steps"] == 1 and len(steps) < 40
            assert prefill["start"] <= steps[0]["start"] < prefill["end"]
            assert 0 < steps[0]["attributes"]["engine.kv_cache.usage"] < 1
        assert len({steps[0]["trace_id"] for steps in by_rank}) == 1

    def test_a_caller_that_does_not_sample_gets_no_trace_and_each_choice_its_own_span(self, server):
        server.complete(prompt(5), 3, unsampled := next(_traces), flags="00")
        server.complete(prompt(6), 3, number := next(_traces), n=2, temperature=1)
        trace_of(server, number, self.two_choices)
        spans = server.spans()
        seen = {int(each["trace_id"], 16) for span in spans for each in (span, *span["links"])}
        assert number in seen and unsampled not in seen

    def test_a_caller_that_leaves_cancels_its_request(self, server):
        with server.open(prompt(5), 500, number := next(_traces), stream=True) as answer:
            answer.readline()
        generate = one(trace_of(server, number), "generate")
        assert generate["attributes"]["otel_gpu.cancelled"] and generate["status"] == "UNSET"
        assert 0 < generate["attributes"]["gen_ai.usage.output_tokens"] < 500

    def test_a_request_that_meets_its_stop_string_is_not_cancelled(self, server, model):
        stop = greedy(model, prompt(9), 4)[-1]
        answer = server.complete(prompt(9), 400, number := next(_traces), stop=[stop], ignore_eos=False)
        found = one(trace_of(server, number), "generate")["attributes"]
        assert answer["choices"][0]["finish_reason"] == "stop" and "otel_gpu.cancelled" not in found

    def test_the_histograms_count_the_requests(self, server, metrics):
        together(server, 1, 5, 3)
        wanted = ("gen_ai.server.time_to_first_token", "gen_ai.server.time_per_output_token")
        server.wait_until(
            lambda: all(any(name.encode() in body for body in metrics.bodies) for name in wanted), 60
        )

    def test_the_report_blames_the_queue(self, server):
        since = time.time_ns()
        together(server, 24, 10, 16)
        first = findings(server, since)[0]
        assert (first["kind"], first["span"]) == ("overload", "queue") and "batch of 4," in first["summary"]

    def test_the_report_blames_preemption(self, server):
        since = time.time_ns()
        requests = together(server, 4, 250, 60)
        preempted = [each for each in requests if each["attributes"]["engine.preemptions"]]
        assert preempted and {each["attributes"]["gen_ai.usage.output_tokens"] for each in requests} == {60}
        steps = [
            step
            for step in named(server.spans(), "engine.step")
            if step["start"] > since and step["attributes"]["distributed.rank"] == 0
        ]
        assert total(steps, "engine.preemptions") == total(requests, "engine.preemptions")
        (finding,) = [each for each in findings(server, since) if "preemption" in each["summary"]]
        assert finding["trace_id"] in [each["trace_id"] for each in preempted]

    def test_no_text_is_recorded_and_no_module_or_collective_has_a_span(self, server):
        files = "".join(file.read_text() for file in server.folder.glob("*.jsonl"))
        assert "generate" in files and prompt(3) not in files
        roles = {span["attributes"].get("otel_gpu.role") for span in server.spans()}
        assert not roles & {"forward", "collective", "wait", "step"}
        assert "otel_gpu:" not in server.output
