"""The spans of a simulated data-parallel job, shaped as otel_gpu exports them."""

import random
import time
import uuid

from tests.backends.sender import request, span

RANKS_PER_HOST = 8
WORK_MS = {"dataloader": 30, "forward": 250, "backward": 450, "optimizer.step": 40}
ALL_REDUCE_MS = 20
JITTER = 0.02
CLOCK_SKEW_MS = 2000


class Job:
    """`ranks` ranks, of which `straggler` loses `delay_ms` in every forward pass.

    Only the ranks in `detailed` export the spans below their step, as under OTEL_GPU_RANKS.
    """

    def __init__(self, service, ranks, *, straggler=None, delay_ms=200, detailed=None, seed=0):
        self.service, self.ranks = service, ranks
        self.straggler, self.delay_ms = straggler, delay_ms
        self.detailed = range(ranks) if detailed is None else detailed
        self._random = random.Random(seed)
        self._run_id = self._random.randbytes(8).hex()
        self._resources = [self._resource(rank) for rank in range(ranks)]
        self._skew_ms = [self._random.uniform(0, CLOCK_SKEW_MS) for _ in range(0, ranks, RANKS_PER_HOST)]
        self._began_ns = time.time_ns() - 3600 * 10**9
        self._now_ms = 0.0
        self._number = 0

    def request(self, rank, spans):
        return request(self.service, spans, self._resources[rank])

    def step(self):
        """Runs one step, and returns each rank's spans. The first of rank 0's is the trace's root."""
        work = [
            {name: ms * self._random.gauss(1, JITTER) for name, ms in WORK_MS.items()}
            for _ in range(self.ranks)
        ]
        if self.straggler is not None:
            work[self.straggler]["forward"] += self.delay_ms
        slowest = max(ms["dataloader"] + ms["forward"] + ms["backward"] for ms in work)
        reduced = self._now_ms + slowest + ALL_REDUCE_MS
        end = reduced + max(ms["optimizer.step"] for ms in work)
        spans = [self._rank_step(0, work[0], reduced, end, None)]
        root = spans[0][0]
        spans += [self._rank_step(rank, work[rank], reduced, end, root) for rank in range(1, self.ranks)]
        self._now_ms, self._number = end, self._number + 1
        return spans

    def _rank_step(self, rank, work, reduced, end, root):
        training = {"training.step": self._number, "training.run_id": self._run_id}
        training["training.scalar.loss"] = self._random.random()
        if len(self.detailed) < self.ranks:
            own = work | {"step": end - reduced - work["optimizer.step"]}
            training["training.waited_ms"] = end - self._now_ms - sum(own.values())
            training |= {"training.work.spans": list(own), "training.work.ms": list(own.values())}
        step = self._span(rank, "step", self._now_ms, end, root, training)
        if rank not in self.detailed:
            return [step]
        loaded = self._now_ms + work["dataloader"]
        forwarded = loaded + work["forward"]
        backward = self._span(rank, "backward", forwarded, reduced, step)
        return [
            step,
            self._span(rank, "dataloader", self._now_ms, loaded, step),
            self._span(rank, "forward", loaded, forwarded, step),
            backward,
            self._span(rank, "gradient_wait", forwarded + work["backward"], reduced, backward),
            self._span(rank, "optimizer.step", reduced, reduced + work["optimizer.step"], step),
        ]

    def _span(self, rank, name, start_ms, end_ms, parent, extra=None):
        host, local_rank = divmod(rank, RANKS_PER_HOST)
        attributes = {
            "gpu.elapsed_ms": end_ms - start_ms,
            "gpu.queue_ms": self._random.uniform(0, 0.1),
            "gpu.device": f"cuda:{local_rank}",
            "gpu.memory.start_bytes": 20 * 2**30,
            "gpu.memory.peak_bytes": 60 * 2**30 + 512 * self._random.randrange(2**20),
            "gpu.memory.end_bytes": 20 * 2**30,
            "gpu.memory.reserved_bytes": 70 * 2**30,
            "distributed.rank": rank,
            "distributed.local_rank": local_rank,
            "distributed.world_size": self.ranks,
        }
        start, end = (self._began_ns + int((ms + self._skew_ms[host]) * 1e6) for ms in (start_ms, end_ms))
        return span(name, attributes | (extra or {}), parent=parent, start=start, end=end)

    def _resource(self, rank):
        return {
            "host.name": f"node-{rank // RANKS_PER_HOST:03}",
            "process.pid": 4000 + rank % RANKS_PER_HOST,
            "service.instance.id": str(uuid.UUID(bytes=self._random.randbytes(16))),
            "telemetry.sdk.name": "opentelemetry",
            "telemetry.sdk.language": "python",
        }
