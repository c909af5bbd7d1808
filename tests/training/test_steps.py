import io
import logging
import math
import re

import numpy as np
import pytest
import torch
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator as UiAccumulator

import otel_gpu
from otel_gpu import record_image, record_scalars, span, step
from otel_gpu.testing import capture
from tests import cudasim
from tests.support import gpu


def steps_of(spans):
    return [s for s in spans if "training.step" in s.attributes]


def scalars(made):
    return {key[16:]: value for key, value in made.attributes.items() if key.startswith("training.scalar.")}


def test_steps_count_up_resume_and_never_share_a_trace():
    with capture() as spans:
        for number, name in [(None, "step")] * 2 + [
            (None, "eval"),
            (np.int64(100), "step"),
            (None, "step"),
            (100, "step"),
        ]:
            with step(number, name=name):
                pass
    made = steps_of(spans)
    assert [s.attributes["training.step"] for s in made] == [0, 1, 0, 100, 101, 100]
    assert len({s.context.trace_id for s in made}) == 6
    assert {s.parent for s in made} == {None}
    assert len({s.attributes["training.run_id"] for s in made}) == 1


def test_steps_are_counted_while_tracing_is_off():
    with capture() as spans:
        for level in ("off", "info"):
            otel_gpu.set_level(level)
            with step():
                record_scalars({"loss": 1})
    assert [s.attributes["training.step"] for s in spans] == [1]


def test_a_step_inside_a_long_span_links_to_it(monkeypatch):
    monkeypatch.setenv("OTEL_GPU_RUN_ID", "tuesday")
    with capture() as spans, span("train") as train, step():
        pass
    (made,) = steps_of(spans)
    assert (made.parent, made.links[0].context) == (None, train.get_span_context())
    assert made.attributes["training.run_id"] == "tuesday"
    assert not any("gpu.overlapped" in s.attributes for s in spans)


def test_a_rank_that_is_not_listed_exports_its_steps_and_errors_only(monkeypatch):
    monkeypatch.setenv("OTEL_GPU_RANKS", "0, 8-15")
    exported = {}
    for rank in (3, 15):
        monkeypatch.setenv("RANK", str(rank))
        with capture() as spans, step(), span("forward"), pytest.raises(ValueError), span("failing"):
            raise ValueError
        exported[rank] = [s.name for s in spans]
        assert {s.parent.span_id for s in spans[1:]} <= {s.context.span_id for s in spans}
    assert exported == {3: ["step", "failing"], 15: ["step", "forward", "failing"]}


def test_scalars_of_every_kind_land_on_the_step():
    loss = torch.tensor(2.0, requires_grad=True) * 1
    with capture() as spans, step():
        with span("inner"):
            record_scalars(
                {"int": 3, "list": [1.0, torch.tensor([2.0, 6.0])], "numpy": np.float16(0.5), "none": []}
            )
        record_scalars(
            {str(kind): torch.tensor(0.25).to(kind) for kind in (torch.bfloat16, torch.float8_e4m3fn)}
        )
        record_scalars({"loss": loss, "big": torch.full([10_000], 7.0, dtype=torch.half)})
        loss.mul_(100)
        record_scalars({"loss": 4})
    expected = {"int": 3, "list": 3, "numpy": 0.5, "torch.bfloat16": 0.25, "torch.float8_e4m3fn": 0.25}
    assert scalars(steps_of(spans)[0]) == expected | {"loss": 3, "big": 7}
    assert "training.nonfinite" not in steps_of(spans)[0].attributes


@pytest.mark.gpu
def test_a_gpu_scalar_is_copied_without_waiting_and_may_change_afterwards():
    gpu.start()
    loss, other = (torch.tensor(value, dtype=torch.bfloat16).cuda() for value in (1.5, 99.0))
    with capture() as spans, step():
        gpu.work(500)
        record_scalars({"loss": loss})
        loss.copy_(other)
        assert not torch.cuda.current_stream().query()
    assert scalars(spans[0]) == {"loss": 1.5}


@pytest.mark.simulator
def test_a_picture_on_the_gpu_is_copied_without_waiting(monkeypatch, tmp_path):
    monkeypatch.setenv("OTEL_GPU_TENSORBOARD_DIR", str(tmp_path))
    gpu.start()
    pictures = torch.ones(2, 3, 4, 4).cuda()
    before = cudasim.calls("cudaStreamSynchronize", "cudaEventSynchronize")
    with capture():
        gpu.work(200)
        with step():
            gpu.work(30)
            gpu.allocate(64)
            record_image("samples", pictures)
    assert cudasim.calls("cudaStreamSynchronize", "cudaEventSynchronize") == before
    otel_gpu.shutdown()
    board = EventAccumulator(str(tmp_path)).Reload()
    assert board.Scalars("gpu.elapsed_ms")[0].value == pytest.approx(30, abs=1)
    assert board.Scalars("gpu.memory.peak_bytes")[0].value >= 64 * gpu.MIB
    assert (
        Image.open(io.BytesIO(board.Images("samples")[0].encoded_image_string)).getpixel((0, 0)) == (255,) * 3
    )


def test_a_value_that_is_not_finite_marks_its_step():
    with capture() as spans, step():
        record_scalars({"loss": torch.tensor(math.nan), "norm": math.inf, "lr": 0.1})
    assert scalars(spans[0]) == {"loss": "NaN", "norm": "Infinity", "lr": 0.1}
    assert spans[0].attributes["training.nonfinite"] is True


def test_scalars_outside_a_step_are_kept_with_a_warning(caplog):
    with capture() as spans:
        record_scalars({"loss": 1})
    assert (spans[0].name, scalars(spans[0])) == ("scalars", {"loss": 1})
    assert "outside a step" in caplog.text


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: step(-1), "from 0"),
        (lambda: step(1.5), "an integer"),
        (lambda: step("eval"), "an integer"),
        (lambda: record_scalars([1]), "a mapping"),
        (lambda: record_scalars({"loss": "low"}), "'loss' must be a real number"),
        (lambda: record_scalars({1: 1}), "must be a string"),
        (lambda: record_image("a", torch.zeros(5)), r"not \(5,\)"),
        (lambda: record_image("a", torch.zeros(2, 5, 8, 8)), "C 1, 3 or 4"),
        (lambda: record_image("a", [torch.zeros(4, 4), torch.zeros(5, 5)]), "one size"),
        (lambda: record_image("a", torch.zeros(300, 1, 2, 2)), "at most 256"),
    ],
)
def test_a_bad_argument_raises_at_once(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


@pytest.mark.parametrize(("rank", "lines"), [(0, 3), (1, 0)])
def test_rank_0_logs_each_window_and_the_last_partial_one(programs, rank, lines):
    code = """
        otel_gpu.configure()
        for number in range(10):
            with otel_gpu.step():
                otel_gpu.record_scalars({"loss": number} | ({"accuracy": 0.5} if number == 5 else {}))
                time.sleep(0.01)
    """
    file = programs.home / "logs" / "train.log"
    settings = {"OTEL_GPU_TRAINING_LOG_EVERY": 4, "OTEL_GPU_TRAINING_LOG_FILE": file, "RANK": rank}
    console = programs.run(code, **settings, OTEL_TRACES_SAMPLER="always_off").err.splitlines()
    expected = [
        "step 3  4 steps in T  loss=1.5",
        "step 7  4 steps in T  loss=5.5  accuracy=0.5",
        "step 9  2 steps in T  loss=8.5",
    ]
    assert [re.sub(r"[\d.]+ s ", "T ", line) for line in console] == expected[:lines]
    assert [line[21:] for line in file.read_text().splitlines()] == console if lines else not file.exists()
    assert all(float(line.split()[5]) >= 0.01 * int(line.split()[2]) for line in console)


def test_a_resume_drops_the_stale_points_in_tensorboard(programs):
    code = """
        for number in range({}):
            with otel_gpu.step(number):
                otel_gpu.record_scalars({{"loss": {}}})
            with otel_gpu.step(0 if number == 0 else None, name="eval"):
                otel_gpu.record_scalars({{"loss": -1}})
    """
    folder = programs.home / "board"
    for numbers, loss in (("10", 1.0), ("4, 8", 2.0)):
        programs.run(
            code.format(numbers, loss), OTEL_GPU_TENSORBOARD_DIR=folder, OTEL_GPU_TRAINING_LOG_EVERY=2
        )
    points = EventAccumulator(str(folder)).Reload().Scalars("loss")
    assert [(point.step, point.value) for point in points] == [(1, 1), (3, 1), (5, 2), (7, 2)]
    as_the_ui_reads = UiAccumulator(str(folder)).Reload().Tensors("loss")
    assert [point.step for point in as_the_ui_reads] == [1, 3, 5, 7]
    assert {point.value for point in EventAccumulator(str(folder / "eval")).Reload().Scalars("loss")} == {-1}


def test_pictures_become_a_grid(monkeypatch, tmp_path):
    monkeypatch.setenv("OTEL_GPU_TENSORBOARD_DIR", str(tmp_path))
    grey = torch.tensor([0.0, 0.2, 1.0]).view(3, 1, 1, 1).repeat(1, 1, 5, 6)
    with capture(), step(7):
        record_image("grey", grey)
        grey.zero_()
        record_image("red", np.full((5, 6, 3), (200, 0, 0), np.uint8))
    assert otel_gpu.flush(60)
    board = EventAccumulator(str(tmp_path)).Reload()
    grid, red = (Image.open(io.BytesIO(board.Images(tag)[0].encoded_image_string)) for tag in ("grey", "red"))
    assert (grid.size, [grid.getpixel(at) for at in ((0, 0), (8, 0), (0, 7))]) == ((14, 12), [0, 51, 255])
    assert (red.size, red.getpixel((0, 0)), board.Images("red")[0].step) == ((6, 5), (200, 0, 0), 7)


def test_folders_that_cannot_be_written_get_a_warning_each(monkeypatch, tmp_path, caplog):
    caplog.set_level(logging.INFO, "otel_gpu.training")
    (tmp_path / "file").touch()
    for name in ("OTEL_GPU_TENSORBOARD_DIR", "OTEL_GPU_TRAINING_LOG_FILE"):
        monkeypatch.setenv(name, str(tmp_path / "file" / name))
    monkeypatch.setenv("OTEL_GPU_TRAINING_LOG_EVERY", "1")
    with capture():
        for _ in range(3):
            with step():
                record_scalars({"loss": 1})
    assert otel_gpu.flush(60)
    assert [record.levelno for record in caplog.records].count(logging.WARNING) == 2
    assert caplog.text.count("loss=1") == 3
