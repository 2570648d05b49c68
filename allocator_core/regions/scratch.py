"""Runs a command on scratch copies of those arguments that the device can't use where they are."""

import abc
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from allocator_core.errors import MappingError
from allocator_core.ordering.timeline import Event
from allocator_core.regions.region import MemoryRegion

Command: TypeAlias = Callable[[list[Any]], Event | None]
Place: TypeAlias = tuple[Any, int]
"""A view, and an offset in it."""


class _OnCopies(abc.ABC):
    def __init__(
        self,
        backend: Any,
        run: Callable[[Command, list[MemoryRegion], list[bool]], None],
        may_overlap: Callable[[MemoryRegion, MemoryRegion], bool],
    ) -> None:
        self._backend, self._run, self._may_overlap = backend, run, may_overlap

    def run(
        self,
        command: Command,
        regions: list[MemoryRegion],
        writes: list[bool],
        originals: list[MemoryRegion],
    ) -> None:
        """Copy each of `originals`, run the command, and copy back what it may have changed."""
        written = [region for region, writable in zip(regions, writes, strict=True) if writable]
        copies = {region: self._copy_of(region) for region in dict.fromkeys(originals)}
        # Copying one back whole would undo writes made through an argument that overlaps it.
        baselines = {
            region: self._copy_of(region)
            for region in copies
            if region in written
            and any(other is not region and self._may_overlap(region, other) for other in written)
        }
        self._run(command, [copies.get(region, region) for region in regions], writes)
        for region, copy in copies.items():
            if region in written:
                self._copy(region, copy, baselines.get(region))

    def _copy_of(self, region: MemoryRegion) -> MemoryRegion:
        copy = self._scratch_for(region)
        self._copy(copy, region, None)
        return copy

    @abc.abstractmethod
    def _scratch_for(self, region: MemoryRegion) -> MemoryRegion: ...

    @abc.abstractmethod
    def _copy(
        self, target: MemoryRegion, source: MemoryRegion, baseline: MemoryRegion | None
    ) -> None:
        """With a `baseline`, copy only the bytes that differ from it."""


class OnDevice(_OnCopies):
    """For subregions that the device can't view, and read-only pages that a kernel might write."""

    def _scratch_for(self, region: MemoryRegion) -> MemoryRegion:
        scratch: MemoryRegion = self._backend.allocate(region.size)
        return scratch

    def _copy(
        self, target: MemoryRegion, source: MemoryRegion, baseline: MemoryRegion | None
    ) -> None:
        backend = self._backend

        def command(views: list[Any]) -> Event | None:
            places = (views[0], target._lead()), (views[1], source._lead())
            return backend.copy_between_views(*places, source.size, views[2] if baseline else None)

        cause = f"of a kernel argument that doesn't start on a multiple of {backend.view_alignment}"
        if backend.word_size > 1:
            cause += f" or end on a multiple of {backend.word_size}"
        if source.read_only:
            cause += ", or is read-only while the kernel's source casts `const` away"
        backend._manager.copies.count(source.size, cause)
        regions = [target, source, baseline] if baseline else [target, source]
        self._run(command, regions, [True, False, False][: len(regions)])


class BesideMaps(_OnCopies):
    """For memory that a map of another part keeps from the device.

    The host makes the copies, so a command that may write is waited for here.
    """

    def _scratch_for(self, region: MemoryRegion) -> MemoryRegion:
        lead = region._lead()  # The command counts on it.
        scratch: MemoryRegion = self._backend.allocate(lead + region.size)
        if scratch.protected:
            raise MappingError(
                f"cannot launch on {region}: the device takes its buffer whole, and another "
                "part is mapped. Unmap that first."
            )
        return scratch.subregion(lead, region.size)

    def _copy(
        self, target: MemoryRegion, source: MemoryRegion, baseline: MemoryRegion | None
    ) -> None:
        cause = (
            "of a kernel argument, as the device takes its buffer whole and another part is mapped"
        )
        self._backend._manager.copies.count(source.size, cause)
        # On subregions, as the regions themselves may be mapped for reading already.
        source, target = source.subregion(0, source.size), target.subregion(0, target.size)
        with source._map("r", True, None, False) as values, target.map("rw") as stored:
            if baseline is None:
                stored[:] = values
            else:
                with baseline.map("r") as before:
                    np.copyto(stored, values, where=values != before)
