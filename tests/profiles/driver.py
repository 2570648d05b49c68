"""What every profile shares: it makes the device a GPU, and sees each command and host access."""

import ctypes
import dataclasses
import os
import re
import sys
import weakref

import numpy as np
import pyopencl as cl

import allocator_core.backends.opencl.backend  # noqa: F401 - binds names that are wrapped here
from allocator_core.backends.opencl import devices, native_import, sharing_probe
from allocator_core.backends.opencl.programs import Programs
from allocator_core.system.address_space import MappedFile
from allocator_core.system.host import HostMemory

FLAGS = cl.mem_flags
_Buffer = cl.Buffer
_TRANSFERS = ("read_buffer", "write_buffer", "copy_buffer", "fill_buffer")
# Each profile's own, so that the probe runs once for it as it does for a real device.
_verdicts = {}


@dataclasses.dataclass(eq=False)
class Import:
    """A buffer that came from an extension, whose `route` judges each use of it."""

    route: object
    pages: np.ndarray
    file: int | None = None  # the inode of a dma-buf
    protected: bool = False
    owner: weakref.ref | None = None  # the `pyopencl.Buffer` that adopted it
    commands: list = dataclasses.field(default_factory=list)  # an event, and whether it writes

    @property
    def is_live(self):
        return self.owner is None or self.owner() is not None

    def is_under(self, host):
        if self.file is not None:
            return host.dma_buf is not None and os.fstat(host.dma_buf).st_ino == self.file
        start = self.pages.ctypes.data
        return host.address < start + self.pages.size and start < host.address + host.size

    def unfinished(self):
        self.commands = [each for each in self.commands if each[0].command_execution_status > 0]
        return self.commands


class Driver:
    """`shares(address, size)` tells whether `USE_HOST_PTR` works in place, or copies once."""

    def __init__(self, monkeypatch, name, shares):
        devices.choose_device(None)  # The real device is tried as what it is.
        self.monkeypatch, self.shares = monkeypatch, shares
        self.extensions, self.entry_points = set(), {}
        self.has_long, self.refuses_imports, self.dma_bufs = True, False, None
        self.calls, self.broken = [], []
        self._imports, self._host_accesses = {}, []
        monkeypatch.setattr(sharing_probe, "_found", _verdicts.setdefault(name, {}))
        monkeypatch.setattr(cl.Device, "type", cl.device_type.GPU)
        monkeypatch.setattr(cl.Device, "host_unified_memory", True)
        monkeypatch.setattr(native_import, "extensions", lambda _: self.extensions)
        monkeypatch.setattr(native_import, "entry_point", self._entry_point)
        self.offer("clGetDeviceInfo", lambda *_: cl.status_code.INVALID_VALUE)
        self._watch_buffers()
        self._watch_commands()
        self._watch_host()

    def require(self, holds, rule):
        if not holds:
            self.broken.append(rule)

    def offer(self, name, function):
        self.entry_points[name] = native_import.SIGNATURES[name](function)

    def _entry_point(self, platform, name):
        return ctypes.cast(self.entry_points.get(name), ctypes.c_void_p).value

    def add_import(self, context, record):
        """A new `cl_mem` on the record's pages, for the caller to release."""
        context = cl.Context.from_int_ptr(context)
        buffer = _Buffer(context, FLAGS.READ_WRITE | FLAGS.USE_HOST_PTR, hostbuf=record.pages)
        ctypes.CDLL(cl._cl.__file__).clRetainMemObject(ctypes.c_void_p(buffer.int_ptr))
        self._imports[buffer.int_ptr] = record
        return buffer.int_ptr

    @property
    def imports(self):
        return [record for record in self._imports.values() if record.is_live]

    def import_of(self, handle):
        record = self._imports.get(handle)
        return record if record and record.is_live else None

    def _import_under(self, value):
        if not isinstance(value, cl.MemoryObjectHolder):
            return None
        return self.import_of((value.get_info(cl.mem_info.ASSOCIATED_MEMOBJECT) or value).int_ptr)

    def host_modes(self, record):
        """The mode of each open host access to any part of an import."""
        return [mode for host, mode in self._host_accesses if record.is_under(host)]

    def _watch_buffers(self):
        driver = self

        class Maker(type):
            """`pyopencl.Buffer` ignores a replaced `__init__`, so this takes its place."""

            def __instancecheck__(cls, value):
                return isinstance(value, _Buffer)

            def __getattr__(cls, name):
                return getattr(_Buffer, name)

            def __call__(cls, context, flags, size=0, hostbuf=None):
                if flags & FLAGS.USE_HOST_PTR:
                    memory = np.frombuffer(hostbuf, np.uint8)
                    if not driver.shares(memory.ctypes.data, size or memory.size):
                        flags ^= FLAGS.USE_HOST_PTR | FLAGS.COPY_HOST_PTR
                return _Buffer(context, flags, size, hostbuf)

            def from_int_ptr(cls, int_ptr_value, retain=True):
                buffer = _Buffer.from_int_ptr(int_ptr_value, retain)
                if not retain and (record := driver.import_of(int_ptr_value)):
                    buffer.stand_in_mark = mark = set()
                    record.owner = weakref.ref(mark)
                return buffer

        def get_sub_region(real, buffer, *arguments):
            if record := self._import_under(buffer):
                record.route.check_sub_buffer(buffer, record)
            return real(buffer, *arguments)

        self.monkeypatch.setattr(cl, "Buffer", Maker("Buffer", (), {}))
        self._wrap_method(_Buffer, "get_sub_region", get_sub_region)

    def _watch_commands(self):
        def build(real, programs, source):
            self.require(self.has_long or not re.search(r"\bu?long", source), "no 64-bit integers")
            return real(programs, source)

        def set_arg(real, kernel, index, value):
            vars(kernel).setdefault("stand_in_imports", {})[index] = self._import_under(value)
            return real(kernel, index, value)

        def launch(real, queue, kernel, *arguments, **options):
            given = vars(kernel).get("stand_in_imports", {}).items()
            uses = [(record, _may_write(kernel, index)) for index, record in given if record]
            return self._run(queue, uses, False, lambda: real(queue, kernel, *arguments, **options))

        def transfer(real, queue, *arguments, **options):
            records = [self._import_under(value) for value in (*arguments, *options.values())]
            written = {"_enqueue_read_buffer": None, "_enqueue_copy_buffer": 1}
            target = written.get(real.__name__, 0)
            uses = [(record, index == target) for index, record in enumerate(records) if record]
            return self._run(queue, uses, True, lambda: real(queue, *arguments, **options))

        self._wrap_method(Programs, "build", build)
        self._wrap_method(cl.Kernel, "set_arg", set_arg)
        self._wrap_function(cl.enqueue_nd_range_kernel, launch)
        self._wrap_function(cl.enqueue_map_buffer, transfer)
        for name in _TRANSFERS:
            self._wrap_function(getattr(cl._cl, f"_enqueue_{name}"), transfer)

    def _run(self, queue, uses, is_transfer, enqueue):
        for record, writes in uses:
            record.route.check_command(record, queue, writes, is_transfer)
        result = enqueue()
        event = result[1] if isinstance(result, tuple) else result
        for record, writes in uses:
            record.unfinished().append((cl.Event.from_int_ptr(event.int_ptr), writes))
        return result

    def _watch_host(self):
        def begin(real, host, mode):
            real(host, mode)
            self._host_accesses.append((host, mode))
            for record in self.imports:
                if record.is_under(host):
                    record.route.check_host_access(record, mode != "r")

        def end(real, host, mode):
            if (host, mode) in self._host_accesses:
                self._host_accesses.remove((host, mode))
            real(host, mode)

        for kind in (HostMemory, MappedFile):
            self._wrap_method(kind, "begin_access", begin)
        self._wrap_method(HostMemory, "end_access", end)

    def _wrap_method(self, kind, name, wrapper):
        real = getattr(kind, name)
        self.monkeypatch.setattr(kind, name, lambda *arguments: wrapper(real, *arguments))

    def _wrap_function(self, real, wrapper):
        """Under every name, as modules bind such functions when they are imported."""
        for name, module in list(sys.modules.items()):
            if name.startswith(("pyopencl", "allocator_core.backends.opencl")):
                for key in [key for key, value in vars(module).items() if value is real]:
                    self.monkeypatch.setattr(module, key, lambda *a, **k: wrapper(real, *a, **k))


def _may_write(kernel, index):
    qualifiers = kernel.get_arg_info(index, cl.kernel_arg_info.TYPE_QUALIFIER)
    return not qualifiers & cl.kernel_arg_type_qualifier.CONST


def file_at(address):
    """The inode and the name of what is mapped at an address."""
    with open("/proc/self/maps") as lines:
        for line in lines:
            if int(line.split(" ", 1)[0].split("-")[1], 16) > address:
                fields = line.split()
                return int(fields[4]), " ".join(fields[5:])
    raise ValueError(f"nothing is mapped at {address:#x}")


def is_anonymous(address):
    return not file_at(address)[0]
