import pytest

from support import run_python


@pytest.mark.guest
def test_a_child_has_counted_the_fork_before_any_hook_runs():
    run_python("""
        import threading, time
        from allocator_core.system import lifecycle

        seen, local, ready = [], threading.local(), threading.Event()

        class Witness:
            def __del__(self):
                seen.append(lifecycle.fork_count())

        def hold():
            local.witness = Witness()
            ready.set()
            time.sleep(100)

        lifecycle.at_fork(in_child=lambda: seen.append("hook"))
        threading.Thread(target=hold, daemon=True).start()
        ready.wait()
        if not os.fork():
            os._exit(seen != [1, "hook"])
        assert os.wait()[1] == 0 and lifecycle.fork_count() == 0
    """)
