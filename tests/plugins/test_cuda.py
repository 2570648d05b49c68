import sys

import pytest

import allocator_core as ac
import gpus
from allocator_core.testing import rules
from allocator_core.testing.subject import Subject
from allocator_core.testing.verdict import Inapplicable
from allocator_core_cuda import CudaAllocator

SUBJECT = Subject(CudaAllocator, {})


def test_with_no_cuda_it_says_so():
    if gpus.has_cuda():
        pytest.skip("this machine has CUDA")
    with pytest.raises(ac.BackendUnavailableError, match="CUDA doesn't start"):
        ac.load_allocator("cuda")


def test_with_no_bindings_it_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    with pytest.raises(ac.BackendUnavailableError, match="pip install cuda-bindings"):
        CudaAllocator()


def test_a_device_that_is_not_there_is_named(cuda_for):
    cuda_for("opencl")
    with pytest.raises(ac.BackendUnavailableError, match="no GPU 99"):
        CudaAllocator(99)
    with pytest.raises(TypeError, match="'cuda:0'"):
        CudaAllocator("cuda:0")


def test_a_backend_that_cannot_import_it_says_so(monkeypatch):
    if gpus.has_cuda():
        pytest.skip("this machine's OpenCL device can")
    from profiles.cuda import Cuda

    Cuda(monkeypatch)
    with pytest.raises(ac.BackendUnavailableError, match="cl_khr_external_memory_opaque_fd"):
        ac.open_backend("opencl", CudaAllocator())
    with pytest.raises(ac.BackendUnavailableError, match="gives OpaqueFd"):
        ac.open_backend("host", CudaAllocator())


def test_running_out_is_exhaustion(cuda_for):
    cuda_for("opencl")
    allocator = CudaAllocator()
    with pytest.raises(OSError, match="OUT_OF_MEMORY") as raised:
        allocator.allocate(2 * allocator.capacity, 0)
    assert ac.open_backend("host").is_exhaustion(raised.value)


@pytest.mark.parametrize("rule", [name for name in rules.rules_for(SUBJECT) if "gles" not in name])
def test_it_keeps_each_rule_of_the_check(cuda_for, rule):
    if cuda_for("opencl") is None:
        pytest.skip("on a GPU, the command itself is tested")
    try:
        rules.rules_for(SUBJECT)[rule]()
    except (Inapplicable, ac.BackendUnavailableError) as reason:
        pytest.skip(str(reason))


def test_the_check_passes_on_a_gpu():
    if not gpus.has_cuda():
        pytest.skip("it needs an NVIDIA GPU")
    from installing import run

    result = run(
        sys.executable, "-c", "from allocator_core.cli import main; main()", "check", "cuda"
    )
    assert result.returncode == 0, result.stdout + result.stderr
