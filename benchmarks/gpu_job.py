"""CuPy's preprocessing and a transformer's training step, which take turns on varying sizes.

`bench_gpu_job.py` runs this once for each set-up. It prints a line at each stage, and goes on when
it has read one.
"""

import json
import random
import sys
import time

import cupy
import torch

WARM_UP_STEPS, STEPS = 3, 40
WIDTH, BATCH = 768, 16


def set_up(name):
    """Put both libraries on one allocator. Return our backend, if it is ours."""
    if name.startswith("ours"):
        import allocator_core as ac
        from allocator_core.interop.cupy import memory_pool
        from allocator_core.interop.torch import use_for_torch

        backend = ac.open_backend(name.partition(":")[2], "cuda")
        use_for_torch(backend)
        cupy.cuda.set_allocator(memory_pool(backend).malloc)
        return backend
    if name == "async":
        cupy.cuda.set_allocator(cupy.cuda.MemoryAsyncPool().malloc)
    elif name == "rmm":
        import rmm
        from rmm.allocators.cupy import rmm_cupy_allocator
        from rmm.allocators.torch import rmm_torch_allocator

        rmm.reinitialize(pool_allocator=True, initial_pool_size=0)
        torch.cuda.memory.change_current_allocator(rmm_torch_allocator)
        cupy.cuda.set_allocator(rmm_cupy_allocator)
    return None


def preprocess(samples, length):
    signal = cupy.arange(samples, dtype=cupy.float32)
    signal = cupy.sin(signal) * cupy.cos(signal) + cupy.sqrt(signal) * 1e-4
    size = BATCH * length * WIDTH
    return signal[:: samples // size][:size].copy().reshape(BATCH, length, WIDTH)


def stage(**figures):
    torch.cuda.synchronize()
    print(json.dumps(figures), flush=True)
    sys.stdin.readline()


def main(name, seed):
    sys.stdin.readline()
    backend = set_up(name)
    torch.cuda.init()
    stage()
    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(WIDTH, 12, 4 * WIDTH, batch_first=True)
    model = torch.nn.TransformerEncoder(layer, 12, enable_nested_tensor=False).cuda()
    optimiser, sizes = torch.optim.AdamW(model.parameters(), 1e-4), random.Random(seed)
    for step in range(WARM_UP_STEPS + STEPS):
        if step == WARM_UP_STEPS:
            torch.cuda.synchronize()
            started = time.perf_counter()
        batch = preprocess(sizes.randrange(200, 460) << 20, sizes.randrange(64, 512))
        loss = model(torch.from_dlpack(batch)).square().mean()
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
    torch.cuda.synchronize()
    seconds = (time.perf_counter() - started) / STEPS
    stage(seconds=seconds, **(backend.stats()._asdict() if backend else {}))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
