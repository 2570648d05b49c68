from allocator_core.access.storage import Borrower, Memory, Storage, Window

__all__ = ["Borrower", "Memory", "Storage", "Window"]
