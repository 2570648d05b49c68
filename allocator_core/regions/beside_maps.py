"""Runs a command on parts of memory that the device takes whole, while the host has other parts.

The host makes the copies, since the device may not touch that memory at all. So a command that may
write is waited for here.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from allocator_core.regions.coherence import count_copy

if TYPE_CHECKING:
    from allocator_core.regions.manager import MemoryManager
    from allocator_core.regions.region import MemoryRegion

_CAUSE = "of a kernel argument, as the device takes its buffer whole and another part is mapped"


def run_on_copies(
    manager: MemoryManager,
    run: Callable[[list[MemoryRegion], list[bool]], object],
    regions: list[MemoryRegion],
    writes: list[bool],
    copies: dict[MemoryRegion, MemoryRegion],
) -> None:
    """Call `run` with each region in `copies` replaced by its scratch there."""
    written = {region for region, writable in zip(regions, writes, strict=True) if writable}
    baselines: dict[MemoryRegion, NDArray[Any]] = {}
    for region, copy in copies.items():
        count_copy(manager, region.size, _CAUSE)
        with _mapped(region, "r") as source, copy.map("discard") as target:
            target[:] = source
            # Copying it back whole could undo writes made through an argument that overlaps it.
            if region in written and len(written) > 1:
                baselines[region] = source.copy()
    run([copies.get(region, region) for region in regions], writes)
    for region, copy in copies.items():
        if region in written:
            count_copy(manager, region.size, _CAUSE)
            with copy.map("r") as source, _mapped(region, "rw") as target:
                changed = source != baselines[region] if region in baselines else True
                np.copyto(target, source, where=changed)


@contextlib.contextmanager
def _mapped(region: MemoryRegion, mode: Any) -> Iterator[NDArray[Any]]:
    """The region itself may be mapped for reading already."""
    whole = region.subregion(0, region.size)
    with whole.map(mode) as array:
        yield array
