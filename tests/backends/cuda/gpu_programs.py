"""Programs for a real GPU. Each needs a process, as PyTorch's allocator can be set only once.

`python gpu_programs.py NAME BACKEND` runs one. The BACKEND "own" is PyTorch's own allocator.
"""

import ctypes
import hashlib
import os
import sys
import tempfile
import threading
import time

os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"

import pytest
import torch
from cuda.bindings import driver

import allocator_core as ac
from allocator_core.interop.torch import DataLoader, mem_pool, use_for_torch
from support import MIB, eventually, kernel

STALL = 300_000_000  # cycles


def start(**options):
    torch.use_deterministic_algorithms(True)
    torch.utils.deterministic.fill_uninitialized_memory = False
    backend = None
    if sys.argv[2] != "own":
        use_for_torch(backend := ac.open_backend(sys.argv[2], "cuda", **options))
    torch.manual_seed(0)
    return backend


def start_cupy(backend):
    import cupy

    from allocator_core.interop.cupy import memory_pool

    pool = memory_pool(backend)
    cupy.cuda.set_allocator(pool.malloc)
    return cupy, pool


def show(*tensors):
    data = b"".join(each.detach().cpu().numpy().tobytes() for each in tensors)
    print(hashlib.sha256(data).hexdigest())


def network():
    nn = torch.nn
    layers = [nn.Conv2d(3, 32, 3), nn.ReLU(), nn.Conv2d(32, 32, 3), nn.ReLU(), nn.Flatten()]
    model = nn.Sequential(*layers, nn.Dropout(), nn.Linear(32 * 28 * 28, 10)).cuda()
    return model, torch.optim.Adam(model.parameters(), capturable=True)


def step(model, optimiser, images):
    optimiser.zero_grad()
    loss = model(images).square().mean()
    loss.backward()
    optimiser.step()
    return loss.detach()


def bytes_of(value, size=8 * MIB):
    return torch.full((size,), value, dtype=torch.uint8, device="cuda")


# Those that print what must be the same on PyTorch's own allocator.


def pinned_loader_on_a_side_stream():
    start(cache_seconds=0.02)
    (model, optimiser), side = network(), torch.cuda.Stream()
    batches = [range(index * 7, index * 11 + 8) for index in range(40)]
    images = torch.randn(512, 3, 32, 32)
    for batch in DataLoader(images, batch_sampler=batches, num_workers=2, pin_memory=True):
        with torch.cuda.stream(side):
            batch = batch.cuda(non_blocking=True)
        torch.cuda.current_stream().wait_stream(side)
        batch.record_stream(torch.cuda.current_stream())
        torch.cuda._sleep(STALL // 20)
        step(model, optimiser, batch)
    show(*model.parameters())


def several_streams_at_a_limit():
    start(limit=160 * MIB, cache_seconds=0.02)
    streams, sums = [torch.cuda.Stream() for _ in range(4)], []
    for turn in range(48):
        with torch.cuda.stream(streams[turn % 4]):
            values = torch.randint(100, ((4 + turn % 7) * MIB,), device="cuda")
            torch.cuda._sleep(STALL // (5 + turn % 3 * 20))
            sums.append(values.sum())
            del values
    torch.cuda.synchronize()
    show(*sums)


def training_in_a_graph():
    backend = start(cache_seconds=0.02)
    (model, optimiser), side = network(), torch.cuda.Stream()
    images, graph = torch.randn(64, 3, 32, 32, device="cuda"), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step(model, optimiser, images)
    optimiser.zero_grad()
    with torch.cuda.graph(graph):
        loss = step(model, optimiser, images)
        time.sleep(0.2)
    for _ in range(5):
        torch.cuda.empty_cache()
        later = [bytes_of(7, size) for size in [100, 5000, MIB, 8 * MIB] * 8]
        graph.replay()
        assert all((each == 7).all() for each in later)
    show(loss, *model.parameters())
    if backend:
        del later
        backend.trim()
        held = backend.stats().reserved_bytes
        del graph
        eventually(lambda: backend._pool.reserved_bytes < held)


def graphed_callables():
    start()
    model, optimiser = network()
    images = torch.randn(64, 3, 32, 32, device="cuda")
    model = torch.cuda.make_graphed_callables(model, (images,))
    show(*[step(model, optimiser, images * turn) for turn in range(5)], *model.parameters())


def compiled():
    start()
    model, optimiser = network()
    fast = torch.compile(model)
    show(*[step(fast, optimiser, torch.randn(64, 3, 32, 32, device="cuda")) for _ in range(4)])


def hugging_face_trainer():
    transformers = pytest.importorskip("transformers")
    start()
    sizes = {"n_layer": 2, "n_embd": 64, "n_head": 2, "vocab_size": 100}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))
    data = [{"input_ids": row, "labels": row} for row in torch.randint(100, (32, 16))]
    with tempfile.TemporaryDirectory() as folder:
        options = transformers.TrainingArguments(folder, max_steps=6, report_to=[], bf16=True)
        trainer = transformers.Trainer(model, options, train_dataset=data)
        trainer.remove_callback(transformers.ProgressCallback)
        trainer.train()
        trainer.evaluate(data)
    show(*model.parameters())


def lightning_trainer():
    lightning = pytest.importorskip("lightning")
    start()

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = network()[0]

        def training_step(self, images):
            return self.model(images).square().mean()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    module, quiet = Module(), {"enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(max_epochs=2, logger=False, enable_checkpointing=False, **quiet)
    trainer.fit(module, torch.utils.data.DataLoader(torch.randn(64, 3, 32, 32), 16))
    show(*module.parameters())


# Those that check themselves.


def exhaustion():
    backend = start(limit=256 * MIB)
    cupy, _ = start_cupy(backend)
    for _ in range(2):
        kept = bytes_of(1, 200 * MIB)
        with pytest.raises(torch.OutOfMemoryError, match=r"CUDA out of memory.*limit is 256"):
            bytes_of(1, 100 * MIB)
        with pytest.raises(cupy.cuda.memory.OutOfMemoryError):
            cupy.empty(100 * MIB, "uint8")
        del kept
        assert cupy.ones(200 * MIB, "uint8").all()
    weights = torch.ones(5000, 1, device="cuda", requires_grad=True)
    loss, kept = (weights * weights.T).sum(), bytes_of(1, 200 * MIB)
    with pytest.raises(torch.OutOfMemoryError):
        loss.backward()  # on autograd's thread
    assert kept.all()
    backend.close()
    with pytest.raises(RuntimeError, match="closed"):
        bytes_of(1)


def full_device():
    backend, kept = start(), []
    cupy, _ = start_cupy(backend)
    assert bytes_of(1).all()
    assert cupy.ones(2).all()
    with pytest.raises(torch.OutOfMemoryError):
        kept.extend(torch.empty(1 << 30, dtype=torch.uint8, device="cuda") for _ in range(1000))
    assert torch.cuda.mem_get_info()[0] < 1100 * MIB
    with pytest.raises(cupy.cuda.memory.OutOfMemoryError):
        cupy.empty(2 << 30, "uint8")
    del kept[::2]
    assert cupy.ones(8 << 30, "uint8")[-1] == 1


def refusals():
    start()
    tensor = bytes_of(1)
    cuda, reduce = torch.cuda, torch.multiprocessing.reductions.reduce_tensor
    for refused in [
        *[cuda.memory_allocated, cuda.max_memory_allocated, cuda.memory_reserved],
        *[cuda.memory_stats, cuda.reset_peak_memory_stats, cuda.memory_snapshot, cuda.MemPool],
        lambda: reduce(tensor),
        lambda: [torch.compile(torch.sin, mode="reduce-overhead")(tensor) for _ in range(3)],
    ]:
        with pytest.raises(RuntimeError, match=r"(?i)pluggable|does not support"):
            refused()
    with pytest.warns(RuntimeWarning, match="limit="):
        cuda.set_per_process_memory_fraction(0.5)
    assert tensor.all()


def too_late():
    bytes_of(1)
    with pytest.raises(ac.BackendUnavailableError, match="before anything"):
        start()
    backend = ac.open_backend(sys.argv[2], "cuda")
    with torch.cuda.use_mem_pool(pool := mem_pool(backend)):
        tensor = bytes_of(1)
    with pytest.raises(RuntimeError):
        torch.multiprocessing.reductions.reduce_tensor(tensor)
    del tensor, pool
    assert backend.stats().live_bytes == 0


def cupy_graph_and_streams():
    backend = start(cache_seconds=0.02)
    cupy, pool = start_cupy(backend)
    total = cupy.zeros(MIB, "float32")
    total += (total + 1) * 0
    for stream in [cupy.cuda.Stream(), cupy.cuda.Stream(non_blocking=True)]:
        cupy.empty(64 * MIB, "uint8")
        cupy.cuda.Device().synchronize()
        with stream:
            stream.begin_capture()
            time.sleep(0.2)
            total += (total + 1) * 1
            graph = stream.end_capture()
            pool.free_all_blocks()
            later = [cupy.full(MIB, 7, "float32") for _ in range(4)]
            graph.launch()
            assert all((each == 7).all() for each in later)
    with cupy.cuda.Stream.ptds:
        assert cupy.sort(total + 1)[0] == 4
    assert isinstance(pool, cupy.cuda.MemoryPool)
    assert cupy.empty(0).size == 0
    pool.set_limit(size=MIB)
    with pytest.raises(cupy.cuda.memory.OutOfMemoryError):
        cupy.empty(MIB)
    del graph, later, total
    eventually(lambda: backend._pool.reserved_bytes == 0)


def a_graph_keeps_what_it_frees():
    start(cache_seconds=0.02)
    earlier, later, side = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.cuda.stream(side):
        weights = torch.zeros(2 * MIB, device="cuda", requires_grad=True)
        weights.exp().sum().backward()
        weights.grad, loss = None, weights.exp().sum()  # Autograd's thread frees the exponentials.
    with torch.cuda.graph(earlier):
        result = bytes_of(1)
    with torch.cuda.graph(later, stream=side):
        result.fill_(2)
        del result
        loss.backward()
    del earlier
    time.sleep(0.2)
    torch.cuda.empty_cache()
    with torch.cuda.stream(side):
        others = [bytes_of(7) for _ in range(8)]
        later.replay()
        assert all((each == 7).all() for each in others)
        assert (weights.grad == 1).all()


def a_forked_child_holds_no_memory():
    """So much memory, since other tests' processes come and go meanwhile."""
    start()
    tensor, (reader, writer) = bytes_of(1, 24 << 30), os.pipe()
    if not (child := os.fork()):
        os.close(writer)
        os._exit(len(os.read(reader, 1)))
    free = torch.cuda.mem_get_info()[0]
    del tensor
    torch.cuda.empty_cache()
    eventually(lambda: torch.cuda.mem_get_info()[0] > free + (12 << 30))
    assert bytes_of(1).all()
    os.close(writer)
    os.waitpid(child, 0)


def cudnn_search():
    start()
    torch.backends.cudnn.benchmark = True
    assert step(*network(), torch.randn(64, 3, 32, 32, device="cuda")).isfinite()


def nothing_is_unmapped_under_running_work():
    backend, side = start(cache_seconds=0.01), torch.cuda.Stream()
    bytes_of(1).sum()
    for is_recorded in (True, False):
        with torch.cuda.stream(torch.cuda.default_stream() if is_recorded else side):
            tensor = bytes_of(1, 256 * MIB)
        torch.cuda.synchronize()
        with torch.cuda.stream(side):
            torch.cuda._sleep(3 * STALL)
            total = tensor.view(torch.int64).sum()
        tensor.record_stream(side)
        del tensor
        time.sleep(0.2)
        assert side.query() or backend._pool.reserved_bytes >= 256 * MIB
        side.synchronize()
        assert total.item() == 0x0101010101010101 * 32 * MIB % (1 << 64)
        eventually(lambda: backend._pool.reserved_bytes < 64 * MIB)


def external_stream_is_destroyed():
    backend = start(cache_seconds=0.01)
    bytes_of(0)
    handle = driver.cuStreamCreate(1)[1]
    with torch.cuda.stream(torch.cuda.ExternalStream(int(handle))):
        tensor = bytes_of(1, 256 * MIB)
    driver.cuStreamDestroy(handle)
    torch.cuda.synchronize()
    del tensor
    eventually(lambda: backend._pool.reserved_bytes < 64 * MIB)


def a_hit_needs_no_gil():
    backend, size = start(cache_seconds=None), 1024

    @torch.jit.script
    def loop(values: torch.Tensor, count: int):
        for _ in range(count):
            values = torch.empty_like(values)
        return values

    def allocations_while_we_keep_the_gil():
        before = backend._pool.figures()["served_bytes"]
        ctypes.PyDLL(None).usleep(50_000)
        return (backend._pool.figures()["served_bytes"] - before) // size

    worker, most = threading.Thread(target=loop, args=(bytes_of(1, size), 1_000_000)), 0
    worker.start()
    for _ in range(200):
        if worker.is_alive() and most <= 1000:
            most = allocations_while_we_keep_the_gil()
    worker.join()
    assert most > 1000


def kernels_work_on_tensors_in_place():
    backend = start(require_zero_copy=True)
    for words in (4, MIB, 40 * MIB, 50 * MIB):
        tensor = torch.zeros(words, dtype=torch.int32, device="cuda")
        kernel(backend, "fill")(min(words, MIB), backend.import_memory(tensor), 3)
        assert tensor.sum().item() == 3 * min(words, MIB)


if __name__ == "__main__":
    globals()[sys.argv[1]]()
