"""What the host gave a span, where Python was, and event loops that stood still."""

import sys
import threading
import weakref
from collections import Counter

import pytest

from otel_gpu._util import frames
from tests.support.programs import named, one, spans_in

MIB = 2**20
START = """
import asyncio, ctypes, socket, threading
otel_gpu.configure()

def compute(seconds):
    until = time.thread_time() + seconds
    while time.thread_time() < until: pass
"""


def test_steps_and_outermost_spans_have_the_hosts_figures(programs):
    code = """
import mmap
open("file", "wb").write(bytes(40 * 2**20))
kept = [mmap.mmap(os.open("file", os.O_RDWR), 0)]
with otel_gpu.step(): pass
compute(0.05)
with otel_gpu.step():
    kept += b"x" * 20 * 2**20, max(kept[0][::4096])

os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
if not (neighbour := os.fork()):
    compute(30)
    os._exit(0)
with otel_gpu.span("crowded"), otel_gpu.span("inner"):
    compute(0.2)
os.kill(neighbour, 9)
with otel_gpu.span("asleep"):
    time.sleep(0.5)
for _ in range(2000):
    with otel_gpu.span("tiny"): pass
"""
    spans = programs.run(START + code).spans
    first, second = (step["attributes"] for step in named(spans, "step"))
    resident, files = (
        second[key] - first[key] for key in ("host.memory.resident_bytes", "host.memory.file_bytes")
    )
    assert (files / MIB, (resident - files) / MIB) == pytest.approx((40, 20), abs=6)
    assert second["host.cpu_ms"] >= 50  # since the last step ended
    crowded, asleep = (one(spans, name)["attributes"] for name in ("crowded", "asleep"))
    assert 200 <= crowded["host.cpu_ms"] < 300 and crowded["host.core_wait_ms"] > 50
    assert asleep["host.cpu_ms"] < 50
    assert "host.cpu_ms" not in one(spans, "inner")["attributes"]
    assert 1 <= sum("host.cpu_ms" in span["attributes"] for span in named(spans, "tiny")) < 200


def test_a_generator_is_not_charged_with_its_readers_cpu_time(programs):
    code = """
@otel_gpu.span
def items():
    yield from range(3)
for _ in items():
    compute(0.02)
"""
    found = one(programs.run(START + code).spans, "items")["attributes"]
    assert "host.memory.resident_bytes" in found and not found.keys() & {"host.cpu_ms", "host.core_wait_ms"}


def test_a_long_span_in_a_burst_of_short_ones_has_only_its_own_cpu_time(programs):
    code = """
for name, action in [("busy", compute), ("asleep", time.sleep)] * 5:
    for _ in range(300):
        with otel_gpu.span("tiny"): pass
    with otel_gpu.span(name):
        action(0.03)
"""
    spans = programs.run(START + code).spans
    busy, asleep = (
        [each["attributes"]["host.cpu_ms"] for each in named(spans, name)] for name in ("busy", "asleep")
    )
    assert len(busy) == len(asleep) == 5
    assert min(busy) >= 29.5 and sorted(busy)[2] < 33 and 0 <= min(asleep) <= sorted(asleep)[2] < 3


def functions(spans, times="otel_gpu.sampled.ms"):
    found = Counter()
    for values in (span["attributes"] for span in spans if times in span["attributes"]):
        for frame, ms in zip(values["otel_gpu.sampled.frames"], values[times], strict=True):
            found[frame.split()[0]] += ms
    return found


def test_samples_go_to_the_innermost_span_of_their_thread_or_to_the_next_step(programs):
    code = """
import gc, random
def reward(): threading.Event().wait(0.4)
def log(): time.sleep(0.4)
def model(): time.sleep(0.4)
@otel_gpu.span("upload")
def upload(): time.sleep(1)

gc.disable()
random.seed(0)
before = random.getstate()
threading.Thread(target=upload).start()
with otel_gpu.span("all"):
    for _ in range(3):
        with otel_gpu.step():
            reward()
            otel_gpu.span(model)()
        log()
assert (sys.gettrace(), sys.getprofile(), gc.isenabled(), random.getstate()) == (None, None, False, before)
"""
    spans = programs.run(START + code).spans
    steps = named(spans, "step")
    assert {name for name, _ in functions(steps).most_common(2)} == {"reward", "log"}
    assert 500 < functions(steps)["reward"] < 2400
    between = functions(steps, "otel_gpu.sampled.between_ms")
    assert (between["log"], between["reward"]) == (functions(steps)["log"], 0)
    for name in ("model", "upload"):
        assert functions(named(spans, name)).most_common(1)[0][0] == name
    assert "upload (program.py:16)" in one(spans, "upload")["attributes"]["otel_gpu.sampled.frames"]


def test_a_loop_is_blocked_only_while_other_work_is_due_on_it(programs):
    code = """
async def in_a_task(): time.sleep(0.6)
def in_a_callback(): time.sleep(0.6)
async def with_the_gil(): sum(range(count))
async def with_input(theirs): theirs.send(b"x"); time.sleep(0.6)
async def alone(): time.sleep(0.6)

async def beside_a_timer(start):
    with otel_gpu.span("request"):
        await asyncio.sleep(0.15)
        asyncio.get_running_loop().call_later(0.02, start)
        await asyncio.sleep(0.04)

async def main():
    loop = asyncio.get_running_loop()
    with otel_gpu.span("job"):
        await asyncio.sleep(0.3)
        await alone()
        await asyncio.wait_for(asyncio.gather(alone()), 60)
    await beside_a_timer(lambda: loop.create_task(in_a_task()))
    await beside_a_timer(in_a_callback)
    await beside_a_timer(lambda: loop.create_task(with_the_gil()))
    ours, theirs = socket.socketpair()
    loop.add_reader(ours, ours.recv, 1)
    await beside_a_timer(int)
    await with_input(theirs)
    await asyncio.sleep(0.1)

began = time.thread_time()
sum(range(10**6))
count = int(10**6 * 0.4 / (time.thread_time() - began))
asyncio.run(main())
"""
    programs.run(START + code)
    blocks = named(spans_in(programs.folder, records=True), "otel_gpu.blocked_loop")
    by_function = {block["attributes"]["code.function.name"]: block for block in blocks}
    assert list(by_function) == ["in_a_task", "in_a_callback", "with_the_gil", "with_input"]
    block = by_function["in_a_task"]
    assert block["attributes"]["code.stacktrace"].endswith("in_a_task(): time.sleep(0.6)\n")
    assert 0.4e9 < block["end"] - block["start"] < 2e9


def test_a_loop_that_is_blocked_in_short_pieces_is_seen(programs):
    code = """
def look_up(): time.sleep(0.05)

async def main():
    for _ in range(30):
        with otel_gpu.span("request"):
            asyncio.get_running_loop().call_soon(int)
            look_up()
            await asyncio.sleep(0.02)

asyncio.run(main())
"""
    programs.run(START + code)
    blocks = named(spans_in(programs.folder, records=True), "otel_gpu.blocked_loop")
    assert 10 <= [block["attributes"]["code.function.name"] for block in blocks].count("look_up") <= 30


@pytest.mark.parametrize("run", ["asyncio.run", "asyncio.new_event_loop().run_until_complete"])
def test_the_main_loop_is_watched_although_all_spans_are_on_other_threads(programs, run):
    code = f"""
def fetch(): time.sleep(0.6)

@otel_gpu.span
def predict(): time.sleep(0.1)

async def main():
    for _ in range(15):
        await asyncio.to_thread(predict)
    asyncio.get_running_loop().call_soon(int)
    fetch()
    await asyncio.sleep(0.1)

{run}(main())
"""
    programs.run(START + code)
    blocks = named(spans_in(programs.folder, records=True), "otel_gpu.blocked_loop")
    assert "fetch" in [block["attributes"]["code.function.name"] for block in blocks]


def test_a_heartbeat_counts_the_calls_that_stay_open(programs):
    code = """
async def request():
    with otel_gpu.span("request"), otel_gpu.span("infer"):
        await asyncio.sleep(11.5)

async def main():
    await asyncio.gather(request(), request())

asyncio.run(main())
"""
    programs.run(START + code)
    beat = named(spans_in(programs.folder, records=True), "otel_gpu.process.heartbeat")[0]["attributes"]
    assert [beat[f"otel_gpu.process.open_{key}"] for key in ("spans", "counts")] == [
        ["request", "infer"],
        [2, 2],
    ]


def test_reading_a_threads_stack_keeps_none_of_its_variables_alive():
    class Tensor: ...

    def work():
        held.append(weakref.ref(tensor := Tensor()))
        arrived.set()
        go_on.wait(60)
        return bool(tensor)

    def let_it_end_at_our_next_line(frame, event, _):
        if frame.f_code.co_name == "_place" and not go_on.is_set():
            go_on.set()
            thread.join()
            alive.append(held[0]())

    held, alive, arrived, go_on = [], [], threading.Event(), threading.Event()
    (thread := threading.Thread(target=work)).start()
    arrived.wait(60)
    sys.settrace(let_it_end_at_our_next_line)
    try:
        stack = frames.of_thread(thread.ident)
    finally:
        sys.settrace(None)
    assert alive == [None] and frames.own(stack).code.co_name == "work"


@pytest.mark.parametrize("threshold", range(200, 204))
def test_no_collection_lets_a_thread_go_on_while_its_stack_is_read(programs, threshold):
    """Before Python 3.12, reading `f_back` allocates, and would then write to a frame that is gone."""
    code = """
import gc, threading
from otel_gpu._util import frames

def down(depth):
    return down(depth - 1) if depth else (arrived.set(), held.acquire())

def overwrite(depth, a={}, b={}, c={}, d={}, e={}, f={}, g={}, h={}, i={}, j={}, k={}, l={}, m={}, n={}):
    return overwrite(depth - 1) if depth else time.sleep(60)

def let_it_go_on(*_):
    if held.locked():
        held.release()
        time.sleep(0.2)

arrived, held = threading.Event(), threading.Lock()
held.acquire()
(thread := threading.Thread(target=lambda: (down(300), overwrite(300)), daemon=True)).start()
arrived.wait()
gc.collect()
gc.callbacks.append(let_it_go_on)
gc.set_threshold(THRESHOLD)
names = [each.code.co_name for each in frames.of_thread(thread.ident)]
print(json.dumps([gc.isenabled(), names.count("down"), names[0]]))
"""
    assert programs.run(code.replace("THRESHOLD", str(threshold))).value == [True, 301, "_bootstrap"]
