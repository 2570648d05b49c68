# cython: language_level=3, annotation_typing=False
# cython: freethreading_compatible=False
"""The functions that commands and switches call, as C pointers: those run no Python code."""

from typing import Any

import cython

from allocator_core.backends.gles.api import address_of, egl, gl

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
    _store(cython.address(calls.eglClientWaitSyncKHR), egl.eglClientWaitSyncKHR)
    _store(cython.address(calls.eglDestroySyncKHR), egl.eglDestroySyncKHR)
    _store(cython.address(calls.glGetError), gl.glGetError)
    _store(cython.address(calls.glFlush), gl.glFlush)
    _store(cython.address(calls.glFinish), gl.glFinish)
    _store(cython.address(calls.glGenBuffers), gl.glGenBuffers)
    _store(cython.address(calls.glDeleteBuffers), gl.glDeleteBuffers)
    _store(cython.address(calls.glBufferData), gl.glBufferData)
    _store(cython.address(calls.glBindBuffer), gl.glBindBuffer)
    _store(cython.address(calls.glBufferSubData), gl.glBufferSubData)
    _store(cython.address(calls.glCopyBufferSubData), gl.glCopyBufferSubData)
    _store(cython.address(calls.glMapBufferRange), gl.glMapBufferRange)
    _store(cython.address(calls.glUnmapBuffer), gl.glUnmapBuffer)
    _store(cython.address(calls.glMemoryBarrier), gl.glMemoryBarrier)
    _store(cython.address(calls.glUseProgram), gl.glUseProgram)
    _store(cython.address(calls.glBindBufferRange), gl.glBindBufferRange)
    _store(cython.address(calls.glDispatchCompute), gl.glDispatchCompute)


def _store(slot: Any, function: Any) -> int:
    address = cython.cast(cython.size_t, address_of(function))
    cython.cast(cython.p_size_t, slot)[0] = address
    return 0
