"""PyTorch on this package's memory. It needs the `torch` extra."""

from allocator_core.interop.torch.loader import DataLoader
from allocator_core.interop.torch.pools import mem_pool, use_for_torch

__all__ = ["DataLoader", "mem_pool", "use_for_torch"]
