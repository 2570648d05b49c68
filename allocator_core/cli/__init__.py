"""The `allocator-core` command."""
