# cython: language_level=3, annotation_typing=False, infer_types=True, binding=False
# cython: auto_pickle=False
"""A large copy, of which the threads that would only wait for it each take some pieces."""

from typing import Any

import cython
from cython.cimports.allocator_core.backends.gles.system import (
    SEQUENTIAL,
    add,
    load,
    store,
)
from cython.cimports.allocator_core.system.threads import sched_yield
from cython.cimports.libc.string import memcpy

if not cython.compiled:  # the .pxd imports it
    from allocator_core.backends.gles.bell import Bell

_PIECE = 256 << 10
WORTH_SHARING = 1 << 20


class SharedCopy:
    def __init__(self, helpers: Bell) -> None:
        self.helpers = helpers
        self.unclaimed = self.unfinished = 0

    def copy(self, target: Any, source: Any, size: int) -> None:
        """One thread at a time. It returns once every piece is in place."""
        self.target = cython.cast(cython.p_char, target)
        self.source = cython.cast(cython.p_char, source)
        self.unfinished = size
        store(cython.address(self.unclaimed), size, SEQUENTIAL)
        if size >= WORTH_SHARING:
            self.helpers.ring()
        self.help()
        while load(cython.address(self.unfinished), SEQUENTIAL):
            sched_yield()

    def help(self) -> None:
        """Any thread, at any time: a copy can't end or change while a piece of it is claimed."""
        while load(cython.address(self.unclaimed), SEQUENTIAL) > 0:
            stop = add(cython.address(self.unclaimed), -_PIECE, SEQUENTIAL) + _PIECE
            start = max(0, stop - _PIECE)
            if start < stop:
                memcpy(self.target + start, self.source + start, stop - start)
                add(cython.address(self.unfinished), start - stop, SEQUENTIAL)
