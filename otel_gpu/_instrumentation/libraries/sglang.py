"""Where SGLang's requests and steps pass. Each rank has a scheduler, and a ticket travels in a request's time stats."""

from __future__ import annotations

import time
from collections.abc import Iterable
from typing import Any

from otel_gpu._instrumentation.base import Around
from otel_gpu._instrumentation.libraries.engines import KEY, Engine, Plan, note_headers, ticket
from otel_gpu._util.patching import Args, Function, Kwargs

_FRONT, _SCHEDULER = "sglang.srt.managers.tokenizer_manager", "sglang.srt.managers.scheduler"
_STATS = "sglang.srt.observability.req_time_stats"


class Sglang(Engine):
    name, title = "sglang", "SGLang"
    summary = "wraps SGLang's front end, scheduler and workers"
    #: From `run_batch`, until the worker takes it.
    _next: tuple[Plan | None, int] | None = None

    @staticmethod
    def made(request: Any) -> int:
        return len(request.output_ids) if request.finished_len is None else int(request.finished_len)

    def seams(self) -> Iterable[tuple[str, str, Around]]:
        yield "sglang.srt.utils.common", "kill_process_tree", self.before(self.let_deliver)
        yield _FRONT, "TokenizerManager.generate_request", self.before(_receive)
        yield _STATS, "APIServerReqTimeStats.set_api_server_dispatch_time", self.before(_send)
        yield _STATS, "ReqTimeStatsBase.__getstate__", self.after(_pickle)
        yield _STATS, "ReqTimeStatsBase.new_from_obj", self.after(_copy)
        yield _SCHEDULER, "Scheduler.__init__", self.vital(self.take_process)
        yield _SCHEDULER, "Scheduler.run_event_loop", self.vital(self._wrap_workers)
        yield _SCHEDULER, "Scheduler._add_request_to_queue", self.before(self._admit)
        yield _SCHEDULER, "Scheduler.run_batch", self.before(self._schedule)
        yield _SCHEDULER, "Scheduler.send_abort_output", self.before(self._abort)
        yield _SCHEDULER, "Scheduler.on_idle", self.before(self._idle)
        yield _SCHEDULER, "SchedulerOutputStreamer.stream_output", self.before(self._update)

    def _wrap_workers(self, scheduler: Any) -> None:
        """`run_batch` enters another stream inside itself, so it is the worker's call that is timed."""
        self.wrap("forward_batch_generation", self._execute, type(scheduler.model_worker))
        self.wrap("forward_batch_embedding", self._execute, type(scheduler.tp_worker))

    def _admit(self, scheduler: Any, request: Any, is_retracted: bool) -> None:
        if is_retracted:
            self.requests.preempt(request.rid)
        elif not request.rid.startswith("HEALTH_CHECK"):
            given, is_first_rank = scheduler.server_args, scheduler.recv_from_tokenizer is not None
            model = (given.served_model_name or given.model_path) if is_first_rank else None
            sent = getattr(request.time_stats, KEY, None) or ticket(0)
            self.requests.admit(request.rid, request, sent, model, len(request.origin_input_ids))

    def _schedule(self, scheduler: Any, batch: Any, *_: object) -> None:
        keys = {request.rid: None for request in batch.reqs}
        prefilling = self.requests.schedule(keys, lambda request: request is not scheduler.chunked_req)
        decode = len(keys) - len(prefilling)
        prefill = batch.extend_num_tokens - decode if batch.forward_mode.is_extend() else 0
        usage = scheduler.pool_stats_observer.get_pool_stats().get_max_pool_usage()
        figures = prefill, decode, len(scheduler.waiting_queue), usage
        plan = self.requests.plan(scheduler.forward_ct + 1, keys, prefilling, *figures)
        self._next = plan, scheduler.pp_group.rank_in_group

    def _execute(self, original: Function, args: Args, kwargs: Kwargs) -> Any:
        planned, self._next = self._next, None
        if planned is None:  # a draft model's worker calls the main model's
            return original(*args, **kwargs)
        self.steps.begin(*planned)
        return self.run_last(original, args, kwargs)

    def _update(self, streamer: object, requests: list[Any], *_: object) -> None:
        self.requests.note_tokens()
        for request in [each for each in requests if each.finished_reason is not None]:
            self._finish(request.rid, request.finished_reason.to_json())

    def _abort(self, scheduler: object, message: Any, *_: object) -> None:
        self._finish(message.rid, message.finished_reason or {"type": "abort"})

    def _idle(self, scheduler: Any) -> None:
        """What is left has been dropped with no answer."""
        if self.requests.open and scheduler.is_fully_idle():
            self.requests.finish_all(cancelled=True)

    def _finish(self, key: str, reason: dict[str, Any]) -> None:
        """An abort with a status is the engine's own. Its message may quote the request."""
        error = (status := reason.get("status_code")) and str(int(status))
        self.requests.finish(key, error, cancelled=reason["type"] == "abort" and not error)


def _receive(manager: object, call: Any, request: Any) -> None:
    note_headers(call.external_trace_header or getattr(request, "headers", None))


def _send(stats: Any, *_: object) -> None:
    setattr(stats, KEY, ticket(time.perf_counter() - stats.created_time))


def _pickle(state: dict[str, object], stats: object) -> None:
    state[KEY] = getattr(stats, KEY, None)


def _copy(copy: object, kind: type, stats: object, *_: object) -> None:
    setattr(copy, KEY, getattr(stats, KEY, None))
