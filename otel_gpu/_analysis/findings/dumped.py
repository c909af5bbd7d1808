"""Turns Flight Recorder dumps into where each rank was last seen, which is then analysed as for spans."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import takewhile

from otel_gpu._analysis import model, phrases, store
from otel_gpu._analysis.readers.dumps import Dump, Entry
from otel_gpu._analysis.run import Run
from otel_gpu._analysis.runs import last_seen, lives, mismatches, stops
from otel_gpu._model import names

_WIDTHS = {"Double": 8, "Long": 8, "Float": 4, "Int": 4, "Half": 2, "BFloat16": 2, "Byte": 1, "Bool": 1}
_ROOTED = ("broadcast", "reduce", "gather", "scatter")  # one rank can finish these before another starts
_ENDINGS = ("hang", "silent_rank", "collective_mismatch", "crash", "out_of_memory")
_DOUBT = "This assumes that the job had stopped when it was dumped."
_NO_DUMP = (
    "A rank leaves none if it has died, or is stuck outside any collective. Read the end of its output, or take "
    "its stack with `py-spy dump --pid PID`."
)
_PAIRED = "Every rank waits in sends and receives whose other halves are queued, so no rank is missing."
_PAIRED_ADVICE = (
    "If each rank's calls are one batch, look for a kernel that does not end. Single calls run in order, so "
    "sends that come first on both sides wait for each other. The dumps do not tell which."
)
_CALL = names.OPERATION, names.GROUP, names.SEQUENCE, names.PAYLOAD_BYTES, names.DTYPE
_SPAN = model.Span("", 0, 0, "", 0, 0, False, True, None, None, {}, role=names.STALL_ROLE)
_MS, _SKEW_NS, _YOUNG_MS, _WRITING_MS = 10**6, 5 * 10**9, 2000, 120_000
_members = lru_cache(lambda text: [int(rank) for rank in re.findall(r"\d{1,7}", text)])


class _Rank(last_seen.LastSeen):
    """Calls are numbered within a channel: a group, or for a send and its receive the group and both ranks."""

    def __init__(self, dump: Dump, whole: bool) -> None:
        super().__init__(dump.rank, lives.Life(_SPAN.process, dump.rank), inside="no call that a dump shows")
        self.dump, self.calls, sent = dump, dict[tuple[str, int], tuple[store.Label, Entry]](), Counter[str]()
        # A batch's sends never finish by themselves. An entry for the batch has the same numbers, and does.
        batches = [((e.process_group[0], e.collective_seq_id, e.p2p_seq_id), e) for e in dump.entries]
        done = {batch for batch, one in batches if one.state == "completed" or one.retired}
        for batch, entry in batches:
            channel, number, group, peer = batch[0], batch[1], dump.pg_config.get(batch[0], {}), None
            name = re.sub(r"^\w*:_?(all_reduce_(?=barrier))?", "", entry.profiling_name)
            if pair := re.fullmatch(r"(send|recv) \d+(?:->|<-)(\d{1,7})", name):  # ranks within the group
                name, peer = pair[1], (_members(group.get("ranks", ""))[int(pair[2]) :] or [int(pair[2])])[0]
                channel += f" {(self.rank, peer) if name == 'send' else (peer, self.rank)}"
                number = sent[channel] = sent[channel] + (whole or batch not in done)
            if pair or not name.startswith(("coalesced", "send", "recv")):
                label = store.Label(name, 0, ("", ""), "", "", name, batch[0], group.get("ranks", ""), peer)
                self.calls[channel, number] = label, entry
                self.passed |= {channel: number} if batch in done else {}
        self.pending = [key for key in self.calls if key[1] > self.passed.get(key[0], 0)]
        firsts = dict(reversed(self.pending))
        for channel, last in [key for key in dict(self.pending).items() if key[0] not in self.passed]:
            label, entry = self.calls[channel, last]
            completed, enqueued = self.status(entry)
            oldest = last - (enqueued - completed) + 1  # the ring buffer may have overwritten it
            if not entry.p2p_seq_id and completed >= 0 and 0 < oldest < firsts[channel]:
                self.calls[channel, oldest] = label._replace(name="collective"), entry
                self.pending, firsts[channel] = [(channel, oldest), *self.pending], oldest
            self.passed[channel] = firsts[channel] - 1

    def status(self, entry: Entry) -> list[int]:
        status = self.dump.pg_status.get(str(entry.pg_id), {})  # its units depend on the back end
        return [status.get(f"last_{stage}_collective", -1) for stage in ("completed", "enqueued")]


def _locate(ranks: dict[int, _Rank], trusted: str) -> bool:
    """A rank waits in its oldest pending call. If others have finished that, its GPU has stopped instead.

    Says whether all wait in sends and receives whose other halves are queued.
    """
    for key, one in {head: each for each in ranks.values() for head in each.pending[:1]}.items():
        label, entry = one.calls[key]
        for other in filter(None, map(ranks.get, _members(label.group_ranks) * (not label.pairwise))):
            if one.status(entry)[0] < other.status(entry)[0] <= one.status(entry)[1]:
                other.passed.setdefault(*key)  # it has no entry of that group left
    furthest, behind, heads = dict(sorted(key for r in ranks.values() for key in r.passed.items())), set(), {}
    for one in ranks.values():
        for key, (label, entry) in ((key, one.calls[key]) for key in one.pending):
            came = (r.pending[:1] == [key] or r.passed.get(key[0], 0) >= key[1] for r in ranks.values())
            needed = len(_members(label.group_ranks)) * (label.operation in _ROOTED)
            if furthest[key[0]] >= key[1] and (not needed or sum(came) >= needed):
                behind.add(key)
                one.passed |= {} if entry.profiling_name.startswith(trusted) else dict([key])
        left = [(key, *one.calls[key]) for key in one.pending if key[1] > one.passed[key[0]]]
        heads[one] = list(takewhile(lambda call: call[1].pairwise, left)) or left[:1]  # a batch of sends
    reached = Counter(call[0] for calls in heads.values() for call in calls)
    for one in filter(heads.get, heads):
        key, label, entry = min(heads[one], key=lambda call: (call[0] in behind, reached[call[0]]))
        number = entry.p2p_seq_id if label.pairwise else key[1]
        stack = "\n".join(f'File "{at.get("filename")}", line {at.get("line")}' for at in entry.frames[::-1])
        one.report = _SPAN._replace(attributes={names.STACKTRACE: stack})
        one.inside = f"{label.name} {number} of group {label.group}, which others have finished"
        one.gpu = names.GPU_WORKING if key in behind else names.GPU_WAITING
        one.wait = None if key in behind else last_seen.Wait(label, number, label.pairwise - 2, "")
    # Only the oldest of each channel count, since one host may have run further ahead than another.
    oldest = [call for one in heads for call in heads[one] if call[0][1] == one.passed[call[0][0]] + 1]
    matched = (label.pairwise and reached[key] > 1 and key not in behind for key, label, _ in oldest)
    return bool(oldest) and all(heads.values()) and all(matched)


def amend(run: Run, dumps: Sequence[Dump]) -> Iterator[str]:
    """Changes the run's findings where the dumps tell more than its spans, and says what they cannot tell."""
    dumps = sorted(dumps, key=lambda one: [entry.time_created_ns for entry in one.entries[-1:]])
    newest, latest = dumps[-1].entries, sum(entry.time_created_ns for entry in dumps[-1].entries[-1:])
    during = [one for one in run.attempts if one.start < latest < one.end + 3 * _SKEW_NS]
    if run.attempts and not during:
        yield "The Flight Recorder dumps are not from this run's time, and were left out. Report them alone."
        return
    # A call can last for its timeout, and a buffer that has wrapped does not show its run's start.
    since = sum(e.time_created_ns - e.timeout_ms * _MS * bool(e.record_id) - _SKEW_NS for e in newest[:1])
    ends = [(d, [e.time_created_ns + e.timeout_ms * _MS * (not e.retired) for e in d.entries]) for d in dumps]
    usable = {one.rank: one for one, times in ends if one.written and max(times, default=since) >= since}
    whole = all(entry.record_id == at for one in usable.values() for at, entry in enumerate(one.entries))
    ranks, calls = {rank: _Rank(usable[rank], whole) for rank in sorted(usable)}, mismatches.Mismatches()
    texts = {group.get("ranks", "") for one in usable.values() for group in one.pg_config.values()}
    if absent := {rank for text in texts for rank in _members(text)} - ranks.keys():
        yield f"This run has no usable dump of {phrases.ranks(absent)}, so what happened there is unknown."
    pending = [(one.dump.written, one.calls[key][1]) for one in ranks.values() for key in one.pending]
    timed_out = any(-1000 < (at - e.time_created_ns) / _MS - e.timeout_ms < _WRITING_MS for at, e in pending)
    young = all(abs(written - entry.time_created_ns) < _YOUNG_MS * _MS for written, entry in pending)
    # Only the recorder "nccl" asks the GPU as it dumps. The others learn late that work has ended.
    paired = _locate(ranks, "nccl" if timed_out else "nccl:")
    steps = (step.end - latest for one in during for life in one.members for step in life.step_spans)
    went_on = any(_SKEW_NS < later < newest[-1].timeout_ms * _MS / 2 for later in steps)
    if not pending or went_on or any(one.state == "finished" for one in during):
        return
    for one, (group, number), (label, entry) in ((r, *c) for r in ranks.values() for c in r.calls.items()):
        if label.name != "collective" and not label.pairwise and number <= one.passed.get(group, 0) + 1:
            dtype = "".join(entry.input_dtypes[: label.name != "scatter"])  # only its root has an input
            size = sum(map(math.prod, entry.input_sizes)) * _WIDTHS[dtype] if dtype in _WIDTHS else None
            call = dict(zip(_CALL, (label.name, group, number, size, dtype), strict=True))
            calls.add(_SPAN._replace(rank=one.rank, attributes=call))
    which, damaged = "".join(map(run.which, during[-1:])), absent & {d.rank for d in dumps if not d.written}
    told = [one for one in run.findings if one.kind in _ENDINGS and one.summary.startswith(which)]
    # Only "nccl2" leaves no dump on the ranks that did not wait. Elsewhere, files may just be lost.
    by_design = len(absent) == 1 or pending[0][1].profiling_name.startswith("nccl2")
    for found in [odd] if (odd := calls.find(ranks)) else stops.Launch({**ranks}, max(ranks) + 1).findings():
        text = found.summary.replace("sent no spans, and never", "left no usable dump, and may never have")
        found = replace(found, summary=which + (text := text.replace(" spans ", " dumps ")), span=None)
        if found.kind == "silent_rank" and (damaged or not by_design):
            found = replace(found, kind="hang", ranks=None, advice="Get whole dumps of those ranks.")
        elif found.kind == "silent_rank":
            found = replace(found, advice=_NO_DUMP)
        elif found.kind == "hang" and paired and not absent:
            found = replace(found, summary=which + (text := _PAIRED), advice=_PAIRED_ADVICE, ranks=None)
        if not timed_out and (young or "no rank is missing" in text):
            yield f"Whether the job had stopped cannot be told from the dumps. {text}"
        elif not any(one.ranks for one in told) and (found.ranks or not told):
            run.findings = [one for one in run.findings if one not in told or one.kind == "crash"]
            run.findings += [found if timed_out else replace(found, advice=f"{found.advice} {_DOUBT}")]
