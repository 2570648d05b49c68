"""The two extensions by which a driver imports memory itself. pyopencl wraps neither."""

import ctypes
import functools
import os
from collections.abc import Callable
from ctypes import POINTER, c_char_p, c_int32, c_size_t, c_ssize_t, c_uint32, c_uint64, c_void_p
from typing import Any

import pyopencl as cl

from allocator_core.access.storage import Memory
from allocator_core.backends.opencl.pyopencl_internals import loader, status_name
from allocator_core.backends.opencl.queues import Queues
from allocator_core.backends.opencl.storage import BufferStorage
from allocator_core.errors import (
    BackendUnavailableError,
    KernelError,
    MemoryImportError,
    PluginError,
)

_ARM_VERSION_1_1 = 1 << 22 | 1 << 12
_IMPORT_TYPE_ARM = 0x40B2
_IMPORT_TYPE_HOST_ARM = 0x40B3
_IMPORT_TYPE_DMA_BUF_ARM = 0x40B4
_IMPORT_TYPE_PROTECTED_ARM = 0x40B5
_DEVICE_IMPORT_HANDLE_TYPES_KHR = 0x204F
_DEVICE_UUID_KHR = 0x106A
_HANDLE_OPAQUE_FD_KHR = 0x2060
_HANDLE_DMA_BUF_KHR = 0x2067
OUT_OF_MEMORY = (
    cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE,
    cl.status_code.OUT_OF_RESOURCES,
    cl.status_code.OUT_OF_HOST_MEMORY,
)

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


def imports_lack_transfers(device: cl.Device) -> bool:
    """Before version 1.1.0 of Arm's extension, no read, write, copy, fill or map takes one."""
    if "cl_arm_import_memory" not in extensions(device):
        return False
    # Only OpenCL 3.0 tells an extension's version.
    return device.version.startswith(("OpenCL 1.", "OpenCL 2.")) or not any(
        each.name == "cl_arm_import_memory" and each.version >= _ARM_VERSION_1_1
        for each in device.extensions_with_version
    )


def entry_point(platform: cl.Platform, name: str) -> int | None:
    """A function's address, from the loader that pyopencl itself is linked to."""
    if not name.endswith(("ARM", "KHR")):
        return ctypes.cast(getattr(loader, name, 0), c_void_p).value
    look_up = loader.clGetExtensionFunctionAddressForPlatform
    look_up.argtypes, look_up.restype = [c_void_p, c_char_p], c_void_p
    address: int | None = look_up(platform.int_ptr, name.encode())
    return address


class ArmStorage(BufferStorage):
    """Arm bans a read and a write at once anywhere in one import, and nothing else."""

    native = reads_beside_host = True


class ExternalStorage(BufferStorage):
    """Imported memory that commands may use only between an acquire and a release."""

    native = True

    def __init__(self, memory: Memory, queues: Queues, root: cl.Buffer, driver: "Driver") -> None:
        super().__init__(memory, queues, root)
        self._driver = driver
        self._acquired = False

    def acquire(self) -> None:
        if not self._acquired:
            self._hand_over("clEnqueueAcquireExternalMemObjectsKHR", self._queues.main)
            self._acquired = True

    def hand_back(self) -> bool:
        if not self._acquired:
            return False
        self._acquired = False
        self._hand_over("clEnqueueReleaseExternalMemObjectsKHR", self._queues.main)
        return True

    def _hand_over(self, name: str, queue: cl.CommandQueue) -> None:
        buffers = (c_void_p * 1)(self._root.int_ptr)
        status = self._driver.function(name)(queue.int_ptr, 1, buffers, 0, None, None)
        if status:
            raise KernelError(f"{name} failed ({status_name(status)}).")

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

    def import_host(self, memory: Memory) -> BufferStorage | None:
        if not self.imports_host_memory or memory.read_only:
            return None
        # It refuses, for one, a page that an earlier import has a part of.
        return self._by_arm(memory, _IMPORT_TYPE_HOST_ARM, memory.host.address)[0]

    def import_dma_buf(self, memory: Memory) -> BufferStorage | None:
        storage = None
        if "cl_arm_import_memory_dma_buf" in self._extensions:
            storage, _ = self._descriptor_by_arm(memory)
        if storage is None and self._has_khr_route:
            root, _ = self._by_khr(memory, _HANDLE_DMA_BUF_KHR)
            return None if root is None else ExternalStorage(memory, self._queues, root, self)
        return storage

    def import_protected(self, memory: Memory) -> BufferStorage:
        if "cl_arm_import_memory_protected" not in self._extensions:
            raise MemoryImportError(
                f"protected dma-bufs need cl_arm_import_memory_protected, which "
                f"{self._queues.device.name!r} lacks."
            )
        storage, status = self._descriptor_by_arm(memory)
        if storage is None:
            raise MemoryImportError(
                f"the driver refused this protected dma-buf ({status_name(status)})."
            )
        return storage

    def _descriptor_by_arm(self, memory: Memory) -> tuple[BufferStorage | None, int]:
        # It takes a pointer to the descriptor, which stays ours.
        descriptor = ctypes.c_int(memory.handle)
        return self._by_arm(memory, _IMPORT_TYPE_DMA_BUF_ARM, ctypes.addressof(descriptor))

    def _by_arm(self, memory: Memory, kind: int, pointer: int) -> tuple[BufferStorage | None, int]:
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
        return ArmStorage(memory, self._queues, root), 0

    def opaque_fd_uuid(self) -> bytes:
        uuid = self._device_info(_DEVICE_UUID_KHR)
        if not (uuid and self._takes(_HANDLE_OPAQUE_FD_KHR, "cl_khr_external_memory_opaque_fd")):
            raise BackendUnavailableError(
                "OpaqueFd memory needs cl_khr_external_memory_opaque_fd and cl_khr_device_uuid, "
                f"which {self._queues.device.name!r} lacks. Choose the allocator's GPU as device=."
            )
        return uuid

    def import_opaque(self, memory: Memory) -> cl.Buffer:
        root, status = self._by_khr(memory, _HANDLE_OPAQUE_FD_KHR)
        if root is not None:
            return root
        if status in OUT_OF_MEMORY:
            raise MemoryError(f"the driver had no room to import it: {status_name(status)}")
        raise PluginError(
            f"{self._queues.device.name!r} refused the allocator's descriptor "
            f"({status_name(status)}). It must stand for {memory.exported_size} bytes of that GPU."
        )

    @functools.cached_property
    def _has_khr_route(self) -> bool:
        return self._takes(_HANDLE_DMA_BUF_KHR, "cl_khr_external_memory_dma_buf")

    def _takes(self, handle_type: int, extension: str) -> bool:
        # Intel's driver lists the handle type without the extension's name.
        listed = memoryview(self._device_info(_DEVICE_IMPORT_HANDLE_TYPES_KHR)).cast("I")
        return (handle_type in listed or extension in self._extensions) and all(
            self.function(name) for name in SIGNATURES if name != "clImportMemoryARM"
        )

    def _device_info(self, query: int) -> bytes:
        """Empty if the driver doesn't know the query."""
        value, size = ctypes.create_string_buffer(256), c_size_t()
        status = self.function("clGetDeviceInfo")(
            self._queues.device.int_ptr, query, len(value), value, ctypes.byref(size)
        )
        return b"" if status else value.raw[: size.value]

    def _by_khr(self, memory: Memory, handle_type: int) -> tuple[cl.Buffer | None, int]:
        # The driver takes this descriptor if it succeeds, so it gets a duplicate.
        duplicate, status = os.dup(memory.handle), c_int32()
        properties = (c_uint64 * 3)(handle_type, duplicate, 0)
        context, size = self._queues.context.int_ptr, memory.exported_size
        handle = self.function("clCreateBufferWithProperties")(
            context, properties, _access(memory), size, None, ctypes.byref(status)
        )
        root = _adopt(handle) if handle else None
        # NVIDIA's driver may refuse with a status of CUDA's, and still return an object.
        if root is None or status.value:
            os.close(duplicate)
            return None, status.value
        return root, 0


def _access(memory: Memory) -> int:
    return cl.mem_flags.READ_ONLY if memory.read_only else cl.mem_flags.READ_WRITE


def _adopt(handle: int) -> cl.Buffer:
    return cl.Buffer.from_int_ptr(handle, retain=False)  # type: ignore[return-value]
