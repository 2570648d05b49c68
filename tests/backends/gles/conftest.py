import pytest


@pytest.fixture(params=["gles", "gles-aligned_malloc"])
def gles(request, open_backend):
    return open_backend(request.param)
