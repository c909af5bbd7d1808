"""The verdicts on a service. Each takes what it explains out of the way of those after it."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Collection, Iterator, Sequence

from otel_gpu._analysis.model import Process, Span
from otel_gpu._analysis.results import Block, Curves, Finding, Result, Section, Text
from otel_gpu._analysis.run import Analysis, Run
from otel_gpu._analysis.service import errors, loops, queues, sizes, tails, traffic, unanswered
from otel_gpu._analysis.service.calls import MIN_CALLS, Account, Call, Route, by_process
from otel_gpu._analysis.service.changes import Changes
from otel_gpu._analysis.service.notes import Notes
from otel_gpu._analysis.store import Role
from otel_gpu._model import names

_ROUTES, _DRAWN = 20, 3
_BLOCKS = 10_000
_MIN_SHARE = 0.01  # of the time of all requests


class Services(Analysis):
    def __init__(self) -> None:
        self._notes = Notes()
        self._blocks: list[Span] = []
        self._training: set[Process] = set()

    def add(self, span: Span) -> None:
        if span.process in self._training:  # there, the budget and the stragglers say where the time goes
            return
        # An engine's request has its own stages, and too many steps to follow.
        self._notes.add(span._replace(links=()) if span.role == names.ENGINE_ROLE else span)
        if span.role == names.STEP_ROLE:
            self._training.add(span.process)
        elif span.role == names.BLOCKED_ROLE and len(self._blocks) < _BLOCKS:
            self._blocks.append(span)

    def across(self, run: Run, processes: Collection[Process]) -> Iterator[Finding]:
        """Compares the hosts and versions of a service whose processes ran one after the other."""
        account = Account(
            [one for one in run.store.processes.values() if one.process in processes], self._notes
        )
        for one in _judge(account)[0]:
            yield from () if one.route.is_nested else one.compared(replicas=True, rises=False)

    def finish(self, run: Run) -> Result:
        stored = run.store.processes.values()
        processes = [one for one in stored if one.process not in self._training and not one.has_steps]
        account, serves = Account(processes, self._notes), len(processes) == len(stored)
        judged, everyone = _judge(account)
        requests = [one for one in judged if serves and not one.route.is_nested]  # else they help a training
        total_ms = sum(sum(one.route.times) for one in judged if not one.route.is_nested)
        # Ranks that work on the same requests are no replicas.
        replicas = all(label.role == Role.WORK for label in run.store.labels)
        workers = {one.worker for one in judged if one.overload}
        findings = [*errors.findings(account), *loops.findings(self._blocks, account.serving)] * serves
        for one in judged:
            if len(one.calls) < MIN_CALLS or (one.route.is_nested and findings) or one.route.name in workers:
                continue
            own = [*filter(None, [one.overload]), *one.compared(replicas, rises=True)] * (one in requests)
            own += tails.Tails(one.calls, one.fit, list(one.warm(account))).findings(
                everyone, bool(one.overload)
            )
            weight = min(1, sum(one.route.times) / max(1e-3, total_ms))
            weighted = (dataclasses.replace(each, share=(each.share or 0) * weight) for each in own)
            findings += [each for each in weighted if (each.share or 0) >= _MIN_SHARE]
        is_explained = any(one.kind in ("hang", "crash") for one in run.findings)
        lives = [life for attempt in run.attempts[-1:] for life in attempt.members if not is_explained]
        stuck = list(unanswered.judge(lives))[:_DRAWN]
        findings += (one for one in stuck if isinstance(one, Finding))
        figures = [traffic.figures(one.route, one.spread, one.fit) for one in requests]
        blocks: list[Block] = []
        for one, known in zip(requests[:_DRAWN], figures, strict=False):
            blocks += [Text(known.notes), Curves(list(traffic.curves(one.route, one.spread)))]
        section = Section("requests", "Requests", blocks) if blocks else None
        return Result(
            findings, section, [one for one in stuck if isinstance(one, str)], {"requests": figures or None}
        )


def _judge(account: Account) -> tuple[list[_Judged], list[Call]]:
    """The routes with enough calls, and the calls of all: a rare one can hold the others up."""
    common = [route for route in account.routes if route.count >= MIN_CALLS][:_ROUTES]
    rare = [route for route in account.routes if route.count < MIN_CALLS][:_ROUTES]
    judged = [_Judged(account, route, [one for one in common if one is not route]) for route in common]
    everyone = [call for one in judged if not one.route.is_nested for call in one.calls]
    everyone += (call for route in rare if not route.is_nested for call in account.calls(route, route.places))
    for one in judged:
        one.overload = queues.overload(one.route, one.calls, everyone, one.worker) if one.calls else None
    return judged, everyone


class _Judged:
    """A route's successive `calls` show how they hold each other up, and its `spread` how they change."""

    overload: Finding | None = None

    def __init__(self, account: Account, route: Route, others: Sequence[Route]) -> None:
        self.route = route
        self.calls = self.spread = account.calls(route, route.worst())
        if len(self.calls) < len(route.places):
            self.spread = account.calls(route, route.spread())
        self.worker, self.fit = "", sizes.fit(self.calls) if self.calls else sizes.Fit(0, {})
        if not (self.fit.rates and all(call.ms < 1.5 * self.fit.expected(call) for call in self.calls)):
            waits = [call.wait for call in self.calls]
            self.worker = queues.infer_waits(self.calls, others)
            if waits != [call.wait for call in self.calls] or self.worker:
                self.fit = sizes.fit(self.calls)
        self._all = list(dict.fromkeys([*self.calls, *self.spread]))
        for call in self._all:
            call.expected = self.fit.expected(call)

    def compared(self, replicas: bool, rises: bool) -> Iterator[Finding]:
        # The waits of calls that are not successive can't be inferred.
        if self.calls and (self.spread is self.calls or self.calls[0].queue or not self.overload):
            changes = Changes(self.spread, self._all, bool(self.overload))
            yield from changes.versions()
            yield from changes.replicas() if replicas else ()
            yield from changes.rises() if rises else ()

    def warm(self, account: Account) -> Iterator[Call]:
        """Without each process's first call, and those that were slow with it or right after it."""
        for own in by_process(self.calls):
            since, _ = account.serving.get(own[0].process, (math.inf, 0))
            cold = own[0].start <= self.route.first or own[0].end <= since
            for call in own:
                cold = cold and (call is own[0] or call.ms > 2 * call.expected)
                if not cold:
                    yield call
