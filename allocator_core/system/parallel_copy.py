# cython: language_level=3, annotation_typing=False, infer_types=True, binding=False
# cython: auto_pickle=False
"""`memcpy` on several cores, as one moves a quarter of what a GPU's bus can.

The threads are plain C ones and last for one copy. Python's would lose the gain in passing the GIL
around.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import cython
from cython.cimports.libc.string import memcpy

if not cython.compiled:  # the .pxd has these
    import numpy as np
    from numpy.typing import NDArray

    Job: Any = None
    atomics: Any = None
    threads: Any = None
    pthread_join: Any = None
    _PIECE = _MOST_PIECES = 0

MOST_BYTES = _PIECE * _MOST_PIECES


class ParallelCopy:
    """Copies from front to back inside a `with` block, after which no thread touches either."""

    if TYPE_CHECKING:
        job: Any
        helper: Any

    def __init__(self, target: NDArray[np.uint8], source: NDArray[np.uint8], cores: int) -> None:
        is_flat = source.flags.c_contiguous and target.flags.c_contiguous and target.flags.writeable
        if not (is_flat and source.nbytes == target.nbytes <= MOST_BYTES):
            raise ValueError(f"it takes two contiguous arrays of one size, up to {MOST_BYTES}")
        self.arrays = target, source
        self.job.target = cython.cast(cython.p_char, cython.cast(cython.size_t, target.ctypes.data))
        self.job.source = cython.cast(cython.p_char, cython.cast(cython.size_t, source.ctypes.data))
        self.job.size, self.job.helpers = source.nbytes, cores - 1
        self.job.pieces = (self.job.size + _PIECE - 1) // _PIECE

    def __enter__(self) -> ParallelCopy:
        self.has_helper = _start_helper(cython.address(self.job), cython.address(self.helper))
        return self

    def reach(self, stop: int) -> None:
        """Take part until the first `stop` bytes are there."""
        piece = cython.declare(cython.Py_ssize_t, 0)
        count = cython.declare(cython.Py_ssize_t, min(-(-stop // _PIECE), self.job.pieces))
        with cython.nogil:
            while piece < count:
                if atomics.load(cython.address(self.job.is_done[piece]), atomics.ACQUIRE):
                    piece += 1
                elif not _copy_a_piece(cython.address(self.job)):
                    threads.sched_yield()

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if self.has_helper:
            self.has_helper = False
            with cython.nogil:
                pthread_join(self.helper, cython.NULL)


def _copy_a_piece(job: Any) -> bool:
    piece = atomics.add(cython.address(job.taken), 1, atomics.RELAXED) - 1
    if piece >= job.pieces:
        return False
    start = piece * _PIECE
    memcpy(job.target + start, job.source + start, min(_PIECE, job.size - start))
    atomics.store(cython.address(job.is_done[piece]), 1, atomics.RELEASE)
    return True


def _start_helper(job: Any, helper: Any) -> bool:
    """Each helper starts the next, so that the caller pays for one. With none, it copies alone."""
    if job.helpers <= 0 or atomics.load(cython.address(job.taken), atomics.RELAXED) >= job.pieces:
        return False
    job.helpers -= 1
    return threads.pthread_create(helper, cython.NULL, _help, job) == 0  # type: ignore[no-any-return]


def _help(job: Any) -> Any:
    following = cython.declare(threads.pthread_t)
    has_next = _start_helper(cython.cast(cython.pointer[Job], job), cython.address(following))
    while _copy_a_piece(cython.cast(cython.pointer[Job], job)):
        pass
    if has_next:
        pthread_join(following, cython.NULL)
    return cython.NULL
