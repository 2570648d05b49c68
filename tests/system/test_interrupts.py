import signal
import time

import pytest

from allocator_core.system.interrupts import uninterrupted
from support import interrupt, run_python


def test_ctrl_c_comes_when_the_outermost_block_ends():
    steps = []

    def work():
        with uninterrupted:
            with uninterrupted:
                interrupt()
            steps.append("inside")
        steps.append("after")

    with pytest.raises(KeyboardInterrupt):
        work()
    assert (steps, signal.getsignal(signal.SIGINT)) == (["inside"], signal.default_int_handler)


def test_a_second_ctrl_c_stops_a_step_that_hangs():
    def hang():
        with uninterrupted:
            interrupt()
            time.sleep(1.1)
            interrupt()
            pytest.fail("the second one was deferred too")

    with pytest.raises(KeyboardInterrupt):
        hang()


def test_a_handler_that_c_code_has_set_stays():
    printed = run_python("""
        import faulthandler, sys
        from allocator_core.system.interrupts import uninterrupted
        signal.signal(signal.SIGUSR1, lambda *_: print("Python's"))
        faulthandler.register(signal.SIGUSR1, sys.stdout, all_threads=False)
        with uninterrupted:
            pass
        signal.raise_signal(signal.SIGUSR1)
    """)
    assert printed.startswith("Stack")
