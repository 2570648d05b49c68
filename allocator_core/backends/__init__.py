"""The shared backend base and the built-in backends."""
