"""generate() and pipelines, on tiny real models."""

import copy
import gc
import io
import pickle
import threading
import weakref

import cloudpickle
import pytest
import torch
import transformers

import otel_gpu
from otel_gpu._instrumentation.libraries import generation
from otel_gpu.testing import capture
from tests.integrations import models
from tests.support.captured import by_name, tree

STAGES = [("generate", None), ("prefill", "generate"), ("decode", "generate")]
PROMPT = torch.tensor([[3, 4, 5, 6, 7]])
PADDED = {
    "input_ids": torch.tensor([[0, 0, 3, 4, 5], [3, 4, 5, 6, 7]]),
    "attention_mask": torch.tensor([[0, 0, 1, 1, 1], [1, 1, 1, 1, 1]]),
}
SIX = {"max_new_tokens": 6, "min_new_tokens": 6}


def counts(spans):
    attributes = by_name(spans)["generate"].attributes
    return attributes.get("gen_ai.usage.input_tokens"), attributes.get("gen_ai.usage.output_tokens")


def milliseconds(start, end):
    return (end - start) / 1e6


@pytest.mark.parametrize(
    ("make", "options", "expected"),
    [
        (models.gpt2, {"inputs": PROMPT}, (5, 6)),
        (models.gpt2, {"inputs": PROMPT, "do_sample": True, "num_return_sequences": 3}, (5, 18)),
        (models.gpt2, {"inputs": PROMPT, "num_beams": 3}, (5, 6)),
        (models.gpt2, {"inputs": torch.tensor([[3, 4, 3, 4, 3]]), "prompt_lookup_num_tokens": 3}, (5, 6)),
        (models.gpt2, {"inputs_embeds": torch.ones(2, 4, 16)}, (8, 12)),
        (models.gpt2, {}, (None, 6)),
        (models.gpt2, PADDED, (8, 12)),
        (models.gpt2, {**PADDED, "num_beams": 2, "num_return_sequences": 2}, (8, 24)),
        (models.t5, PADDED, (8, 12)),
        (models.t5, {"inputs": PROMPT, "num_beams": 2, "decoder_input_ids": torch.tensor([[3, 4]])}, (5, 6)),
        (models.t5, {"inputs": PROMPT, "decoder_input_ids": torch.tensor([[0, 4]])}, (5, 6)),
    ],
)
def test_a_generation_is_three_spans_with_its_tokens_and_the_same_output(instrument, make, options, expected):
    model = make()
    torch.manual_seed(1)
    untraced, random_state = model.generate(**options, **SIX), torch.get_rng_state()
    instrument(model)
    with capture() as spans:
        torch.manual_seed(1)
        traced = model.generate(**options, **SIX)
    assert torch.equal(traced, untraced) and torch.equal(torch.get_rng_state(), random_state)
    assert tree(spans) == STAGES
    assert counts(spans) == expected


def test_the_figures_agree_with_the_spans(instrument):
    instrument(model := models.gpt2())
    with capture() as spans:
        model.generate(PROMPT, return_dict_in_generate=True, **SIX)
    whole, prefill, decode = spans
    attributes = whole.attributes
    assert attributes["gen_ai.request.model"] == "GPT2LMHeadModel"
    first = attributes["generation.first_token_ms"]
    assert milliseconds(whole.start_time, prefill.start_time) < first
    assert first <= milliseconds(whole.start_time, decode.end_time)
    assert first < 6 / attributes["generation.tokens_per_second"] * 1e3
    assert 6 / attributes["generation.tokens_per_second"] <= (whole.end_time - whole.start_time) / 1e9 + 1e-4


@pytest.mark.parametrize("beams", [1, 2])
def test_padding_after_a_sequence_has_ended_is_no_output(instrument, beams):
    def allowed(row, so_far):
        return [models.END] if row == 0 and len(so_far) >= 6 else [8, 9]

    instrument(model := models.gpt2())
    with capture() as spans:
        output = model.generate(**PADDED, max_new_tokens=6, num_beams=beams, prefix_allowed_tokens_fn=allowed)
    assert output.shape == (2, 11) and output[0, 6] == models.END
    assert counts(spans) == (8, 2 + 6)


def test_a_programs_own_criteria_end_a_sequence_too(instrument):
    def first_row_at_three(ids, scores, **_):
        return torch.tensor([ids.shape[1] == 8, False])

    inner = transformers.StoppingCriteriaList([first_row_at_three])
    instrument(model := models.gpt2())
    with capture() as spans:
        model.generate(**PADDED, **SIX, stopping_criteria=[inner])
    assert counts(spans) == (8, 3 + 6)


@pytest.mark.parametrize("make", [models.gpt2, models.t5])
def test_an_assistants_generations_are_part_of_the_one(no_code_change, make):
    model, assistant = make(), make()
    assistant.generation_config.assistant_confidence_threshold = 0
    with capture() as spans:
        output = model.generate(PROMPT, assistant_model=assistant, max_new_tokens=6, eos_token_id=31)
    assert tree(spans) == STAGES
    assert counts(spans) == (5, output.shape[1] - (1 if make is models.t5 else 5))


def test_an_override_that_runs_the_loop_twice_is_one_generation(no_code_change):
    class Twice(transformers.GPT2LMHeadModel):
        def generate(self, ids):
            self(ids)
            return super().generate(super().generate(ids, **SIX), **SIX)

    model = Twice(models.gpt2().config).eval()
    with capture() as spans:
        model.generate(PROMPT)
    assert tree(spans) == STAGES
    assert counts(spans) == (5 + 11, 12)


def test_single_tokens_are_debug_spans(no_code_change):
    model = models.gpt2()
    otel_gpu.set_level("debug")
    with capture() as spans:
        model.generate(PROMPT, **SIX)
    assert tree(spans) == [*STAGES, *[("token", "decode")] * 5]


def test_a_greater_depth_shows_the_layers_too(instrument):
    instrument(model := models.gpt2(), depth=2)
    with capture() as spans:
        model.generate(PROMPT, max_new_tokens=2, min_new_tokens=2)
    assert [parent for name, parent in tree(spans) if name == "forward"] == ["prefill", "decode"]
    assert ("forward transformer.h.0", "forward transformer") in tree(spans)


def test_a_streamers_thread_joins_the_request(instrument):
    instrument(model := models.gpt2())
    streamer = transformers.TextIteratorStreamer(models.tokenizer(), skip_prompt=True, timeout=120)
    with capture() as spans, otel_gpu.span("request"):
        thread = threading.Thread(target=model.generate, args=[PROMPT], kwargs={"streamer": streamer, **SIX})
        thread.start()
        text = "".join(streamer)
        thread.join()
    assert len(text.split()) == 6
    assert tree(spans) == [("request", None), ("generate", "request"), *STAGES[1:]]


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
@pytest.mark.parametrize(("length", "stage"), [(5, "prefill"), (7, "decode")])
def test_an_error_ends_its_stage_and_the_next_generation_is_whole(instrument, error, length, stage):
    def fail(ids, scores):
        if ids.shape[1] == length:
            raise error
        return scores

    instrument(model := models.gpt2())
    with capture() as spans, pytest.raises(error):
        model.generate(PROMPT, logits_processor=[fail], **SIX)
    assert spans[-1].name == stage
    if error is ValueError:
        assert [span.name for span in spans if "error.type" in span.attributes] == ["generate", stage]
    assert "generation.tokens_per_second" not in spans[0].attributes
    with capture() as spans:
        model.generate(PROMPT, **SIX)
    assert tree(spans) == STAGES


@pytest.mark.parametrize("key", ["inputs", "inputs_embeds", "attention_mask", "decoder_input_ids"])
def test_bad_input_gets_the_librarys_own_error_and_tracing_goes_on(instrument, key):
    model, bad = models.t5(), {"inputs": PROMPT, key: torch.tensor(1.0), "max_new_tokens": 1}
    with pytest.raises(Exception) as untraced:
        model.generate(**bad)
    instrument(model)
    with capture(), pytest.raises(untraced.type) as traced:
        model.generate(**bad)
    assert str(traced.value) == str(untraced.value)
    with capture() as spans:
        model.generate(PROMPT, **SIX)
    assert tree(spans) == STAGES


def test_a_scripts_own_class_can_be_sent_to_another_process(no_code_change):
    class Own(transformers.GPT2LMHeadModel):
        def generate(self):
            return "made"

    class Unsendable(Own):
        lock = threading.Lock()

        def generate(self):
            pass

    assert pickle.loads(cloudpickle.dumps(Own.generate))(object()) == "made"


def test_only_the_instrumented_model_is_traced_and_only_until_remove(instrument):
    before = dict(vars(transformers.GenerationMixin))
    model, other = models.gpt2(), models.gpt2()
    handle = instrument(model)
    assert instrument(model, name="chat", depth=0) is handle
    with capture() as spans:
        other.generate(PROMPT, **SIX)
        model.generate(PROMPT, **SIX)
        model(PROMPT)
        handle.remove()
        model.generate(PROMPT, **SIX)
    assert [span.name for span in spans] == ["generate chat", "prefill chat", "decode chat", "forward chat"]
    assert dict(vars(transformers.GenerationMixin)) == before


def test_copies_and_files_hold_nothing_of_ours_and_we_hold_no_model(instrument, tmp_path):
    instrument(model := models.gpt2())
    with capture():
        model.generate(PROMPT, **SIX)
    torch.save(model, saved := io.BytesIO())
    model.save_pretrained(tmp_path)
    for data in (pickle.dumps(model), saved.getvalue(), *(path.read_bytes() for path in tmp_path.iterdir())):
        assert b"otel_gpu" not in data
    with capture() as spans:
        copy.deepcopy(model).generate(PROMPT, **SIX)
    assert spans == []
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None


def test_a_way_of_generating_that_hides_its_tokens_gets_no_stages(instrument, caplog):
    instrument(model := models.gpt2())
    with capture() as spans:
        assert model.generate(PROMPT, custom_generate=lambda model, ids, **_: ids, **SIX) is not None
    assert tree(spans) == STAGES[:1]
    assert not [key for key in spans[0].attributes if key.startswith("generation.")]
    assert "hides its tokens" in caplog.text


def test_it_stands_aside_where_the_library_has_changed(instrument, monkeypatch, caplog):
    monkeypatch.delattr("transformers.generation.utils.StoppingCriteriaList")
    before = vars(transformers.GenerationMixin)["generate"]
    instrument(models.gpt2())
    instrument(models.gpt2())
    assert vars(transformers.GenerationMixin)["generate"] is before
    assert caplog.text.count("this version of transformers") == 1


def test_it_stands_aside_where_a_call_has_changed(instrument, caplog):
    def decode(model, ids, stopping_criteria, **_):
        transformers.StoppingCriteriaList()(torch.ones(1), None)  # no longer rows of tokens
        return ids

    instrument(model := models.gpt2(), depth=0)
    with capture() as spans:
        for _ in range(2):
            assert torch.equal(model.generate(PROMPT, custom_generate=decode, **SIX), PROMPT)
    assert tree(spans) == STAGES[:1]
    assert len(caplog.records) == 1 == caplog.text.count("this version of transformers")


def test_a_compiled_forward_is_compiled_as_without_us(instrument):
    def graphs(model):
        seen = []
        torch.compiler.reset()
        model.forward = torch.compile(model.forward, backend=lambda graph, _: seen.append(1) or graph.forward)
        return model.generate(PROMPT, max_new_tokens=1).tolist(), len(seen)

    untraced = graphs(models.gpt2())
    instrument(model := models.gpt2(), depth=0)
    with capture() as spans:
        assert graphs(model) == untraced
    assert [each for each in tree(spans) if each in STAGES] == STAGES


def text_generator():
    return transformers.pipeline("text-generation", models.gpt2(), tokenizer=models.tokenizer(), device="cpu")


def classifier():
    model = models.bert("BertForSequenceClassification")
    return transformers.pipeline("text-classification", model, tokenizer=models.tokenizer(), device="cpu")


def test_a_pipelines_call_is_one_span_around_its_stages_with_no_text(instrument):
    pipeline, name = text_generator(), "pipeline text-generation"
    untraced = pipeline("a secret cat", do_sample=False, **SIX)
    instrument(pipeline)
    with capture() as spans:
        assert pipeline("a secret cat", do_sample=False, **SIX) == untraced
    assert tree(spans) == [
        (name, None),
        ("preprocess", name),
        ("forward", name),
        ("generate", "forward"),
        *STAGES[1:],
        ("postprocess", name),
    ]
    assert counts(spans) == (3, 6)
    assert "secret" not in "".join(span.to_json() for span in spans)
    assert b"otel_gpu" not in pickle.dumps(pipeline)


def test_a_list_is_one_call_and_a_generators_batches_are_one_each(no_code_change):
    pipeline, texts, name = classifier(), ["a cat", "a dog runs", "far away"], "pipeline text-classification"
    with capture() as spans:
        listed = pipeline(texts, batch_size=2)
    assert (
        sorted(tree(spans)[1:])
        == [("forward", name)] * 2 + [("postprocess", name)] * 3 + [("preprocess", name)] * 3
    )
    with capture() as spans:
        assert list(pipeline((text for text in texts), batch_size=2)) == listed
    assert [each for each in tree(spans) if each[0] != "dataloader"] == [(name, None)] * 2


def test_instrument_says_what_it_takes():
    with pytest.raises(TypeError, match="Module, or a pipeline of transformers or diffusers, not str"):
        otel_gpu.instrument("gpt2")
    with pytest.raises(TypeError, match="a pipeline takes no optimizer and no depth"):
        otel_gpu.instrument(classifier(), depth=2)


PROGRAM = """
    import sys, threading, time
    assert not [name for name in sys.modules if name.endswith(("transformers", "diffusers"))]
    import torch
    from opentelemetry import metrics
    from opentelemetry.sdk.metrics import MeterProvider
    from opentelemetry.sdk.metrics.export import InMemoryMetricReader
    from tests.integrations import models

    metrics.set_meter_provider(MeterProvider([reader := InMemoryMetricReader()]))
    model = models.gpt2()
    options = dict(inputs=torch.arange(2, 7)[None], max_new_tokens=6, min_new_tokens=6)
    with torch.no_grad():
        for _ in torch.utils.data.DataLoader([0]):
            model.generate(**options)
    model.generate(**options)
    (thread := threading.Thread(target=model.generate, kwargs=options)).start()
    thread.join()
    assert "diffusers" not in sys.modules

    import json, otel_gpu
    otel_gpu.flush(60)
    (scope,) = reader.get_metrics_data().resource_metrics[0].scope_metrics
    print(json.dumps({
        metric.name: [metric.unit, point.count, point.sum, point.explicit_bounds[-1], dict(point.attributes)]
        for metric in scope.metrics if metric.name.startswith("gen_ai") for point in metric.data.data_points
    }))
"""


def test_with_no_code_change_each_generation_is_a_trace_and_feeds_the_histograms(programs):
    result = programs.command("run", programs.write(PROGRAM, prelude=False))
    traces = {}
    for span in result.spans:
        if span["name"] not in ("dataloader", "gc"):
            traces.setdefault(span["trace_id"], []).append(span)
    assert [[span["name"] for span in trace] for trace in traces.values()] == [
        ["generate", "prefill", "decode"]
    ] * 3
    assert result.warnings == []

    figures = [trace[0]["attributes"] for trace in traces.values()]
    first = sum(each["generation.first_token_ms"] / 1e3 for each in figures)
    whole = sum(6 / each["generation.tokens_per_second"] for each in figures)
    labels = {
        "gen_ai.operation.name": "text_completion",
        "gen_ai.provider.name": "transformers",
        "gen_ai.request.model": "GPT2LMHeadModel",
    }
    assert result.value == {
        "gen_ai.server.time_to_first_token": ["s", 3, pytest.approx(first, rel=0.01), 10, labels],
        "gen_ai.server.time_per_output_token": [
            "s",
            3,
            pytest.approx((whole - first) / 5, rel=0.01),
            2.5,
            labels,
        ],
    }


def test_loading_a_model_is_one_span(no_code_change, tmp_path):
    (model := models.gpt2()).save_pretrained(tmp_path)
    with capture() as spans:
        type(model).from_pretrained(tmp_path)
    assert [(span.name, span.attributes["torch.module.class"]) for span in spans] == [
        ("model.load", "GPT2LMHeadModel")
    ]


@pytest.mark.gpu
def test_a_token_that_a_deferred_stop_check_takes_back_is_in_the_time_per_token(instrument, monkeypatch):
    times = []
    monkeypatch.setattr(
        transformers.generation.utils.DeferredStopCheck, "is_supported", lambda *_, **__: True
    )
    monkeypatch.setattr(torch, "Event", lambda **_: torch.cuda.Event())  # the CPU, which computes, has none
    monkeypatch.setattr(generation.latencies, "record", lambda *given: times.extend(given[3:5]))
    instrument(model := models.gpt2())
    with capture() as spans:
        stop = [lambda ids, scores, **_: ids.shape[1] >= 4]
        made = model.generate(torch.tensor([[5]]), min_new_tokens=9, max_new_tokens=9, stopping_criteria=stop)
    (first, per_token), found = times, spans[0].attributes
    assert made.shape[1] - 1 == found["gen_ai.usage.output_tokens"] == 3
    assert first + 3 * per_token == pytest.approx(3 / found["generation.tokens_per_second"], rel=0.01)
