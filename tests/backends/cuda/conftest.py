import pytest

import gpus


@pytest.fixture(params=["opencl", "gles"])
def api(request):
    return request.param


@pytest.fixture
def open_gpu(open_backend, api):
    return lambda allocator=None, **options: open_backend(f"{api}-cuda", allocator, **options)


@pytest.fixture
def gpu(open_gpu):
    return open_gpu()


@pytest.fixture(params=gpus.library_names())
def library(request, cuda_for, api):
    stand_in = cuda_for(api)
    yield gpus.library_named(request.param, stand_in)
    if stand_in is not None:
        stand_in.stream.shutdown()
