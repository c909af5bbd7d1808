def test_a_finalizer_still_runs_before_multiprocessing_waits_for_the_child_that_it_stops(programs):
    code = """
        import multiprocessing, multiprocessing.util, weakref

        if __name__ == "__main__":
            child = multiprocessing.get_context("spawn").Process(target=time.sleep, args=(30,))
            child.start()
            weakref.finalize(child, lambda: print(json.dumps(child.is_alive())) or child.kill())
    """
    assert programs.command("run", programs.write(code)).value is True
