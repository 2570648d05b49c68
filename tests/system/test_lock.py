import signal
import threading
import time

import pytest

from allocator_core.system.waiting import Lock
from installing import output_of


def on_another_thread(function):
    results = []
    thread = threading.Thread(target=lambda: results.append(function()))
    thread.start()
    thread.join()
    return results[0]


def test_threads_that_give_up_the_gil_inside_still_take_turns():
    lock, total = Lock(), [0]

    def add():
        for _ in range(300):
            with lock, lock:
                seen = total[0]
                time.sleep(0)
                total[0] = seen + 1

    threads = [threading.Thread(target=add) for _ in range(6)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert total == [1800]
    assert lock.try_enter()


def test_it_is_free_only_after_the_outermost_holder_leaves():
    lock = Lock()
    with lock:
        with lock:
            assert not on_another_thread(lock.is_mine)
        assert lock.is_mine()
        assert not on_another_thread(lock.try_enter)
    assert not lock.is_mine()
    assert on_another_thread(lock.try_enter)


def test_an_interrupted_wait_leaves_the_lock_with_its_owner():
    lock, held, done = Lock(), threading.Event(), threading.Event()

    def hold():
        with lock:
            held.set()
            done.wait()

    owner = threading.Thread(target=hold)
    owner.start()
    held.wait()
    threading.Timer(0.1, signal.pthread_kill, (threading.get_ident(), signal.SIGINT)).start()
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt), lock:
            pass
        assert not lock.try_enter()
    finally:
        signal.signal(signal.SIGINT, earlier)
        threading.Timer(0.05, done.set).start()
    with lock:
        assert done.is_set()
    owner.join()


def test_a_collection_while_a_thread_begins_to_wait_cannot_strand_it():
    output_of("""
        import faulthandler, gc, threading, time
        from allocator_core.system.waiting import Lock

        faulthandler.dump_traceback_later(10, exit=True)
        lock, held = Lock(), threading.Event()

        def hold():
            with lock:
                held.set()
                time.sleep(0.1)

        def let_the_owner_leave(phase, info):
            time.sleep(0.15)

        threading.Thread(target=hold).start()
        held.wait()
        enter = lock.__enter__
        gc.disable()
        # With Python's spare tuples used up, the next call with an argument starts a collection.
        tuples = [(number,) for number in range(5000)]
        gc.callbacks.append(let_the_owner_leave)
        gc.enable()
        enter()
        gc.callbacks.clear()
    """)


def test_a_daemon_thread_that_the_exit_has_frozen_holds_up_no_finaliser():
    printed = output_of("""
        import faulthandler, os, threading, time, types, sys
        from allocator_core.system.waiting import Lock

        faulthandler.dump_traceback_later(10, exit=True)
        lock, held = Lock(), threading.Event()

        def hold():
            with lock:
                held.set()
                time.sleep(60)

        class Late:
            def __del__(self, lock=lock, write=os.write):
                with lock:
                    write(1, b"entered")

        threading.Thread(target=hold, daemon=True).start()
        held.wait()
        sys.modules["holder"] = types.ModuleType("holder")
        sys.modules["holder"].late = Late()
    """)
    assert printed.strip() == "entered"


def test_ctrl_c_never_leaves_it_held_after_a_with():
    source = """
        import random, signal
        from allocator_core.system.waiting import Lock

        lock, chance = Lock(), random.Random(0)
        signal.signal(signal.SIGALRM, signal.default_int_handler)

        def work():
            signal.setitimer(signal.ITIMER_REAL, chance.uniform(1e-6, 1e-4))
            while True:
                with lock, lock:
                    pass

        for _ in range(500):
            try:
                work()
            except KeyboardInterrupt:
                pass
            assert not lock.is_mine()
        print("free")
    """
    assert output_of(source) == "free"


def test_an_exit_that_is_dropped_uncalled_undoes_only_its_own_entry():
    lock = Lock()
    with lock:
        unused = lock.__exit__
        del unused
        skipped = lock.__exit__
        lock.__enter__()
        del skipped
        assert lock.is_mine()
    assert not lock.is_mine()


def test_call_if_free_calls_only_when_no_thread_has_the_lock():
    lock, calls = Lock(), []
    with lock:
        assert not lock.call_if_free(calls.clear)
        assert not on_another_thread(lambda: lock.call_if_free(calls.clear))
    assert lock.call_if_free(lambda: calls.append(lock.is_mine()))
    with pytest.raises(ZeroDivisionError):
        lock.call_if_free(lambda: 1 / 0)
    assert calls == [True]
    assert on_another_thread(lock.try_enter)
