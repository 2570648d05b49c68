"""PyTorch on this package's memory. It needs the `torch` extra."""

from allocator_core.interop.torch.loader import DataLoader
from allocator_core.interop.torch.pools import mem_pool

__all__ = ["DataLoader", "mem_pool"]
