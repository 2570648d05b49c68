"""Transfers between ordinary arrays and a buffer that mirrors other memory."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from allocator_core.backends.gles.commands import Command
from allocator_core.backends.gles.storage import MirroredStorage
from allocator_core.backends.gles.timeline import GLTimeline
from allocator_core.tensors.info import TensorInfo


class ArrayTransfers:
    """Callers hold the timeline's lock."""

    def __init__(self, timeline: GLTimeline) -> None:
        self._timeline = timeline

    def upload(self, storage: MirroredStorage, offset: int, data: NDArray[np.uint8]) -> None:
        upload = storage.upload_from(data.ctypes.data, offset, data.size)
        self._timeline.is_done(upload)
        # The driver has the bytes now, and the device may not.
        self._timeline.require(upload)

    def new_array(self, info: TensorInfo) -> NDArray[Any]:
        return np.empty(info.shape, info.dtype)

    def download(
        self, storage: MirroredStorage, offset: int, data: NDArray[np.uint8], after: Command | None
    ) -> Command:
        return storage.download_to(data.ctypes.data, offset, data.size, after, data)

    def forget_downloads(self) -> None:
        """Each lets go of its array by itself."""
