"""The two extensions by which a driver imports memory itself. pyopencl wraps neither."""

import ctypes
import functools
import os
from collections.abc import Callable
from ctypes import POINTER, c_char_p, c_int32, c_size_t, c_ssize_t, c_uint32, c_uint64, c_void_p
from typing import Any

import pyopencl as cl

from allocator_core.backends.opencl.pyopencl_internals import loader
from allocator_core.backends.opencl.queues import Queues
from allocator_core.backends.opencl.storage import BufferStorage
from allocator_core.errors import KernelError, MemoryImportError
from allocator_core.regions.storage import Memory

_IMPORT_TYPE_ARM = 0x40B2
_IMPORT_TYPE_HOST_ARM = 0x40B3
_IMPORT_TYPE_DMA_BUF_ARM = 0x40B4
_IMPORT_TYPE_PROTECTED_ARM = 0x40B5
_DEVICE_IMPORT_HANDLE_TYPES_KHR = 0x204F
_HANDLE_DMA_BUF_KHR = 0x2067

_STATUS = POINTER(c_int32)
_HANDLES = POINTER(c_void_p)
_HAND_OVER = ctypes.CFUNCTYPE(c_int32, c_void_p, c_uint32, _HANDLES, c_uint32, _HANDLES, _HANDLES)
SIGNATURES = {
    "clImportMemoryARM": ctypes.CFUNCTYPE(
        c_void_p, c_void_p, c_uint64, POINTER(c_ssize_t), c_void_p, c_size_t, _STATUS
    ),
    "clCreateBufferWithProperties": ctypes.CFUNCTYPE(
        c_void_p, c_void_p, POINTER(c_uint64), c_uint64, c_size_t, c_void_p, _STATUS
    ),
    "clEnqueueAcquireExternalMemObjectsKHR": _HAND_OVER,
    "clEnqueueReleaseExternalMemObjectsKHR": _HAND_OVER,
    "clGetDeviceInfo": ctypes.CFUNCTYPE(
        c_int32, c_void_p, c_uint32, c_size_t, c_void_p, POINTER(c_size_t)
    ),
}


def extensions(device: cl.Device) -> set[str]:
    return set(device.extensions.split())


def entry_point(platform: cl.Platform, name: str) -> int | None:
    """A function's address, from the loader that pyopencl itself is linked to."""
    if not name.endswith(("ARM", "KHR")):
        return ctypes.cast(getattr(loader, name, 0), c_void_p).value
    look_up = loader.clGetExtensionFunctionAddressForPlatform
    look_up.argtypes, look_up.restype = [c_void_p, c_char_p], c_void_p
    address: int | None = look_up(platform.int_ptr, name.encode())
    return address


class NativeStorage(BufferStorage):
    """Memory in the device's page tables. The host uses its own mapping and never the driver's."""

    native = True


class ExternalStorage(NativeStorage):
    """A dma-buf that commands may use only between an acquire and a release."""

    def __init__(self, memory: Memory, queues: Queues, root: cl.Buffer, driver: "Driver") -> None:
        super().__init__(memory, queues, root)
        self._driver = driver
        self._acquired = False

    def acquire(self) -> None:
        if not self._acquired:
            self._hand_over("clEnqueueAcquireExternalMemObjectsKHR")
            self._acquired = True

    def hand_back(self) -> bool:
        if not self._acquired:
            return False
        self._acquired = False
        self._hand_over("clEnqueueReleaseExternalMemObjectsKHR")
        return True

    def _hand_over(self, name: str) -> None:
        buffers = (c_void_p * 1)(self._root.int_ptr)
        status = self._driver.function(name)(self._queues.main.int_ptr, 1, buffers, 0, None, None)
        if status:
            raise KernelError(f"{name} failed ({_status_name(status)}).")

    def release(self) -> None:
        if self.hand_back():
            self._queues.wait_quietly(self._queues.enqueue_marker([]))
        super().release()


class Driver:
    """What one device can import. A route that it lacks, or that refuses, gives None."""

    def __init__(self, queues: Queues) -> None:
        self._queues = queues
        self._extensions = extensions(queues.device)
        self._functions: dict[str, Callable[..., Any]] = {}
        self.imports_host_memory = "cl_arm_import_memory_host" in self._extensions

    def function(self, name: str) -> Any:
        """The entry point, or None."""
        if name not in self._functions:
            address = entry_point(self._queues.device.platform, name)
            if not address:
                return None
            self._functions[name] = SIGNATURES[name](address)
        return self._functions[name]

    def import_host(self, memory: Memory) -> NativeStorage | None:
        if not self.imports_host_memory or memory.read_only:
            return None
        # It refuses, for one, a page that an earlier import has a part of.
        return self._by_arm(memory, _IMPORT_TYPE_HOST_ARM, memory.host.address)[0]

    def import_dma_buf(self, memory: Memory) -> NativeStorage | None:
        storage = None
        if "cl_arm_import_memory_dma_buf" in self._extensions:
            storage, _ = self._descriptor_by_arm(memory)
        return storage or (self._by_khr(memory) if self._has_khr_route else None)

    def import_protected(self, memory: Memory) -> NativeStorage:
        if "cl_arm_import_memory_protected" not in self._extensions:
            raise MemoryImportError(
                f"protected dma-bufs need cl_arm_import_memory_protected, which "
                f"{self._queues.device.name!r} lacks."
            )
        storage, status = self._descriptor_by_arm(memory)
        if storage is None:
            raise MemoryImportError(
                f"the driver refused this protected dma-buf ({_status_name(status)})."
            )
        return storage

    def _descriptor_by_arm(self, memory: Memory) -> tuple[NativeStorage | None, int]:
        # It takes a pointer to the descriptor, which stays ours.
        descriptor = ctypes.c_int(memory.handle)
        return self._by_arm(memory, _IMPORT_TYPE_DMA_BUF_ARM, ctypes.addressof(descriptor))

    def _by_arm(self, memory: Memory, kind: int, pointer: int) -> tuple[NativeStorage | None, int]:
        import_memory = self.function("clImportMemoryARM")
        if import_memory is None:
            return None, cl.status_code.INVALID_OPERATION
        flags, properties = _access(memory), [_IMPORT_TYPE_ARM, kind]
        if memory.protected:
            flags |= cl.mem_flags.HOST_NO_ACCESS
            properties += [_IMPORT_TYPE_PROTECTED_ARM, 1]
        # The start is on a cache line, so rounding up stays within the last page.
        size = memory.size + -memory.size % (self._queues.device.global_mem_cacheline_size or 64)
        status = c_int32()
        terminated = (c_ssize_t * (len(properties) + 1))(*properties)
        context = self._queues.context.int_ptr
        handle = import_memory(context, flags, terminated, pointer, size, ctypes.byref(status))
        if not handle:
            return None, status.value
        root = _adopt(handle)
        try:
            root.get_sub_region(0, min(size, self._queues.view_alignment))
        except cl.LogicError as error:
            # Before 2018 an import had no sub-buffers, which regions need.
            return None, error.code
        return NativeStorage(memory, self._queues, root), 0

    @functools.cached_property
    def _has_khr_route(self) -> bool:
        # Intel's driver lists the handle type without the extension's name.
        types, size = (c_uint32 * 64)(), c_size_t()
        device, query = self._queues.device.int_ptr, _DEVICE_IMPORT_HANDLE_TYPES_KHR
        status = self.function("clGetDeviceInfo")(
            device, query, ctypes.sizeof(types), types, ctypes.byref(size)
        )
        is_listed = not status and _HANDLE_DMA_BUF_KHR in types[: size.value // 4]
        return (is_listed or "cl_khr_external_memory_dma_buf" in self._extensions) and all(
            self.function(name) for name in SIGNATURES if name != "clImportMemoryARM"
        )

    def _by_khr(self, memory: Memory) -> NativeStorage | None:
        # The driver takes this descriptor if it succeeds, so it gets a duplicate.
        duplicate = os.dup(memory.handle)
        properties = (c_uint64 * 3)(_HANDLE_DMA_BUF_KHR, duplicate, 0)
        handle = self.function("clCreateBufferWithProperties")(
            self._queues.context.int_ptr, properties, _access(memory), memory.size, None, None
        )
        if not handle:
            os.close(duplicate)
            return None
        return ExternalStorage(memory, self._queues, _adopt(handle), self)


def _access(memory: Memory) -> int:
    return cl.mem_flags.READ_ONLY if memory.read_only else cl.mem_flags.READ_WRITE


def _adopt(handle: int) -> cl.Buffer:
    return cl.Buffer.from_int_ptr(handle, retain=False)  # type: ignore[return-value]


def _status_name(status: int) -> str:
    return str(cl.status_code.to_string(status, "status %d"))  # type: ignore[operator]
