"""Finds the processes that trained together, and lines up their iterations."""

from __future__ import annotations

from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from statistics import median
from typing import NamedTuple

from otel_gpu._analysis.store import Record, Records
from otel_gpu._analysis.training.iterations import Track, tracks_of
from otel_gpu._analysis.training.places import Places
from otel_gpu._analysis.training.sweep import Iteration

MIN_STEPS = 5
#: After the first step, this many more are warm-up if they are slow and follow it directly.
_MORE_WARM_UP = 3
_SLOW = 1.5


class Step(NamedTuple):
    """One step, on all ranks that have it."""

    position: int
    name: str
    record: Record  # on one of the ranks
    iterations: dict[int, Iteration]  # by rank, which is 0 in a single process
    warm_up: bool

    @property
    def ms(self) -> float:
        return sum(iteration.ms for iteration in self.iterations.values()) / len(self.iterations)

    @property
    def whole(self) -> bool:
        return all(iteration.whole for iteration in self.iterations.values())


class Job:
    """One launch of a training program."""

    def __init__(self, tracks: Sequence[Track]) -> None:
        self.tracks = {track.rank or 0: track for track in sorted(tracks, key=lambda one: one.rank or 0)}
        self.places, self.run_id = tracks[0].places, tracks[0].run_id
        for track in tracks:
            track.measure()
        #: Why the time that its ranks wait for each other is not known, if it is not.
        self.blind = next(filter(None, (track.waits.blind for track in tracks)), None) if tracks[1:] else None
        self.sampled = any(track.sampled for track in tracks)
        #: The ranks that say what their steps consist of, which those outside OTEL_GPU_RANKS do not.
        self.detailed = {rank for rank, track in self.tracks.items() if track.detailed} or set(self.tracks)
        waiting = [rank for rank, track in self.tracks.items() if track.waits.any]
        #: The ranks that can be compared. One that exports only its steps has an unknown wait, not a short one.
        self.compared = waiting if waiting[1:] and not self.blind else []
        self.waits_are_seen = bool(self.compared) or any(track.records.outlines for track in tracks)
        #: Those of them in each stage of a pipeline. Any other job has one stage.
        self.stages = _stages({rank: self.tracks[rank].waits.neighbours for rank in self.compared})
        self.stage_of = {rank: stage for stage, ranks in enumerate(self.stages) for rank in ranks}
        #: Those that do the same work. A stage with one rank has only the other stages to go by.
        self.peers = self.stages if all(stage[1:] for stage in self.stages) else [self.compared]
        self.ms = max((track.step(-1).end - track.step(0).start) / 1e6 for track in tracks)
        self._indices = self._line_up()  # by rank: for each position, the track's index or -1
        self._length = max(map(len, self._indices.values()))
        self._warm_up: set[int] = set()
        self._warm_up = set(self._find_warm_up())

    def __len__(self) -> int:
        return self._length

    def steps(self, ranks: Sequence[int] | None = None) -> Iterator[Step]:
        """Those of which some rank has all times."""
        return filter(None, (self.step(position, ranks) for position in range(self._length)))

    def step(self, position: int, ranks: Iterable[int] | None = None) -> Step | None:
        iterations, known = {}, None
        for rank in self.tracks if ranks is None else ranks:
            track, indices = self.tracks[rank], self._indices[rank]
            if position < len(indices) and indices[position] >= 0 and (found := track[indices[position]]):
                iterations[rank] = found
                known = known or (track, track.step(indices[position]))
        if known is None:
            return None
        return Step(position, known[0].name(known[1]), known[1], iterations, position in self._warm_up)

    def iterations(self, ranks: Sequence[int], positions: Iterable[int]) -> Iterator[Iteration]:
        for position in positions:
            if step := self.step(position, ranks):
                yield from step.iterations.values()

    def warm_since(self, rank: int) -> int:
        """When its warm-up ended, on its own clock. With too few steps to tell, there is none."""
        track, indices = self.tracks[rank], self._indices[rank]
        last = max((indices[at] for at in self._warm_up if at < len(indices)), default=0)
        return track.step(max(last, 0)).end if len(track) >= MIN_STEPS else 0

    def _line_up(self) -> dict[int, Sequence[int]]:
        if len(self.tracks) == 1:
            return {rank: range(len(track)) for rank, track in self.tracks.items()}
        positions: dict[int, int] = {}
        lined_up: dict[int, Sequence[int]] = {}
        for rank, track in sorted(self.tracks.items(), key=lambda item: -len(item[1])):
            indices = array("q", [-1]) * (len(positions) + len(track))
            turns: Counter[int] = Counter()
            for index, step in enumerate(track.steps()):
                # A number that comes again is told apart by its turn, where ranks share no traces.
                turns[key := hash((track.name(step), step.number))] += 1
                known = (positions.get(hash(step.trace)), positions.get(hash((key, turns[key]))))
                position = next((one for one in known if one is not None), len(positions) // 2)
                if known == (None, None):
                    positions[hash(step.trace)] = positions[hash((key, turns[key]))] = position
                indices[position] = index
            lined_up[rank] = indices[: len(positions) // 2]
        return lined_up

    def _find_warm_up(self) -> Iterator[int]:
        some = list(self.tracks)[:4]
        by_name: dict[str, list[tuple[int, float]]] = defaultdict(list)
        for position in range(min(self._length, 5000)):
            if step := self.step(position, some):
                # Without what ranks lose by starting at different times.
                work_ms = max(one.work_ms for one in step.iterations.values())
                wait_ms = min(one.ms - one.work_ms for one in step.iterations.values())
                by_name[step.name].append((position, work_ms + wait_ms))
        for steps in by_name.values():
            usual = median(ms for _, ms in steps)
            for turn, (position, ms) in enumerate(steps[: 1 + min(_MORE_WARM_UP, len(steps) // 4)]):
                if ms > _SLOW * usual:
                    yield position
                elif turn:
                    break


def _stages(neighbours: Mapping[int, set[int]]) -> list[list[int]]:
    """Ranks that are joined by sends are a pipeline, in the order of their numbers."""
    stages: dict[int, list[int]] = defaultdict(list)
    unplaced = set(neighbours)
    for first in neighbours:
        joined = [first] if first in unplaced else []
        for rank in joined:
            unplaced.discard(rank)
            joined += neighbours.get(rank, set()).difference(joined)
        for stage, rank in enumerate(sorted(joined)):
            stages[stage] += [rank] * (rank in neighbours)
    return [sorted(ranks) for _, ranks in sorted(stages.items()) if ranks]


def find(processes: Iterable[Records]) -> list[Job]:
    places = Places()
    runs: dict[object, list[Track]] = defaultdict(list)
    for records in processes:
        for track in tracks_of(records, places) if records.has_steps else ():
            run = track.run_id or records.process.service
            runs[(run, records) if records.rank is None else run].append(track)
    return [Job(launch) for run in runs.values() for launch in _launches(run)]


def _launches(tracks: list[Track]) -> Iterator[list[Track]]:
    """A restart keeps the run's id and the ranks, but shares no trace with the launch before."""
    launches: list[tuple[dict[int | None, Track], set[int]]] = []
    alone: list[Track] = []
    for track in tracks:
        traces = {hash(step.trace) for step in track.steps()}
        for members, shared in launches:
            if track.rank not in members and not shared.isdisjoint(traces):
                members[track.rank] = track
                shared |= traces
                break
        else:
            launches.append(({track.rank: track}, traces))
    for members, _ in launches:
        if len(members) > 1:
            yield list(members.values())
        else:
            alone += members.values()
    # With no store to agree through, the ranks of one launch have only the run's id or the service in common.
    if len({track.rank for track in alone}) == len(alone) > 0:
        yield alone
    else:
        yield from ([track] for track in alone)
