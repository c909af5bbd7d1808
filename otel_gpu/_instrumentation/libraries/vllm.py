"""Where vLLM's requests and steps pass. A ticket travels among a request's trace headers, and a plan on the batch."""

from __future__ import annotations

import functools
import inspect
import operator
import os
from collections.abc import Iterable
from typing import Any

from otel_gpu._config.standard import VARIABLES
from otel_gpu._config.variables import KEPT
from otel_gpu._instrumentation.base import Around
from otel_gpu._instrumentation.libraries.engines import KEY, Engine, note_headers, ticket
from otel_gpu._util.clock import time_ns
from otel_gpu._util.patching import Args, Function, Kwargs

_ENGINE, _SCHEDULER, _WORKER = "vllm.v1.engine", "vllm.v1.core.sched.scheduler", "vllm.v1.worker.gpu_worker"
_signature = functools.cache(inspect.signature)
_ENDPOINT = VARIABLES["OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"]


class Vllm(Engine):
    name, title = "vllm", "vLLM"
    summary = "wraps vLLM's front end, scheduler and workers"
    made = operator.attrgetter("num_output_tokens")
    _number, _offline, _stopped = 0, False, frozenset[str]()

    def seams(self) -> Iterable[tuple[str, str, Around]]:
        yield "vllm.utils.system_utils", "kill_process_tree", self.before(self.let_deliver)
        yield "vllm.tracing.otel", "init_otel_tracer", self.before(_keep_endpoint)
        yield f"{_ENGINE}.async_llm", "AsyncLLM.add_request", self._receive
        yield f"{_ENGINE}.llm_engine", "LLMEngine.add_request", self._receive
        yield f"{_ENGINE}.output_processor", "OutputProcessor.add_request", self.before(self._send)
        yield f"{_ENGINE}.output_processor", "OutputProcessor.process_outputs", self.after(self._mark_stopped)
        yield f"{_ENGINE}.core_client", "DPLBAsyncMPClient._abort_requests", self.before(self._mark_again)
        yield f"{_ENGINE}.core", "EngineCoreProc.__init__", self.vital(self.take_process)
        yield f"{_ENGINE}.core", "EngineCoreProc.run_busy_loop", self.vital()
        yield f"{_ENGINE}.core", "EngineCore.__init__", self.run  # no span while it sizes its cache
        yield "vllm.v1.executor.multiproc_executor", "WorkerProc.__init__", self.vital(self.take_process)
        yield _SCHEDULER, "Scheduler.add_request", self.before(self._admit)
        yield _SCHEDULER, "Scheduler.schedule", self.after(self._schedule)
        yield _SCHEDULER, "Scheduler.update_from_output", self.after(self._update)
        yield _SCHEDULER, "Scheduler.finish_requests", self.after(self._abort)
        yield _WORKER, "Worker.execute_model", self._execute
        yield _WORKER, "Worker.sample_tokens", self.run_last

    def _receive(self, original: Function, args: Args, kwargs: Kwargs) -> Any:
        """vLLM is about to drop the headers, unless its own tracing is on."""
        with self.guard:
            note_headers(_signature(original).bind(*args, **kwargs).arguments.get("trace_headers"))
            self._offline = not inspect.iscoroutinefunction(inspect.unwrap(original))
        return original(*args, **kwargs)

    def _send(self, processor: object, request: Any, *_: object) -> None:
        request.trace_headers = {**(request.trace_headers or {}), KEY: _ticket(request, self._offline)}

    def _mark_stopped(self, outputs: Any, *_: object) -> None:
        """The front end finds stop strings, and aborts those requests just as it does the cancelled ones.

        A second id tells them apart. The scheduler ignores an id that it does not know.
        """
        self._stopped = frozenset(outputs.reqs_to_abort)
        outputs.reqs_to_abort += [KEY + key for key in self._stopped]

    def _mark_again(self, client: object, keys: list[str], *_: object) -> None:
        """With several engines, the front end drops the ids that none of them has."""
        keys += [KEY + key for key in self._stopped.intersection(keys)]

    def _admit(self, scheduler: Any, request: Any, *_: object) -> None:
        headers = dict(request.trace_headers or {})
        if (sent := headers.pop(KEY, None)) is not None:
            request.trace_headers = headers or None
        else:  # the front end is not traced
            note_headers(headers)
            sent = _ticket(request)
        model = scheduler.vllm_config.model_config.served_model_name
        self.requests.admit(request.request_id, request, sent, model, request.num_prompt_tokens)

    def _schedule(self, batch: Any, scheduler: Any, *_: object) -> None:
        tokens, requests = batch.num_scheduled_tokens, self.requests
        for key in batch.preempted_req_ids or ():
            requests.preempt(key)
        prefilling = requests.schedule(tokens, lambda one: one.num_computed_tokens >= one.num_tokens)
        prefill = sum(map(tokens.get, prefilling))
        counts = prefill, batch.total_num_scheduled_tokens - prefill, scheduler.get_request_counts()[1]
        self._number += bool(tokens)
        plan = requests.plan(self._number, tokens, prefilling, *counts, scheduler.kv_cache_manager.usage)
        setattr(batch, KEY, plan)

    def _update(self, result: object, scheduler: Any, *_: object) -> None:
        self.requests.note_tokens()
        for key in self.requests.open.keys() & scheduler.finished_req_ids:
            reason = str(self.requests.open[key].handle.get_finished_reason())
            self.requests.finish(key, reason if reason == "error" else None, cancelled=reason == "abort")

    def _abort(self, result: object, scheduler: Any, keys: object = (), *_: object) -> None:
        if keys is None:  # the engine stops or pauses, and no caller has left
            self.requests.finish_all(unfinished=True)
        for key in keys if isinstance(keys, list) else ():
            if key.startswith(KEY):
                self.requests.finish(key.removeprefix(KEY))
        self._update(result, scheduler)

    def _execute(self, original: Function, args: Args, kwargs: Kwargs) -> Any:
        """A step that gives no result here goes on in `sample_tokens`."""
        goes_on = False
        with self.guard:
            worker, batch = args[:2]
            goes_on = worker.model_config.runner_type != "pooling"
            stage = worker.rank // worker.parallel_config.tensor_parallel_size
            self.steps.begin(getattr(batch, KEY, None), stage)
        result = self.run(original, args, kwargs)
        if result is not None or not goes_on:
            self.steps.end()
        return result


def _keep_endpoint(*_: object) -> None:
    """vLLM tells its children its own endpoint through the standard variable. Our spans must not follow."""
    os.environ[KEPT + _ENDPOINT.name] = _ENDPOINT.text()


def _ticket(request: Any, offline: bool = False) -> str:
    return ticket(time_ns() / 1e9 - request.arrival_time, offline)
