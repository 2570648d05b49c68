"""Runs ONNX models on a backend's memory. It needs the `onnxruntime` extra."""

from allocator_core.interop.onnxruntime.binding import run
from allocator_core.interop.onnxruntime.session import open_session

__all__ = ["open_session", "run"]
