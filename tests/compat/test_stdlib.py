import multiprocessing
import threading

from otel_gpu._compat import stdlib


def test_a_threads_target_is_known_and_its_run_can_be_surrounded():
    calls = []
    thread = threading.Thread(target=(target := lambda: calls.append("run")))
    assert stdlib.target_of(thread) is target
    stdlib.around_run(thread, lambda body: lambda: (calls.append("before"), body()))
    thread.start()
    thread.join()
    assert calls == ["before", "run"] and "_bootstrap_inner" not in vars(thread)


def in_a_worker():
    receives, sends = stdlib.pool_connections()
    return receives.readable, sends.writable, stdlib.inherited_by_children()["test"]


def test_a_pools_worker_has_its_connections_and_its_parents_settings(monkeypatch):
    monkeypatch.setitem(stdlib.inherited_by_children(), "test", 7)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply(in_a_worker) == (True, True, 7)
    assert stdlib.pool_connections() is None


def test_each_missing_name_gets_one_warning(caplog):
    for _ in range(2):
        assert stdlib.target_of(object()) is None
        stdlib.around_run(object(), print)
    assert len(caplog.messages) == 1
