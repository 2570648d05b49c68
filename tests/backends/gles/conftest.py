import contextlib
import threading

import pytest


@pytest.fixture(params=["gles", "gles-aligned_malloc"])
def gles(request, open_backend):
    return open_backend(request.param)


@pytest.fixture
def egl():
    from allocator_core.backends.gles.api import egl

    return egl


@pytest.fixture
def gl():
    from allocator_core.backends.gles.api import gl

    return gl


@pytest.fixture
def intercept(egl, gl):
    """`intercept(name, function)` turns the backend's calls into `function(real, *arguments)`."""

    def replace(name, function):
        api = egl if name.startswith("egl") else gl
        real = getattr(api, name)
        patch.setattr(api, name, lambda *arguments: function(real, *arguments))

    with pytest.MonkeyPatch.context() as patch:
        yield replace


@pytest.fixture
def busy_device(intercept, egl, gl):
    """A block whose fences are reached only at its end, as on a busy GPU. Nothing may wait."""
    held, busy = [], threading.Event()

    def create(real, display, kind, attributes):
        if not busy.is_set():
            return real(display, kind, attributes)
        gl.glFinish()
        held.append((display, real(display, egl.EGL_SYNC_REUSABLE_KHR, None)))
        return held[-1][1]

    def let_go():
        busy.clear()
        while held:
            egl.eglSignalSyncKHR(*held.pop(), egl.EGL_SIGNALED_KHR)

    @contextlib.contextmanager
    def block():
        busy.set()
        watchdog = threading.Timer(10, let_go)
        watchdog.start()
        try:
            yield
            assert busy.is_set(), "something waited for the device"
        finally:
            watchdog.cancel()
            let_go()

    intercept("eglCreateSyncKHR", create)
    return block


@pytest.fixture
def reset(gles):
    """Stands in for the driver, which tells of a reset once, and signals every fence."""
    statuses = []
    gles._context.reset_status = lambda: statuses.pop() if statuses else 0
    return lambda: statuses.append(1)
