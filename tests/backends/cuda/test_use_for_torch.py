"""`use_for_torch` under the real PyTorch. `gpu_programs.py` has the programs."""

import ctypes
import importlib.util
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import gpus

HERE = Path(__file__).parent
NEEDS = {"hugging_face_trainer": "transformers", "lightning_trainer": "lightning"}


def run(program, backend):
    if not gpus.has_cuda():
        pytest.skip("it needs an NVIDIA GPU")
    if not all(map(importlib.util.find_spec, ["torch", "cupy", NEEDS.get(program, "torch")])):
        pytest.skip("a library that it needs is not installed")
    path = os.pathsep.join(filter(None, [str(HERE.parents[1]), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, HERE / "gpu_programs.py", program, backend]
    environment = {**os.environ, "PYTHONPATH": path}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=140)
    assert result.returncode == 0, result.stderr
    assert "Exception ignored" not in result.stderr, result.stderr
    return result.stdout.splitlines()[-1:]


@pytest.mark.parametrize(
    "program",
    [
        "compiled",
        "hugging_face_trainer",
        "lightning_trainer",
        "pinned_loader_on_a_side_stream",
        "several_streams_at_a_limit",
        "training_in_a_graph",
        "graphed_callables",
    ],
)
def test_results_are_bit_for_bit_those_of_pytorchs_own_allocator(program):
    with ThreadPoolExecutor() as threads:
        (ours,), (own,) = threads.map(run, [program] * 2, ["cuda", "own"])
    assert ours == own


@pytest.mark.parametrize(
    ("program", "backend"),
    [
        ("refusals", "cuda"),
        ("exhaustion", "cuda"),
        ("exhaustion", "opencl"),
        ("too_late", "cuda"),
        ("cupy_graph_and_streams", "cuda"),
        ("a_graph_keeps_what_it_frees", "cuda"),
        ("a_forked_child_holds_no_memory", "cuda"),
        ("cudnn_search", "cuda"),
        ("nothing_is_unmapped_under_running_work", "cuda"),
        ("external_stream_is_destroyed", "cuda"),
        ("a_hit_needs_no_gil", "cuda"),
        ("training_in_a_graph", "opencl"),
        ("kernels_work_on_tensors_in_place", "opencl"),
        ("kernels_work_on_tensors_in_place", "gles"),
    ],
)
def test_a_program_on_the_gpu(program, backend):
    run(program, backend)


@pytest.mark.slow
def test_a_full_device_raises_each_librarys_own_error():
    """Run this alone, as it leaves other tests no memory."""
    run("full_device", "cuda")


def test_the_cpp_exception_has_its_message():
    pytest.importorskip("torch")
    from allocator_core.interop.torch.cpp_errors import CppErrors

    message = "longer than a string's own buffer"
    _, error, kind, destructor = CppErrors().make(message, True)
    what = ctypes.POINTER(ctypes.c_size_t).from_address(error)[2]
    assert ctypes.CFUNCTYPE(ctypes.c_char_p, ctypes.c_size_t)(what)(error) == message.encode()
    assert ctypes.c_char_p.from_address(kind + 8).value == b"N3c1016OutOfMemoryErrorE"
    ctypes.CFUNCTYPE(None, ctypes.c_size_t)(destructor)(error)
