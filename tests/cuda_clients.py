"""PyTorch and CuPy as far as their allocators go, on the stand-in for CUDA.

Both give `allocate(size, stream)`, which returns an `Array`, and `capture(stream)`.
"""

import contextlib
import ctypes
import itertools
import runpy
import sys
import threading
import time
from types import SimpleNamespace

import pytest

import allocator_core as ac
from gpus import ALLOCATE, FREE
from profiles.cuda import ExternalStream


def ends_while_we_keep_the_gil(function, *arguments):
    """Call a C function on a thread that Python doesn't know. A ucontext carries the arguments."""
    libc, thread, word = ctypes.PyDLL(None), ctypes.c_ulong(), ctypes.c_size_t
    call, end, *stacks = [(word * 65536)() for _ in range(4)]
    steps = [(function, len(arguments), *map(word, arguments)), (libc.pthread_exit, 1, None)]
    for context, stack, step in zip([call, end], stacks, steps, strict=True):
        libc.getcontext(context)
        # `uc_link`, then the stack's address, flags and size
        context[1:5] = ctypes.addressof(end), ctypes.addressof(stack), 0, ctypes.sizeof(stack)
        libc.makecontext(context, *step)
    assert not libc.pthread_create(ctypes.byref(thread), None, libc.setcontext, call)
    if libc.pthread_timedjoin_np(thread, None, (ctypes.c_long * 2)(int(time.time()) + 5, 0)):
        ctypes.CDLL(None).pthread_join(thread, None)
        return False
    return True


class Array:
    def __init__(self, address, size, free):
        self.address, self.size, self.free = address, size, free
        self.span = address, size

    def overlaps(self, other):
        return max(self.address, other.address) < min(sum(self.span), sum(other.span))


class _Client:
    def __init__(self, cuda):
        self._default, self._thread, self.live = cuda.streams[0], threading.local(), set()

    def current_stream(self, device=None):
        return getattr(self._thread, "stream", self._default)

    @contextlib.contextmanager
    def on(self, stream):
        before, self._thread.stream = self.current_stream(), stream
        try:
            yield
        finally:
            self._thread.stream = before

    def _array(self, address, size, free):
        def end():
            self.live.remove(array)
            free()

        self.live.add(array := Array(address, size, end))
        return array

    def free_all(self):
        for array in list(self.live):
            array.free()


class TorchClient(_Client):
    """Calls what `use_for_torch` installs. A C++ exception comes as a Python one."""

    exhaustion = MemoryError

    def __init__(self, cuda, monkeypatch):
        super().__init__(cuda)
        torch = pytest.importorskip("torch")
        from allocator_core.interop.torch import pools

        self.hooks, self._failure, self.has_allocated = {}, threading.local(), False
        self._throw = ctypes.CFUNCTYPE(None, *[ctypes.c_size_t] * 3)(self._note_throw)
        self.use, self._pool_numbers = pools.use_for_torch, itertools.count(1)
        monkeypatch.setattr(pools, "_installed", None)
        monkeypatch.setattr(pools, "CppErrors", lambda: SimpleNamespace(make=self._make_error))
        monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
        monkeypatch.setattr(torch._C, "_cuda_customAllocator", self._allocator, raising=False)
        monkeypatch.setattr(torch._C, "_cuda_changeCurrentAllocator", self._change, raising=False)
        monkeypatch.setattr(pools, "own_streams", lambda device, _: cuda.own_streams(device))
        monkeypatch.setattr(torch.cuda, "current_stream", self._torch_stream)

    def _torch_stream(self, device):
        return SimpleNamespace(cuda_stream=self.current_stream().ptr)

    def _allocator(self, allocate, free):
        self._allocate, self._free = ALLOCATE(allocate), FREE(free)
        of_pool = ctypes.c_int, ctypes.c_uint64, ctypes.c_uint64

        def setter(name, *types):
            return lambda address: self.hooks.update(
                {name: ctypes.CFUNCTYPE(None, *types)(address)}
            )

        return SimpleNamespace(
            set_record_stream_fn=setter("record_stream", ctypes.c_size_t, ctypes.c_size_t),
            set_begin_allocate_to_pool=setter("begin", *of_pool),
            set_end_allocate_to_pool_fn=setter("end", *of_pool),
            set_memory_fraction_fn=setter("fraction", ctypes.c_double, ctypes.c_int),
            set_reset_fn=setter("empty_cache"),
        )

    def _change(self, allocator):
        if self.has_allocated:
            raise RuntimeError("Can't swap an already initialized allocator")

    def _make_error(self, message, is_exhaustion):
        self._failure.made = (MemoryError if is_exhaustion else RuntimeError)(message)
        return ctypes.cast(self._throw, ctypes.c_void_p).value, 0, 0, 0

    def _note_throw(self, *arguments):
        self._failure.thrown = self._failure.made

    def allocate(self, size, stream=None, device=0):
        handle = (stream or self.current_stream()).ptr
        address = self._allocate(size, device, handle)
        if "thrown" in vars(self._failure):
            raise vars(self._failure).pop("thrown")
        assert address or not size
        return self._array(address, size, lambda: self._free(address, size, device, handle))

    def free_after_use_on(self, array, stream):
        self.hooks["record_stream"](array.address, stream.ptr)
        array.free()

    @contextlib.contextmanager
    def capture(self, stream, pool=None):
        pool = pool or (next(self._pool_numbers), 0)
        with self.on(stream):
            self.hooks["begin"](0, *pool)
            with stream.capturing() as graph:
                yield graph
            self.hooks["end"](0, *pool)


class _CupyOutOfMemory(MemoryError):
    pass


class _CupyBasePool:
    limit = 0

    def set_limit(self, size):
        self.limit = size

    def get_limit(self):
        return self.limit


class CupyClient(_Client):
    exhaustion = _CupyOutOfMemory

    def __init__(self, cuda, monkeypatch):
        super().__init__(cuda)
        self.device = 0
        library = SimpleNamespace(
            ExternalStream=ExternalStream,
            MemoryPool=_CupyBasePool,
            UnownedMemory=lambda address, size, owner, device: [address, owner],
            MemoryPointer=lambda memory, offset: memory,
            get_current_stream=self.current_stream,
            memory=SimpleNamespace(OutOfMemoryError=_CupyOutOfMemory),
            runtime=SimpleNamespace(getDevice=lambda: self.device),
        )
        monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(cuda=library))
        self._memory_pool = runpy.run_path(f"{ac.__path__[0]}/interop/cupy.py")["memory_pool"]

    def use(self, backend):
        self.pool = self._memory_pool(backend)

    def allocate(self, size, stream=None):
        with self.on(stream or self.current_stream()):
            memory = self.pool.malloc(size)
        return self._array(memory[0], size, memory.clear)

    def free_after_use_on(self, array, stream):
        with self.on(stream):
            array.free()

    @contextlib.contextmanager
    def capture(self, stream):
        with self.on(stream), stream.capturing() as graph:
            yield graph
