"""PyTorch on this package's memory. It needs the `torch` extra."""

from allocator_core.interop.torch.loader import DataLoader

__all__ = ["DataLoader"]
