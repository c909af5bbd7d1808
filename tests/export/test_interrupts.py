import json


def test_a_signal_handlers_exception_reaches_the_program_from_configure_and_flush(programs):
    """The signal comes as each function of `_export/` starts in turn, and each call is then tried again."""
    result = programs.run(
        """
        import signal
        from otel_gpu._instrumentation.runtime import sigterm

        def handler(*_):
            raise TimeoutError("the program's")

        def interrupt_a_new_function(frame, event, _):
            if event == "call" and "/_export/" in frame.f_code.co_filename and frame.f_code not in seen:
                seen.add(frame.f_code)
                sys.setprofile(None)
                signal.raise_signal(signal.SIGUSR1)

        signal.signal(signal.SIGUSR1, handler)
        seen, caught = set(), 0
        for call in (otel_gpu.configure, otel_gpu.span("work")(os.getpid), otel_gpu.flush):
            while True:
                try:
                    sys.setprofile(None if call.__name__ == "getpid" else interrupt_a_new_function)
                    call()
                    sys.setprofile(None)
                    break
                except TimeoutError:
                    caught += 1
        print(json.dumps([len(seen), caught, bool(sigterm._swap_action().handler)]))
        """,
        OTEL_METRICS_EXPORTER="console",
    )
    ((sent, caught, handles_sigterm),) = [
        json.loads(line) for line in result.out.splitlines() if line[:1] == "["
    ]
    assert sent == caught > 30 and handles_sigterm
    assert ([span["name"] for span in result.spans], result.err) == (["work"], "")
