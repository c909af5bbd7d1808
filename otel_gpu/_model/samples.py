"""The marks in `otel_gpu.sampled.frames` for a line that only waits for the GPU."""

#: In place of the function's name.
SYNCHRONIZE = "cuda.synchronize"
#: After a step's frame, if its stream was still running earlier spans.
GPU_BUSY = ", GPU busy"
