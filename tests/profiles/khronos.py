"""`cl_khr_external_memory`, for dma-bufs and for the opaque descriptors of a GPU's memory."""

import ctypes
import os
import threading
import time

import pyopencl as cl

from profiles.dma_bufs import pages_of
from profiles.driver import FLAGS, Import

_IMPORT_HANDLE_TYPES, _DMA_BUF = 0x204F, 0x2067
_DEVICE_UUID, _OPAQUE_FD = 0x106A, 0x2060


class ExternalMemory:
    """A release is a command, so it takes effect only once the queue gets to it."""

    def __init__(self, driver):
        self._driver = driver
        self.handle_types = [_DMA_BUF]
        self.release_seconds = 0  # how long a release takes, after the commands before it
        self._acquired, self._releases = set(), {}
        driver.extensions.add("cl_khr_external_memory")
        driver.offer("clGetDeviceInfo", self._get_device_info)
        driver.offer("clCreateBufferWithProperties", self._create_buffer)
        driver.offer("clEnqueueAcquireExternalMemObjectsKHR", self._acquire)
        driver.offer("clEnqueueReleaseExternalMemObjectsKHR", self._release)

    @property
    def held(self):
        """The imports that are acquired, or whose release has yet to complete."""
        running = {each for each, end in self._releases.items() if end.command_execution_status > 0}
        return self._acquired | running

    def _get_device_info(self, device, query, room, value, size):
        if query != _IMPORT_HANDLE_TYPES:
            return cl.status_code.INVALID_VALUE
        (ctypes.c_uint32 * len(self.handle_types)).from_address(value)[:] = self.handle_types
        size[0] = 4 * len(self.handle_types)
        return 0

    def _create_buffer(self, context, properties, flags, size, pointer, status):
        driver, descriptor = self._driver, properties[1]
        driver.calls.append("khr")
        driver.require((properties[0], properties[2]) == (_DMA_BUF, 0), "one dma-buf handle")
        host_flags = FLAGS.USE_HOST_PTR | FLAGS.ALLOC_HOST_PTR | FLAGS.COPY_HOST_PTR
        driver.require(not pointer and not flags & host_flags, "no host pointer")
        if driver.refuses_imports:
            return None
        pages = driver.dma_bufs.attach(driver, descriptor, flags, size)
        record = Import(self, pages, os.fstat(descriptor).st_ino)
        os.close(descriptor)
        return driver.add_import(context, record)

    def _records(self, name, count, buffers):
        self._driver.calls.append(name)
        records = [self._driver.import_of(handle) for handle in buffers[:count]]
        external = [record for record in records if record and record.route is self]
        self._driver.require(external == records, "an external object")
        return external

    def _acquire(self, queue, count, buffers, *_):
        for record in self._records("acquire", count, buffers):
            self._driver.require(record not in self._acquired, "acquire only once")
            self._driver.require(not self._driver.host_modes(record), "unmap before acquire")
            self._acquired.add(record)
        return 0

    def _release(self, queue, count, buffers, *_):
        queue = cl.CommandQueue.from_int_ptr(queue)
        end = self._slow_marker(queue) if self.release_seconds else cl.enqueue_marker(queue)
        for record in self._records("release", count, buffers):
            self._driver.require(record in self._acquired, "release only once")
            self._acquired.discard(record)
            self._releases[record] = end
        return 0

    def _slow_marker(self, queue):
        earlier, gate = cl.enqueue_marker(queue), cl.UserEvent(queue.context)

        def open_late():
            while earlier.command_execution_status > 0:
                time.sleep(0.001)
            time.sleep(self.release_seconds)
            gate.set_status(cl.command_execution_status.COMPLETE)

        queue.flush()
        threading.Thread(target=open_late).start()
        return cl.enqueue_marker(queue, wait_for=[gate])

    def check_sub_buffer(self, buffer, record):
        pass

    def check_command(self, record, queue, writes, is_transfer):
        self._driver.require(record in self._acquired, "acquire before use")

    def check_host_access(self, record, writes):
        self._driver.require(record not in self.held, "release before host access")


class OpaqueMemory(ExternalMemory):
    """For the exports of `profiles.cuda`. The host can't reach them, so only commands count."""

    def __init__(self, driver, cuda):
        super().__init__(driver)
        self._cuda = cuda
        self.handle_types, self.uuid = [_OPAQUE_FD], cuda.UUID

    def _get_device_info(self, device, query, room, value, size):
        if query != _DEVICE_UUID:
            return super()._get_device_info(device, query, room, value, size)
        ctypes.memmove(value, self.uuid, len(self.uuid))
        size[0] = len(self.uuid)
        return 0

    def _acquire(self, queue, *arguments):
        cl.CommandQueue.from_int_ptr(queue).finish()  # as NVIDIA's does
        return super()._acquire(queue, *arguments)

    def _create_buffer(self, context, properties, flags, size, pointer, status):
        descriptor = properties[1]
        is_taken = (properties[0], properties[2]) == (_OPAQUE_FD, 0)
        if not is_taken or self._driver.refuses_imports or self._cuda.size_of(descriptor) != size:
            status[0] = cl.status_code.INVALID_VALUE
            return None
        pages = pages_of(descriptor)[self._cuda.HEADER :][:size]
        record = Import(self, pages, os.fstat(descriptor).st_ino)
        os.close(descriptor)
        return self._driver.add_import(context, record)
