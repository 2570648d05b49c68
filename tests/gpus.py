"""Whether CUDA is real here, and the stand-in for where it isn't."""

import functools

import pytest

import allocator_core as ac
from allocator_core_cuda import CudaAllocator


@functools.cache
def has_cuda():
    try:
        CudaAllocator()
    except ac.BackendUnavailableError:
        return False
    return True


def stand_in_for(backend_name, monkeypatch, profile):
    from profiles.cuda import Cuda

    if backend_name == "opencl":
        profile("nvidia")
    cuda = Cuda(monkeypatch)
    if backend_name == "gles":
        try:
            with ac.open_backend("gles") as backend:
                cuda.uuid = backend.opaque_fd_uuid()
            with ac.open_backend("gles", CudaAllocator()) as backend:
                backend.allocate(1)
        except ac.AllocatorError as error:
            if "Mesa 22.3" in _gl_version():  # whose exports the stand-in copies
                raise
            pytest.skip(f"this OpenGL ES driver doesn't take the stand-in's memory: {error}")
    return cuda


def _gl_version():
    from allocator_core.backends.gles.api import gl

    with ac.open_backend("gles") as backend, backend.make_current():
        return gl.glGetString(gl.GL_VERSION).decode()
