"""What to try next, for the kinds of finding that more than one analysis gives."""

ADVICE = {
    "checkpoint": (
        "Save less often, or in the background with torch.distributed.checkpoint.async_save, which also "
        "spreads the writing over the ranks."
    ),
    "recompile": (
        "Pad inputs to a few sizes, or mark the dimension that changes with torch._dynamo.mark_dynamic. "
        "TORCH_LOGS=recompiles prints every reason."
    ),
    "gc_pause": (
        "Call gc.freeze() once the model and the data are loaded, and remove calls of gc.collect(). With many "
        "ranks, call gc.disable(), and collect on all of them in the same step."
    ),
    "silent_rank": (
        "Read the end of its output, the scheduler's log and its host's kernel log (`dmesg`): SIGKILL, the "
        "out-of-memory killer, a lost host and `os._exit` all end a process without a word."
    ),
    "core": (
        "Find what else runs on those cores with `top`, such as a loader's workers or another job. Give each rank "
        "cores of its own, and check OMP_NUM_THREADS and the container's CPU limit."
    ),
    "shard": "Look at this rank's shard of the data, its disk or network mount, and its host's free cores.",
    "size": "Give the ranks equal work in each step: pack sequences, or group samples by length and batch by tokens.",
    "function": "Make that code faster, run it less often, or move it to a thread or a loader's worker.",
    "throttled": "Check that card's cooling and power with `nvidia-smi -q -d PERFORMANCE,TEMPERATURE,POWER`.",
}
SAME_ORDER = (
    "All ranks of a group must call the same collectives in the same order. Look for one behind an `if`, "
    "a `continue` or a loader that is shorter on one rank."
)
