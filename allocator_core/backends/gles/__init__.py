"""The OpenGL ES compute backend."""
