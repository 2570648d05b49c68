"""Releases a root buffer's sub-buffers newest first.

In any other order, NVIDIA's driver crashes on sub-buffers that overlap, as those of a block's
successive owners do.
"""

import sys
from typing import Any

import pyopencl as cl

from allocator_core.system.background import call_when


def matters(device: cl.Device) -> bool:
    return "NVIDIA" in device.platform.name


def release(buffers: list[cl.Buffer], order_matters: bool) -> None:
    """Empty `buffers`: a root, then its views by age. No view goes before a newer one is gone."""
    if not order_matters:
        while buffers:
            buffers.pop()
    elif not _release_unheld(buffers):
        # An export lets go of its memory a moment before its own reference to the view. If the
        # process ends first, the rest must never be released.
        call_when(lambda: _release_unheld(buffers), buffers.clear)


def _release_unheld(buffers: list[cl.Buffer]) -> bool:
    while len(buffers) == 1 or (buffers and is_unheld(buffers, -1)):
        buffers.pop()
    return not buffers


def is_unheld(container: Any, key: object) -> bool:
    """Whether dropping `container[key]` releases the view: no export, map or traceback has it."""
    return sys.getrefcount(container[key]) == 2 and container[key].reference_count == 1
