"""Writes TensorBoard's event files."""

from __future__ import annotations

import functools
import io
import math
import os
import re
from importlib import import_module
from pathlib import Path
from typing import Any

from otel_gpu._config.settings import TENSORBOARD_DIR
from otel_gpu._util.clock import time_ns
from otel_gpu._util.log import warn_once

_EVENTS, _RECORDS = "tensorboard.compat.proto.event_pb2", "tensorboard.summary.writer.record_writer"
_GAP = 2  # pixels between pictures


class Board:
    """One run. Steps of another name than `step` get a run of their own, since they count apart."""

    def __init__(self, folder: str, name: str) -> None:
        run = Path(folder) if name == "step" else Path(folder, re.sub(r"[^\w-]", "_", name)[:100])
        # TensorBoard reads the files of a run in the order of their names.
        self._path = run / f"events.out.tfevents.{time_ns() / 1e9:.6f}.{os.getpid()}"
        self._lap: int | None = None

    def reach(self, step: int, lap: int) -> None:
        """At a start or a restart, tells TensorBoard to drop what it has from this step on."""
        if self._lap is None:
            self._write(file_version="brain.Event:2")
        if lap != self._lap:
            self._lap = lap
            self._write(step=step, session_log={"status": "START"})

    def scalars(self, step: int, values: dict[str, float]) -> None:
        if values:
            self._write(
                step=step, summary={"value": [{"tag": k, "simple_value": v} for k, v in values.items()]}
            )

    def image(self, step: int, tag: str, batches: list[Any]) -> None:
        pixels = _grid(batches)
        height, width, channels = pixels.shape
        picture = import_module("PIL.Image").fromarray(pixels.squeeze(2).numpy())
        picture.save(png := io.BytesIO(), "PNG")
        image = {
            "height": height,
            "width": width,
            "colorspace": channels,
            "encoded_image_string": png.getvalue(),
        }
        self._write(step=step, summary={"value": [{"tag": tag, "image": image}]})

    def _write(self, **fields: Any) -> None:
        try:
            event = import_module(_EVENTS).Event(wall_time=time_ns() / 1e9, **fields)
            writer = import_module(_RECORDS).RecordWriter
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._path.open("ab") as file:
                writer(file).write(event.SerializeToString())
        except OSError as error:
            warn_once(self._path.parent, "%s can't be written: %s", TENSORBOARD_DIR.name, str(error))


@functools.cache
def is_available() -> bool:
    """Imports what is needed, on the caller's thread: some of it can't be imported once Python is exiting."""
    try:
        for name in (_EVENTS, _RECORDS, "PIL.PngImagePlugin"):
            import_module(name)
    except Exception as error:
        warn_once("board", "%s needs otel-gpu's `tensorboard` extra: %s.", TENSORBOARD_DIR.name, str(error))
        return False
    return True


def _grid(batches: list[Any]) -> Any:
    """Bytes shaped (H, W, C), from batches shaped (N, C, H, W)."""
    import torch

    def as_bytes(batch: torch.Tensor) -> torch.Tensor:
        scale = 255 if batch.is_floating_point() or batch.dtype == torch.bool else 1
        return (batch.float().nan_to_num() * scale).round().clamp(0, 255).byte()

    pictures = torch.cat([as_bytes(batch) for batch in batches]).permute(0, 2, 3, 1)
    count, height, width, channels = pictures.shape
    columns = math.ceil(math.sqrt(count))
    rows = math.ceil(count / columns)
    grid = pictures.new_zeros(rows * (height + _GAP) - _GAP, columns * (width + _GAP) - _GAP, channels)
    for index, picture in enumerate(pictures):
        top, left = index // columns * (height + _GAP), index % columns * (width + _GAP)
        grid[top : top + height, left : left + width] = picture
    return grid
