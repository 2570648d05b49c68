"""Runs a command on subregions that start where the device can't make a view, by staging them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

from allocator_core.ordering.timeline import Event
from allocator_core.regions import launch
from allocator_core.regions.coherence import count_copy
from allocator_core.regions.region import MemoryRegion

Place: TypeAlias = tuple[Any, int]


def run_command(
    backend: Any,
    command: Callable[[list[Any]], Event | None],
    regions: list[MemoryRegion],
    writes: list[bool],
) -> None:
    """Copy each misaligned region to aligned scratch, run, and copy back what may have changed."""
    written = [region for region, writable in zip(regions, writes, strict=True) if writable]
    scratch: dict[MemoryRegion, MemoryRegion] = {}
    baselines: dict[MemoryRegion, MemoryRegion] = {}
    for region in dict.fromkeys(regions):
        if not launch.needs_scratch(region):
            continue
        scratch[region] = _copy_of(backend, region)
        # Copying it back whole would undo writes made through an argument that overlaps it.
        others = [other for other in written if other is not region]
        if region in written and any(launch.overlap(region, other) for other in others):
            baselines[region] = _copy_of(backend, region)
    launch.run_command(backend._manager, command, [scratch.get(r, r) for r in regions], writes)
    for region, copy in scratch.items():
        if region in written:
            _copy(backend, region, copy, baselines.get(region))


def _copy_of(backend: Any, region: MemoryRegion) -> MemoryRegion:
    copy: MemoryRegion = backend.allocate(region.size)
    _copy(backend, copy, region, None)
    return copy


def _copy(
    backend: Any, target: MemoryRegion, source: MemoryRegion, baseline: MemoryRegion | None
) -> None:
    def command(views: list[Any]) -> Event | None:
        places = (views[0], launch.lead(target)), (views[1], launch.lead(source))
        return backend.copy_between_views(*places, source.size, views[2] if baseline else None)

    cause = f"of a kernel argument that doesn't start on a multiple of {backend.view_alignment}"
    if backend.word_size > 1:
        cause += f" or end on a multiple of {backend.word_size}"
    count_copy(backend._manager, source.size, cause)
    regions = [target, source, baseline] if baseline else [target, source]
    launch.run_command(backend._manager, command, regions, [True, False, False])
