"""Runs the filter frame after frame on a backend, beside pyopencl's usual way of doing so."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from allocator_core import Backend
from allocator_core.cli.demo.filters import EDGE_FILTERS, PIXELS_PER_ITEM, Picture, numpy_edges, pad

_SECONDS_PER_ALLOCATOR = 0.3
_FRAMES_PER_TURN = 5


@dataclass(frozen=True)
class Outcome:
    edges: Picture
    correct: bool
    zero_copy: bool
    copied_bytes: int
    """In one frame."""
    seconds: float
    """For one frame."""
    speed_up: float | None
    """Over `to_device` and `get`, on OpenCL."""


class EdgeJob:
    """One picture, ready to go through any number of backends."""

    def __init__(self, picture: Picture) -> None:
        self._width = picture.shape[1]
        self._padded = pad(picture)
        self._expected = numpy_edges(self._padded)
        rows, columns = self._expected.shape
        self._work_items = (columns // PIXELS_PER_ITEM, rows)

    def run(self, backend: Backend) -> Outcome:
        source = backend.tensor(self._padded.shape, np.uint8)
        result = backend.tensor(self._expected.shape, np.uint8)
        kernel = backend.kernel(EDGE_FILTERS[backend.name], "edges")
        # GLSL has no bytes, so its filter reads the pixels as words.
        arguments = (source.region, result.region) if backend.name == "gles" else (source, result)

        def frame() -> None:
            with source.map("discard") as pixels:
                pixels[:] = self._padded
            kernel(self._work_items, *arguments)
            with result.map("r") as edges:
                edges.max()

        # Recycled memory may hold the right answer already, which would hide a filter that failed.
        with result.map("discard") as edges:
            edges[:] = ~self._expected

        queue = getattr(backend, "queue", None)
        seconds, *copying = _time([frame, self._copying_frame(queue)] if queue else [frame])
        copied_before = backend.stats().copied_bytes
        frame()
        copied_bytes = backend.stats().copied_bytes - copied_before
        with result.map("r") as mapped:
            edges = mapped.copy()
        return Outcome(
            edges=edges[:, : self._width],
            correct=np.array_equal(edges, self._expected),
            zero_copy=source.region.zero_copy and result.region.zero_copy,
            copied_bytes=copied_bytes,
            seconds=seconds,
            speed_up=copying[0] / seconds if copying else None,
        )

    def _copying_frame(self, queue: Any) -> Callable[[], None]:
        """Return the same frame as a careful pyopencl user writes it: nothing is allocated anew."""
        import pyopencl as cl
        import pyopencl.array as cl_array
        from pyopencl.tools import ImmediateAllocator, MemoryPool

        pool: Any = MemoryPool(ImmediateAllocator(queue))
        program = cl.Program(queue.context, EDGE_FILTERS["opencl"]).build()
        kernel: Any = cl.Kernel(program, "edges")
        pixels, edges = np.empty_like(self._padded), np.empty_like(self._expected)
        result = cl_array.empty(queue, edges.shape, np.uint8, allocator=pool)

        def frame() -> None:
            pixels[:] = self._padded
            source = cl_array.to_device(queue, pixels, allocator=pool)
            kernel(queue, self._work_items, None, source.data, result.data)
            result.get(ary=edges).max()

        return frame


def _time(frames: list[Callable[[], None]]) -> list[float]:
    """Return each frame's median time. They take turns, so a busy machine slows them alike."""
    for frame in frames:
        frame()
    samples: list[list[float]] = [[] for _ in frames]
    deadline = time.perf_counter() + _SECONDS_PER_ALLOCATOR
    while not samples[0] or time.perf_counter() < deadline:
        for frame, times in zip(frames, samples, strict=True):
            for _ in range(_FRAMES_PER_TURN):
                start = time.perf_counter()
                frame()
                times.append(time.perf_counter() - start)
    return [statistics.median(times) for times in samples]
