# cython: language_level=3, annotation_typing=False
"""The functions that every launch calls, as C pointers: ctypes costs more than most of them do."""

import ctypes
from typing import Any

import cython

from allocator_core.backends.gles.api import egl, gl

if not cython.compiled:  # the .pxd declares it
    calls: Any = None


def load() -> None:
    _store(cython.address(calls.eglQueryAPI), egl.eglQueryAPI)
    _store(cython.address(calls.eglBindAPI), egl.eglBindAPI)
    _store(cython.address(calls.eglGetCurrentContext), egl.eglGetCurrentContext)
    _store(cython.address(calls.eglGetCurrentDisplay), egl.eglGetCurrentDisplay)
    _store(cython.address(calls.eglGetCurrentSurface), egl.eglGetCurrentSurface)
    _store(cython.address(calls.eglMakeCurrent), egl.eglMakeCurrent)
    _store(cython.address(calls.eglCreateSyncKHR), egl.eglCreateSyncKHR)
    _store(cython.address(calls.eglDestroySyncKHR), egl.eglDestroySyncKHR)
    _store(cython.address(calls.eglClientWaitSyncKHR), egl.eglClientWaitSyncKHR)
    _store(cython.address(calls.glMemoryBarrier), gl.glMemoryBarrier)
    _store(cython.address(calls.glUseProgram), gl.glUseProgram)
    _store(cython.address(calls.glBindBufferRange), gl.glBindBufferRange)
    _store(cython.address(calls.glDispatchCompute), gl.glDispatchCompute)


def _store(slot: Any, function: Any) -> int:
    address = cython.cast(cython.size_t, ctypes.cast(function, ctypes.c_void_p).value)
    cython.cast(cython.p_size_t, slot)[0] = address
    return 0
