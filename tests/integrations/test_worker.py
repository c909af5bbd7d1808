import inspect
import sys

import pytest

import otel_gpu
from otel_gpu.testing import capture
from tests.support import network
from tests.support.programs import named, one


def test_at_home_a_worker_is_the_function_with_a_span():
    def train(config, *, epochs=1):
        """Trains."""
        return epochs

    wrapped = otel_gpu.worker(train)
    assert (inspect.signature(wrapped), wrapped.__name__, wrapped.__doc__) == (
        inspect.signature(train),
        "train",
        "Trains.",
    )
    with capture() as spans:
        assert wrapped({}, epochs=3) == 3
    assert [span.name.rpartition(".")[2] for span in spans] == ["train"]


def test_a_spawned_process_gets_the_context_and_the_settings_but_no_secret(programs):
    result = programs.run(
        """
        import multiprocessing

        def report():
            return sorted(name for name in os.environ if name.startswith("OTEL_"))

        @otel_gpu.worker
        def fail():
            raise ValueError("in the worker")

        if __name__ == "__main__":
            folder = os.environ.pop("OTEL_GPU_TRACE_DIR")
            pool = multiprocessing.get_context("spawn").Pool(1)
            os.environ.update(OTEL_GPU_TRACE_DIR=folder, OTEL_EXPORTER_OTLP_HEADERS="key=1", OTEL_GPU_PROFILE_TOKEN="1")
            otel_gpu.configure(service_name="driver")
            with otel_gpu.span("launch"):
                print(json.dumps(pool.apply(otel_gpu.worker(report))))
                (process := multiprocessing.get_context("spawn").Process(target=fail)).start()
                process.join()
            pool.terminate()
        """,
        OTEL_GPU_SIGTERM="false",
    )
    assert result.value == ["OTEL_GPU_SIGTERM", "OTEL_GPU_TRACE_DIR"]
    for name in ("report", "fail"):
        made = one(result.spans, name)
        assert (made["parent_id"], made["resource"]["service.name"]) == (
            one(result.spans, "launch")["span_id"],
            "driver",
        )
    assert 'raise ValueError("in the worker")' in made["events"][0]["attributes"]["exception.stacktrace"]


@pytest.mark.skipif(sys.version_info < (3, 11), reason="Ray needs Python 3.11")
def test_ray_train_workers_and_tasks_continue_the_drivers_trace(programs):
    script = programs.write(
        """
        import tempfile, ray
        with tempfile.TemporaryDirectory(prefix="ray") as scratch:
            ray.init(address="local", include_dashboard=False, num_cpus=4, _temp_dir=scratch)
            try:
                os.environ["OTEL_GPU_TRACE_DIR"] = "traces"  # after the cluster has taken our environment
                from examples import ray_training
                ray_training.main(os.path.abspath("results"))

                @ray.remote
                @otel_gpu.worker
                def task(x):
                    return 1 / x

                with otel_gpu.span("tasks"):
                    assert ray.get(task.remote(x=2)) == 0.5
                    ray.wait([task.remote(0)])
            finally:
                ray.shutdown()
        """
    )
    (programs.home / "ray_bootstrap_config.yaml").write_text("{}")  # or Ray probes cloud metadata addresses
    off = ("RAY_USAGE_STATS_ENABLED", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "RAY_ENABLE_UV_RUN_RUNTIME_ENV")
    settings = dict.fromkeys(off, 0) | {
        "HOME": programs.home,
        "RAY_ADDRESS": None,
        "OTEL_GPU_TRACE_DIR": None,
    }
    spans = programs.finish(programs.spawn([*network.prefix(), sys.executable, script], **settings)).spans

    workers = named(spans, "train_loop")
    assert [span["parent_id"] for span in workers] == [one(spans, "fit")["span_id"]] * 2
    assert sorted(span["attributes"]["distributed.rank"] for span in workers) == [0, 1]
    steps = named(spans, "step")
    assert (len(steps), len({span["trace_id"] for span in steps})) == (10, 5)
    assert {span["links"][0]["span_id"] for span in steps} == {span["span_id"] for span in workers}
    assert {span["resource"]["service.name"] for span in spans} == {"ray-training"}
    tasks = named(spans, "task")
    assert [(s["parent_id"], s["status"]) for s in tasks] == [
        (one(spans, "tasks")["span_id"], s) for s in ("UNSET", "ERROR")
    ]
