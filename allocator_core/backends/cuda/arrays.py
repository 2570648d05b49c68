"""Regions as the arrays of CUDA's libraries, and their arrays as regions, by DLPack."""

from typing import Any

from allocator_core.access.allocation import Allocation
from allocator_core.backends.cuda.gpu import find_gpu
from allocator_core.backends.cuda.loans import Loan, Loans
from allocator_core.backends.cuda.stream_pool import StreamPool
from allocator_core.errors import MemoryImportError, format_bytes
from allocator_core.imports.exports import device_array_of
from allocator_core.regions import dlpack
from allocator_core.regions.manager import MemoryManager
from allocator_core.regions.region import MemoryRegion
from allocator_core.system.arguments import byte_count
from allocator_core.tensors.info import TensorInfo


class CudaArrays:
    """One backend's. It doesn't refer to that."""

    def __init__(self, manager: MemoryManager, uuid: bytes) -> None:
        self._manager = manager
        self.gpu = find_gpu(uuid)
        self.device = dlpack.CUDA, self.gpu.index
        self.loans = Loans(manager, self.gpu)
        self._stream_pool: StreamPool | None = None

    def stream_pool(self, backend: Any) -> StreamPool:
        """Another API imports each piece by itself, so an array that spans two would be copied."""
        pool = self._manager.pool
        with pool.lock:
            if self._stream_pool is None:
                joins = backend.name == "cuda" and not self._manager.copies.are_forbidden
                self._stream_pool = StreamPool(pool, self.gpu, joins)
            return self._stream_pool

    def export(
        self,
        region: MemoryRegion,
        info: TensorInfo | None,
        max_version: Any,
        device: Any,
        copy: bool | None,
    ) -> Any:
        """The host waits for our commands, so the consumer's stream has nothing to wait for."""
        if device is not None and tuple(device) != self.device:
            raise BufferError(f"this memory is on device {self.device}, and can't go to {device}")
        size = region.size if info is None else info.nbytes
        if size > region.size:
            raise ValueError(f"{info} doesn't fit in a region of {region.size} bytes")
        loan = self.loans.lend(region, size)
        if copy:
            loan = self._copy_of(loan, region._backend.allocate(size))
        memory = dlpack.Addresses(loan, loan.address, size, region.read_only and not copy)
        return dlpack.export_device_memory(memory, info, self.device, max_version, bool(copy))

    def _copy_of(self, original: Loan, target: MemoryRegion) -> Loan:
        loan = self.loans.lend(target, target.size)
        self._manager.copies.count(target.size, "on the device, for from_dlpack(copy=True)")
        self.gpu.finish()
        self.gpu.copy(loan.address, original.address, target.size)
        return loan

    def take(self, backend: Any, producer: Any, size: int | None, offset: int) -> MemoryRegion:
        array = device_array_of(producer)
        refusal = f"cannot import this {type(producer).__name__}"
        if not array.is_contiguous:
            raise MemoryImportError(
                f"{refusal}: it is strided, not contiguous. Import the array it is a view of, or "
                "make it contiguous."
            )
        count = array.nbytes - offset if size is None else byte_count(size, "size")
        if count < 0 or offset + count > array.nbytes:
            raise MemoryImportError(
                f"{refusal} at offset {offset}: it is too short, with {array.nbytes} bytes."
            )
        if not count:
            return backend.allocate(0)  # type: ignore[no-any-return]
        address = array.address + offset
        with self._manager.lock:
            self._manager.prepare()
            place = self.loans.find(address, count) or self._find_in_piece(backend, address, count)
            region = place and self.loans.import_in_place(backend, *place, count, array)
        if self._manager.copies.are_forbidden and (region is None or region._lead()):
            raise MemoryImportError(
                f"require_zero_copy=True forbids importing {format_bytes(count)} by copy: it isn't "
                f"at a multiple of {backend.view_alignment} in this backend's own memory."
            )
        if region is None:
            region = backend.allocate(count)
            self.loans.mirror(region, address, array)
        return region

    def _find_in_piece(
        self, backend: Any, address: int, size: int
    ) -> tuple[Allocation, int] | None:
        """The import keeps its array, and the array keeps the piece."""
        piece = self._stream_pool and self._stream_pool.piece_at(address)
        if not piece or address + size > piece.stop:
            return None
        return piece.for_regions(backend), address - piece.start
