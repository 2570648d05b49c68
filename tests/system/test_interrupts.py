import ctypes
import functools
import operator
import signal
import sys
import time

import pytest

from allocator_core.system.interrupts import uninterrupted
from installing import output_of, run
from support import interrupt, run_python

pytestmark = pytest.mark.guest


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


def test_a_signal_that_is_due_at_the_start_waits_too():
    steps = []

    def step():
        steps.append("inside")

    leave_due = functools.partial(ctypes.CDLL(None)["raise"], signal.SIGINT)
    leave = functools.partial(uninterrupted.__exit__, None, None, None)
    with pytest.raises(KeyboardInterrupt):  # No Python code runs between these calls.
        list(map(operator.call, [leave_due, uninterrupted.__enter__, step, leave]))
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


@pytest.mark.parametrize("has_private_module", [True, False])
def test_a_signal_waits_with_or_without_the_private_module(has_private_module):
    done = run(
        sys.executable,
        "-c",
        "import signal, sys, numpy\n"
        f"if not {has_private_module}: sys.modules['_signal'] = None\n"
        "from allocator_core.system import cpython, interrupts\n"
        "print(cpython.get_signal_handler is not signal.getsignal)\n"
        "signal.signal(signal.SIGUSR1, lambda *_: print('handler'))\n"
        "with interrupts.uninterrupted:\n"
        "    signal.raise_signal(signal.SIGUSR1)\n"
        "    print('step')",
    )
    assert done.stdout.split() == [str(has_private_module), "step", "handler"], done.stderr


def test_ctrl_c_in_a_finaliser_reaches_the_program():
    run_python("""
        import signal, time, pytest
        from allocator_core.system.interrupts import call_from_finaliser

        with pytest.raises(KeyboardInterrupt):
            call_from_finaliser(lambda: signal.raise_signal(signal.SIGINT))
            for _ in range(1000):
                time.sleep(0.01)
    """)


def test_a_finaliser_may_use_a_block_while_another_is_ending():
    run_python("""
        import gc, signal
        from allocator_core.system.interrupts import uninterrupted

        class Cycle:
            def __init__(self):
                self.itself = self
            def __del__(self):
                with uninterrupted:
                    pass

        for threshold in range(1, 30):  # One of these starts a collection as the block ends.
            gc.set_threshold(threshold)
            with uninterrupted:
                gc.collect(0)
                Cycle()
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    """)


def test_a_due_handler_may_install_another():
    run_python("""
        import ctypes, functools, operator, signal
        from allocator_core.system.interrupts import call_whole
        signal.signal(signal.SIGINT, lambda *_: signal.signal(signal.SIGINT, print))
        leave_due = functools.partial(ctypes.CDLL(None)["raise"], signal.SIGINT)
        list(map(operator.call, [leave_due, functools.partial(call_whole, int)]))
        assert signal.getsignal(signal.SIGINT) is print
    """)


def test_an_exit_goes_before_a_timers_exception():
    run_python("""
        import pytest, signal, sys
        from allocator_core.system.interrupts import uninterrupted
        signal.signal(signal.SIGALRM, lambda *_: 1 / 0)
        signal.signal(signal.SIGTERM, lambda *_: sys.exit())
        with pytest.raises(SystemExit), uninterrupted:
            signal.raise_signal(signal.SIGALRM)
            signal.raise_signal(signal.SIGTERM)
    """)


@pytest.mark.parametrize("when", ["before", "after_in_parent"])
def test_ctrl_c_at_a_fork_reaches_only_the_parent_whose_background_thread_goes_on(when):
    printed = output_of(f"""
        import ctypes, functools, os, signal, threading, time
        leave_due = functools.partial(ctypes.CDLL(None)["raise"], signal.SIGINT)
        # The newest hook runs first before a fork, and the oldest after it.
        if {when!r} == "before":
            from allocator_core.system import background
        os.register_at_fork({when}=leave_due)
        from allocator_core.system import background
        parent = os.getpid()
        try:
            if not os.fork():
                time.sleep(0.01)
                os._exit(0)
            time.sleep(0.01)
        except KeyboardInterrupt:
            if os.getpid() != parent:
                os._exit(1)
            print("interrupted")
        print(os.wait()[1])
        calls, deadline = [], time.monotonic() + 10
        background.add(lambda: calls.append("ran"), 0)
        while not calls and time.monotonic() < deadline:
            time.sleep(0.001)
        print(*calls)
    """)
    assert printed.split() == ["interrupted", "0", "ran"]
