"""Eight threads in the callbacks of NumPy and of ONNX Runtime."""

import contextvars
import random
import threading

import numpy as np
import pytest
from numpy._core.multiarray import get_handler_name

import allocator_core as ac
from support import KIB, MIB, Ledger, eventually, run_python
from together import THREADS, live_regions, together


def test_each_thread_leaves_a_shared_block_by_its_own_entry(open_backend):
    backend = open_backend("host")
    block = ac.use_for_numpy(backend)

    def work(seed):
        for _ in range(1000):
            with block:
                assert get_handler_name() == "allocator_core"
            assert get_handler_name() == "default_allocator"

    together(work)


@pytest.mark.parametrize("end", ["nothing", "close", "retire"])
@pytest.mark.parametrize("allocator", ["aligned_malloc", Ledger])
def test_arrays_that_change_threads_keep_their_contents(open_backend, allocator, end):
    """The threads share one handler, as those do that inherit a context."""
    ledger = Ledger() if allocator is Ledger else None
    backend = open_backend("host", ledger or allocator, cache_seconds=0.002)
    block, context, shared = ac.use_for_numpy(backend), contextvars.Context(), {}
    context.run(block.__enter__)

    def work(seed):
        rng = random.Random(seed)
        for step in range(200):
            size = rng.choice([8, 500, 4 * KIB, 200 * KIB])
            array = shared.pop(rng.randrange(8), None)
            if array is None or rng.randrange(2):
                array = np.zeros(size, "u1")
                assert array.tobytes() == bytes(size)
                array.fill(seed + 1)
            else:
                assert array.tobytes() == array[:1].tobytes() * array.size
                array.resize(size, refcheck=False)
                array.fill(array[0])
            shared[rng.randrange(8)] = array
            if (seed, step) == (0, 100) and end == "close":
                backend.close()
            elif (seed, step) == (0, 100) and end == "retire":
                contextvars.Context().run(block.__exit__, None, None, None)

    together(lambda seed: context.copy().run(work, seed))
    if end != "retire":
        context.run(block.__exit__, None, None, None)
    assert backend.stats().peak_bytes
    shared.clear()
    assert live_regions(backend) == 0
    backend.close()
    eventually(lambda: not (ledger and ledger.live))


def test_large_zeros_on_a_shared_mapping_are_zero(open_backend):
    backend = open_backend("host", Ledger())

    def work(seed):
        with ac.use_for_numpy(backend):
            for _ in range(3):
                array = np.zeros(MIB, "u1")
                assert not array[:: 4 * KIB].any()
                array[:: 4 * KIB] = 1

    together(work)
    assert live_regions(backend) == 0


def test_a_fork_keeps_arrays_apart_while_other_threads_open_blocks():
    run_python("""
        with ac.use_for_numpy(shared := ac.open_backend("host", Ledger())):
            array = np.zeros(100, "u1")
        backends = [ac.open_backend("host", Ledger()) for _ in range(3)]
        waiting = backends.copy()

        def open_block():
            with ac.use_for_numpy(waiting.pop()):
                pass

        def before_each_call(frame, event, argument):
            if frame.f_back and "private_fork" in frame.f_back.f_code.co_filename:
                (other := threading.Thread(target=open_block)).start()
                other.join()
            if not waiting:
                sys.settrace(None)

        sys.settrace(before_each_call)
        if not (child := os.fork()):
            array[:] = 1
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
        assert not waiting
        assert not array.any()
    """)


def test_runs_of_one_session_overlap_and_outlive_the_backend(open_backend):
    pytest.importorskip("onnxruntime")
    import onnx_models as models
    from allocator_core.interop.onnxruntime import open_session, run

    backend, others = open_backend("host"), open_backend("host")
    session = open_session(models.unary("Neg"), backend, models.threads(1))
    halfway = threading.Barrier(THREADS)

    def work(seed):
        source, result = others.tensor((64, 2), "f4")[:, 0], others.tensor(64, "f4")
        source.copy_from(np.full(64, seed, "f4"))
        for step in range(100):
            run(session, {"x": source}, {"y": result})
            assert (result.numpy() == -seed).all()
            (negated,) = session.run(None, {"x": np.full(1 + 50 * step, seed, "f4")})
            assert (negated == -seed).all()
            if step == 50 and not halfway.wait():
                backend.close()

    together(work)
    assert others.stats().copied_bytes == THREADS * 100 * 64 * 4
    assert live_regions(backend) == live_regions(others) == 0


def test_the_runtimes_callbacks_serve_threads_while_their_pool_goes():
    """Calls the struct as the runtime does, as that has no build for a sanitizer."""
    run_python("""
        import ctypes, types
        from together import live_regions, together

        package = types.ModuleType("allocator_core.interop.onnxruntime")
        package.__path__ = [str(Path(ac.__file__).parent / "interop" / "onnxruntime")]
        sys.modules[package.__name__] = package
        from allocator_core.interop.onnxruntime.callbacks import Allocator

        ledger, shared, word = Ledger(), {}, ctypes.c_size_t
        backend = ac.open_backend("host", ledger, cache_seconds=0.002)
        struct = Allocator(backend, 0, lambda size, error: False).address
        _, allocate, free = (word * 3).from_address(struct)
        allocate = ctypes.CFUNCTYPE(word, word, word)(allocate)
        free = ctypes.CFUNCTYPE(None, word, word)(free)

        def check_and_free(address, size, seed):
            assert ctypes.string_at(address, size) == bytes([seed]) * size
            free(struct, address)

        def work(seed):
            rng = random.Random(seed)
            for step in range(300):
                size = rng.choice([64, 4 * KIB, 100 * KIB])
                block = ctypes.memset(allocate(struct, size), seed, size), size, seed
                if shared.setdefault(rng.randrange(8), block) is not block:
                    check_and_free(*block)
                if block := shared.pop(rng.randrange(8), None):
                    check_and_free(*block)
                if (seed, step) == (0, 150):
                    backend.close()

        together(work)
        for block in shared.values():
            check_and_free(*block)
        assert ledger.requests and live_regions(backend) == 0
        eventually(lambda: not ledger.live)
    """)
