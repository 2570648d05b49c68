# cython: language_level=3, annotation_typing=False, infer_types=True, binding=False
# cython: freethreading_compatible=False
"""`cudaMalloc` and `cudaFree` on a backend, as the two C functions that PyTorch's pools take.

PyTorch frees while it holds its allocator's lock, for which another thread may be waiting with the
GIL. So freeing never takes the GIL: it leaves a note, and Python ends the loan later.
"""

from __future__ import annotations

import ctypes
import math
import weakref
from typing import Any

import cython
from cython.cimports.allocator_core.system.background import wake_within
from cython.cimports.allocator_core.system.interrupts import raise_later
from cython.cimports.allocator_core.system.mutex import hold, let_go
from cython.cimports.libc.stdlib import calloc, free

from allocator_core.errors import OutOfMemoryError
from allocator_core.pool.attachment import Attachment
from allocator_core.system import background
from allocator_core.system.cpython import never_drop
from allocator_core.system.unraisable import report_unraisable

if not cython.compiled:  # the .pxd has these
    from allocator_core.backends.base import Backend
    from allocator_core.system.lifecycle import enrol

    Live: Any = None
    _ledger: Any = None

ALLOCATE = ctypes.CFUNCTYPE(ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int, ctypes.c_void_p)
"""Takes a size, a device and a stream. `free` takes an address before those."""

_loans: dict[int, Any] = {}
enrol(cython.address(_ledger.mutex))


class CudaMalloc(Attachment):
    """It lasts as long as the process, since PyTorch may call its functions at any time."""

    def __init__(self, backend: Backend, library: str) -> None:
        self.cuda: Any = backend._require_cuda(library)  # None once it is closed
        self.backend = weakref.ref(backend)
        self.finish = self.cuda.gpu.finish_in_c()
        self.callback = ALLOCATE(self.allocate)
        never_drop(self)
        with backend._pool.lock:
            backend._pool.attach(self)

    @property
    def functions(self) -> tuple[int, int]:
        """The addresses of `allocate` and `free`."""
        allocate = ctypes.cast(self.callback, ctypes.c_void_p).value or 0
        return allocate, cython.cast(cython.size_t, _free)

    def allocate(self, size: int, device: int, stream: object) -> int:
        """0 for any failure. Nothing may be raised, as ctypes would return rubbish."""
        try:
            if self.cuda is not None and device != self.cuda.gpu.index:
                raise ValueError(f"this pool is for GPU {self.cuda.gpu.index}, not {device}")
            return self._allocate(size)
        except OutOfMemoryError:
            pass
        except Exception as error:
            report_unraisable(error)
        except BaseException as interrupt:
            raise_later(interrupt)
        return 0

    def _allocate(self, size: int) -> int:
        backend, cuda = self.backend(), self.cuda
        if backend is None or cuda is None:
            raise ValueError("this pool's backend is closed. Open another.")
        _end_freed_loans()
        loan = cuda.loans.lend(backend.allocate(size), size)
        live = cython.cast(cython.pointer[Live], calloc(1, cython.sizeof(Live)))
        if not live:
            raise MemoryError
        live.address = loan.address
        live.record, live.wait, live.context, live.event = self.finish
        _loans[loan.address] = loan
        hold(cython.address(_ledger.mutex))
        live.following, _ledger.first = _ledger.first, live
        let_go(cython.address(_ledger.mutex))
        return live.address  # type: ignore[no-any-return]

    def collect(self, wait: bool) -> bool:
        _end_freed_loans()
        return self.cuda is not None and bool(self.cuda.loans.collect(wait))

    def closing(self) -> None:
        self.cuda = None


def _free(address: int, size: int, device: int, stream: Any) -> None:
    hold(cython.address(_ledger.mutex))
    live = _ledger.first
    while live and (live.address != address or live.is_freed):
        live = live.following
    let_go(cython.address(_ledger.mutex))
    if not live:
        return
    # PyTorch counts on this wait, which `cudaFree` makes.
    cython.cast("RecordEvent", live.record)(live.context, live.event)
    cython.cast("WaitForEvent", live.wait)(live.event)
    hold(cython.address(_ledger.mutex))
    live.is_freed = _ledger.has_freed = True
    let_go(cython.address(_ledger.mutex))
    wake_within(0)


def _end_freed_loans() -> int:
    freed = cython.NULL
    hold(cython.address(_ledger.mutex))
    link = cython.address(_ledger.first)
    while _ledger.has_freed and link[0]:
        live = link[0]
        if live.is_freed:
            link[0] = live.following
            live.following, freed = freed, live
        else:
            link = cython.address(live.following)
    _ledger.has_freed = False
    let_go(cython.address(_ledger.mutex))
    while freed:
        live, freed = freed, freed.following
        loan = _loans.pop(live.address)
        free(live)
        loan.end_idle()
    return 0


def _chore() -> float:
    _end_freed_loans()
    return math.inf


background.add(_chore, math.inf)
