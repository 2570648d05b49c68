"""What only the real PyTorch can show, and the example."""

import runpy
from pathlib import Path

import numpy as np
import pytest

import allocator_core as ac
import gpus
from support import MIB, eventually, kernel, run_python

EXAMPLE = runpy.run_path(Path(__file__).parents[3] / "examples" / "classify_photo.py")


@pytest.fixture
def api():
    return "opencl"


@pytest.fixture
def torch():
    if not gpus.has_cuda():
        pytest.skip("it needs an NVIDIA GPU")
    return gpus.Torch()._torch


def photo_and_batch():
    pixels = np.random.default_rng(0).integers(256, size=(448, 600, 3), dtype=np.uint8)
    small = pixels[:, 76:524].reshape(224, 2, 224, 2, 3).mean((1, 3)) / 255
    normal = (small - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    return pixels, normal.transpose(2, 0, 1)[None].astype(np.float32)


def test_the_example_preprocesses_with_only_the_photo_copied(gpu, library):
    pixels, expected = photo_and_batch()
    batch = library.view(EXAMPLE["preprocess"](gpu, pixels))
    np.testing.assert_allclose(library.read(batch), expected, atol=1e-5)
    assert gpu.stats().copied_bytes == pixels.nbytes


def test_the_example_classifies_as_pytorch_alone_does(torch, gpu):
    model = pytest.importorskip("torchvision.models").resnet18().cuda().eval()
    pixels, batch = photo_and_batch()
    with torch.inference_mode():
        expected = model(torch.from_numpy(batch).cuda())[0].softmax(0)
    torch.testing.assert_close(EXAMPLE["classify"](gpu, pixels, model), expected, rtol=0.01, atol=0)
    assert gpu.stats().copied_bytes == pixels.nbytes


def test_bfloat16_goes_both_ways(torch, gpu):
    tensor = gpu.tensor(4, ac.DataType.BFloat16, import_flags=ac.MemorySource.OpaqueFd)
    tensor.import_memory(torch.arange(4, device="cuda").bfloat16())
    assert tensor.numpy().tolist() == torch.from_dlpack(tensor).tolist() == [0, 1, 2, 3]
    assert torch.from_dlpack(tensor).dtype == torch.bfloat16


def test_a_model_trains_in_the_pool_and_shows_in_a_trace(torch, gpu):
    from allocator_core.interop.torch import mem_pool

    def train():
        torch.manual_seed(0)
        model, data = torch.nn.Linear(512, 512).cuda(), torch.randn(4096, 512, device="cuda")
        optimiser = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(3):
            optimiser.zero_grad()
            model(data).square().mean().backward()
            optimiser.step()
        return model.weight.detach().cpu()

    expected, pool = train(), mem_pool(gpu)
    with ac.Tracer(gpu) as tracer, torch.cuda.use_mem_pool(pool):
        torch.testing.assert_close(train(), expected)
    assert gpu.stats().peak_bytes >= 16 * MIB
    assert tracer.snapshot().peak_bytes == gpu.stats().peak_bytes


def test_pools_work_beside_a_thread_that_holds_the_gil(torch):
    program = """if True:
        import threading, torch
        from allocator_core.interop.torch import mem_pool
        torch._C._accelerator_setAllocatorSettings("max_split_size_mb:64")
        backend, done = ac.open_backend("opencl", "cuda"), threading.Event()
        def ask():
            while not done.is_set():
                torch.cuda.memory_stats(), torch.empty(1, device="cuda")
        torch.empty(1, device="cuda")
        asker = threading.Thread(target=ask, daemon=True)
        asker.start()
        for size in range(1, 10):
            pool = mem_pool(backend)
            with torch.cuda.use_mem_pool(pool):
                kept = torch.ones(size << 20, device="cuda")
            if size < 9:
                del kept, pool
        done.set()
        asker.join()
        print(torch.cuda.memory._snapshot()["allocator_settings"]["max_split_size"] >> 20)
    """
    assert run_python(program, timeout=60) == "64\n"


def test_giving_memory_back_does_not_spoil_a_graphs_capture(torch, open_gpu):
    gpu, counter = open_gpu(cache_seconds=0.05), torch.zeros(1, device="cuda")
    tensor, graph = gpu.tensor(4, np.int32), torch.cuda.CUDAGraph()
    kernel(gpu, "fill")(4, tensor.region, 1)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        counter.add_(1)
    torch.from_dlpack(tensor).add_(1)
    del tensor
    with torch.cuda.graph(graph):
        assert gpu._pool.reserved_bytes
        eventually(lambda: not gpu._pool.reserved_bytes)
        counter.add_(1)
    graph.replay()
    assert counter.item() == 1
