"""PyTorch's CUDA memory from a backend."""

import weakref
from typing import Any

import torch

from allocator_core.backends.base import Backend
from allocator_core.interop.cuda_malloc import CudaMalloc
from allocator_core.system.cpython import never_drop

_UNLOCKED = "release_lock_on_cudamalloc"
_allocators: weakref.WeakKeyDictionary[Backend, Any] = weakref.WeakKeyDictionary()


def mem_pool(backend: Backend) -> Any:
    """A `torch.cuda.MemPool` that draws on `backend`, whose allocator is `cuda`.

    Use it in `with torch.cuda.use_mem_pool(pool):`. Its cache goes back when it is dropped.
    """
    gpu = backend._require_cuda("PyTorch's pool").gpu
    allocator = _allocators.get(backend)
    if allocator is None:
        functions = CudaMalloc(backend, "PyTorch's pool").functions
        allocator = _allocators[backend] = torch._C._cuda_customAllocator(*functions)
        never_drop(allocator)  # Some releases of PyTorch keep only a bare pointer to it.
    with torch.cuda.device(gpu.index):
        _allocate_without_lock()
        pool = torch.cuda.MemPool(allocator)
    pool.backend = backend
    return pool


def _allocate_without_lock() -> None:
    """Our function takes the GIL, whose holder may be waiting for the allocator's lock."""
    torch.cuda.init()
    settings = torch.cuda.memory._snapshot()["allocator_settings"]
    if not settings[_UNLOCKED]:
        # Some of the others would go back to their defaults if they weren't named again.
        named = filter(None, [settings["PYTORCH_CUDA_ALLOC_CONF"], f"{_UNLOCKED}:True"])
        change = getattr(torch._C, "_accelerator_setAllocatorSettings", None)  # from 2.10
        (change or torch.cuda.memory._set_allocator_settings)(",".join(named))
