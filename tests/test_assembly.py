def test_only_the_assembly_registers_anything(programs):
    code = """
        import atexit, gc, importlib, json, os, pkgutil, sys, threading
        import opentelemetry.trace
        callers = []
        def noting(function):
            def noted(*args, **kwargs):
                callers.append(sys._getframe(1).f_globals["__name__"])
                return function(*args, **kwargs)
            return noted
        os.register_at_fork, atexit.register = noting(os.register_at_fork), noting(atexit.register)
        import otel_gpu
        from otel_gpu._core import active, components, outputs
        def state():
            ours = [each for each in sys.meta_path if getattr(each, "__module__", "").startswith("otel_gpu")]
            return components.registered[:], outputs.registered[:], active.observers[:], gc.callbacks[:], ours
        before, had_torch = state(), "torch" in sys.modules
        for module in pkgutil.walk_packages(otel_gpu.__path__, "otel_gpu."):
            importlib.import_module(module.name)
        assert state() == before and threading.active_count() == 1 and not had_torch
        print(json.dumps([name for name in callers if name.startswith("otel_gpu")]))
    """
    assert programs.finish(programs.launch(programs.write(code, prelude=False))).value == [
        "otel_gpu._assembly"
    ]
