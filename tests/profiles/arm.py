"""`cl_arm_import_memory`, as revision 12 of its specification has it."""

import ctypes
import mmap
import os
import types

import numpy as np
import pyopencl as cl

from profiles.driver import FLAGS, Import, file_at

_TYPE, _PROTECTED = 0x40B2, 0x40B5
_KINDS = {0x40B3: "host", 0x40B4: "dma_buf"}
BAN = "no read and write at once in one import"


class ArmImport:
    def __init__(self, driver):
        self._driver = driver
        self.takes_transfers = True  # since version 1.1.0
        self.makes_sub_buffers = True  # since revision 6
        kinds = ("", "_host", "_dma_buf", "_protected")
        driver.extensions |= {f"cl_arm_import_memory{kind}" for kind in kinds}
        driver.monkeypatch.setattr(cl.Device, "version", "OpenCL 3.0 Mali")
        driver.monkeypatch.setattr(cl.Device, "extensions_with_version", property(self._versions))
        driver.offer("clImportMemoryARM", self._import)

    def _versions(self, device):
        version = 1 << 22 | self.takes_transfers << 12
        return [types.SimpleNamespace(name="cl_arm_import_memory", version=version)]

    def _import(self, context, flags, properties, memory, size, status):
        driver, require = self._driver, self._driver.require
        given = {}
        while key := properties[2 * len(given)]:
            given[key] = properties[2 * len(given) + 1]
        kind, protected = _KINDS[given.pop(_TYPE)], given.pop(_PROTECTED, 0)
        driver.calls.append("arm protected" if protected else f"arm {kind}")
        line = cl.Context.from_int_ptr(context).devices[0].global_mem_cacheline_size or 64
        require(not given, "known properties only")
        require(f"cl_arm_import_memory_{kind}" in driver.extensions, "a reported type")
        require(size % line == 0, "whole cache lines")
        require(not flags & (FLAGS.ALLOC_HOST_PTR | FLAGS.COPY_HOST_PTR), "valid flags")
        host_access = FLAGS.HOST_READ_ONLY | FLAGS.HOST_WRITE_ONLY
        require(not (protected and flags & host_access), "protected has no host access")
        if kind == "host":
            require(memory % line == 0, "starts on a cache line")
            is_dma_buf = driver.dma_bufs and file_at(memory)[1].startswith("/memfd:")
            require(not is_dma_buf, "no host import of a dma-buf")
        if driver.refuses_imports or (kind == "host" and self._shares_a_page(memory, size)):
            status[0] = cl.status_code.INVALID_OPERATION
            return None
        if kind == "host":
            pages = np.frombuffer((ctypes.c_char * size).from_address(memory), np.uint8)
            return driver.add_import(context, Import(self, pages))
        descriptor = ctypes.c_int.from_address(memory).value
        pages = driver.dma_bufs.attach(driver, descriptor, flags, size)
        return driver.add_import(
            context, Import(self, pages, os.fstat(descriptor).st_ino, bool(protected))
        )

    def _shares_a_page(self, address, size):
        first, last = address // mmap.PAGESIZE, (address + size - 1) // mmap.PAGESIZE
        return any(
            record.pages.ctypes.data // mmap.PAGESIZE <= last
            and first <= (record.pages.ctypes.data + record.pages.size - 1) // mmap.PAGESIZE
            for record in self._driver.imports
            if record.file is None
        )

    def check_sub_buffer(self, buffer, record):
        if not self.makes_sub_buffers:
            raise cl.LogicError(
                cl._cl._ErrorRecord("clCreateSubBuffer", cl.status_code.INVALID_OPERATION, "")
            )

    def check_command(self, record, queue, writes, is_transfer):
        require = self._driver.require
        require(self.takes_transfers or not is_transfer, "no transfer on an import before 1.1.0")
        is_profiling = queue.properties & cl.command_queue_properties.PROFILING_ENABLE
        require(not (record.protected and is_profiling), "no profiling of protected memory")
        require(not any(writes or mode != "r" for mode in self._driver.host_modes(record)), BAN)

    def check_host_access(self, record, writes):
        self._driver.require(not any(writes or other for _, other in record.unfinished()), BAN)
