# cython: language_level=3, annotation_typing=False, infer_types=True, binding=False
"""`Backend.submit`, where a compiled kernel can call it directly."""

from __future__ import annotations

from typing import Any

import cython

from allocator_core.backends import realign

if not cython.compiled:  # the .pxd imports these
    from collections.abc import Callable

    from allocator_core.ordering.timeline import Event
    from allocator_core.regions.launch import check_regions, run_command
    from allocator_core.regions.region import MemoryRegion, manager_of


def submit(
    backend: Any,
    command: Callable[[list[Any]], Event | None],
    regions: list[MemoryRegion],
    writes: list[bool],
) -> None:
    manager = manager_of(backend)
    for region in regions:
        if region is None:  # Cython lets it pass for any type.
            raise TypeError("submit takes regions, not None")
    lock = manager.timeline.lock
    lock.enter()
    try:
        if check_regions(manager, regions, writes):
            run_command(manager, command, regions, writes)
        else:
            realign.run_command(backend, command, regions, writes)
    finally:
        lock.leave()
