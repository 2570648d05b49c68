"""Chooses an OpenCL device. A listed device may be useless, so each must first run a kernel."""

import functools
import os
import shlex
import shutil
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyopencl as cl

from allocator_core.backends.opencl.driver import driver_link, load_platforms
from allocator_core.backends.opencl.programs import build_quietly
from allocator_core.backends.opencl.pyopencl_internals import (
    enqueue_read,
    enqueue_write,
    is_running,
    kernel_of,
    set_argument,
)
from allocator_core.errors import BackendUnavailableError, KernelError
from allocator_core.system import lifecycle

_PROBE = """
kernel void probe(global int *values, int factor) {
    size_t index = get_global_id(0);
    values[index] = factor * values[index] + 1;
}
"""
_PROBE_SECONDS = 20
_STUCK = "never finishes a kernel (if this process was forked, start it with spawn)"
_FORKED_WITHOUT_EXEC = 0x40
_KINDS_BEST_FIRST = {
    "GPU": cl.device_type.GPU,
    "accelerator": cl.device_type.ACCELERATOR,
    "CPU": cl.device_type.CPU,
    "other": cl.device_type.ALL,
}

_driver_started_in: int | None = None  # a `lifecycle.fork_count`


@dataclass(frozen=True)
class DeviceRecord:
    """One device that a driver lists."""

    index: int
    """What `device=` takes to choose it."""
    name: str
    platform: str
    kind: str
    error: str | None
    """Why it can't be used, or `None`."""


def require_unforked() -> None:
    """Raise in a child that was forked after the driver started, where a command would hang."""
    if _driver_started_in is not None and _driver_started_in != lifecycle.fork_count():
        raise BackendUnavailableError(
            "OpenCL can't be used in a process that was forked after the driver started. "
            "Start the process with spawn: multiprocessing.get_context('spawn')."
        )


def list_devices() -> list[DeviceRecord]:
    """Describe every device, after trying a kernel on each."""
    _note_driver_start()
    return [
        DeviceRecord(index, device.name, device.platform.name, _kind(device), _fault(device))
        for index, device in enumerate(_all_devices())
    ]


def choose_device(device: cl.Device | int | str | None = None) -> cl.Device:
    """Return a device on which a kernel has run correctly, a GPU if there is one.

    `device` is a device, its index in `list_devices()`, or a part of its name or its platform's.
    Left out, PYOPENCL_CTX chooses if it is set. A choice never falls back to another device.
    """
    if isinstance(device, bool) or not isinstance(device, cl.Device | int | str | None):
        raise TypeError(
            "device must be a pyopencl.Device, an index or a part of a name, "
            f"not {type(device).__name__}"
        )
    _note_driver_start()
    candidates = [device] if isinstance(device, cl.Device) else _matching(device)
    preference = list(_KINDS_BEST_FIRST)
    for candidate in sorted(candidates, key=lambda each: preference.index(_kind(each))):
        if _fault(candidate) is None:
            return candidate
    faults = "; ".join(f"{each.name!r} {_fault(each)}" for each in candidates)
    if device is None and not os.environ.get("PYOPENCL_CTX"):
        raise BackendUnavailableError(f"no OpenCL device works: {faults}. {_driver_advice()}")
    raise BackendUnavailableError(
        f"the chosen OpenCL device doesn't work: {faults}. `allocator-core list` shows the others; "
        "if none works, run `allocator-core install-driver`."
    )


def _note_driver_start() -> None:
    global _driver_started_in
    if _driver_started_in is None and _pocl_lost_its_threads():
        _driver_started_in = lifecycle.fork_count() - 1
    require_unforked()
    # With no driver there is nothing that a fork could break.
    if load_platforms():
        _driver_started_in = lifecycle.fork_count()


def _pocl_lost_its_threads() -> bool:
    """Whether plain pyopencl started PoCL's workers before this process was forked."""
    fields = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()
    flags, threads = int(fields[6]), int(fields[17])
    if not flags & _FORKED_WITHOUT_EXEC or threads > 1:
        return False
    return b"libpocl-devices-pthread" in Path("/proc/self/maps").read_bytes()


def _all_devices() -> list[cl.Device]:
    devices: list[cl.Device] = []
    for platform in load_platforms():
        try:
            devices += platform.get_devices()
        except cl.Error:  # A driver whose hardware is missing mustn't hide the others.
            continue
    return devices


def _matching(choice: int | str | None) -> list[cl.Device]:
    devices = _all_devices()
    if not devices:
        raise BackendUnavailableError(f"no OpenCL device was found. {_driver_advice()}")
    known = ", ".join(f"{index}: {device.name!r}" for index, device in enumerate(devices))
    if choice is None:
        setting = os.environ.get("PYOPENCL_CTX")
        if not setting:
            return devices
        try:
            return list(cl.choose_devices(interactive=False, answers=setting.split(":")))
        except (RuntimeError, cl.Error) as error:
            raise BackendUnavailableError(
                f"PYOPENCL_CTX={setting!r} chooses no device: {error}. Devices: {known}."
            ) from error
    if isinstance(choice, int):
        matches = [device for index, device in enumerate(devices) if index == choice]
    else:
        matches = [
            device
            for device in devices
            if any(choice.lower() in name.lower() for name in (device.name, device.platform.name))
        ]
    if not matches:
        raise BackendUnavailableError(f"no OpenCL device matches {choice!r}. Devices: {known}.")
    return matches


def _driver_advice() -> str:
    if not driver_link().exists():
        return "Run `allocator-core install-driver` to get a driver for the CPU."
    return (
        "A driver is installed, but OpenCL looks for drivers only once: if this program used "
        "pyopencl first, open the backend before that, or start the program with "
        f"OCL_ICD_VENDORS={shlex.quote(str(driver_link().resolve()))}. "
        "Otherwise `allocator-core install-driver` repairs it."
    )


def _kind(device: cl.Device) -> str:
    return next((name for name, bits in _KINDS_BEST_FIRST.items() if device.type & bits), "other")


def _would_abort_for_want_of_a_linker(device: cl.Device) -> bool:
    """PoCL links each kernel for the CPU, and version 3 ends the process if it can't."""
    if "PoCL 3." not in device.platform.version or not device.type & cl.device_type.CPU:
        return False
    folders = map(Path, os.get_exec_path())
    return not shutil.which("ld") and not any(any(folder.glob("*-ld")) for folder in folders)


@functools.cache
def _fault(device: cl.Device) -> str | None:
    """Run a kernel on the device as a backend would, and say what went wrong, if anything."""
    if _would_abort_for_want_of_a_linker(device):
        return "needs the linker `ld` on PATH: install binutils"
    values = np.arange(64, dtype=np.int32)
    expected = 3 * values[1:] + 1
    try:
        context = cl.Context([device])
        queue = cl.CommandQueue(context)
        buffer = cl.Buffer(context, cl.mem_flags.READ_WRITE, values.nbytes)
        kernel = kernel_of(build_quietly(context, device, _PROBE), "probe")
        # A transfer would hang, in a wait or in its event's destructor, on a driver that is stuck.
        if not _ends_in_time(queue, cl.enqueue_fill_buffer(queue, buffer, values[:1], 0, 4)):
            return _STUCK
        enqueue_write(queue, buffer, values[1:], 4, None, True)
        set_argument(kernel, 0, buffer)
        set_argument(kernel, 1, np.int32(3).tobytes())
        launch = cl.enqueue_nd_range_kernel(queue, kernel, values.shape, None)
        if not _ends_in_time(queue, launch):
            return _STUCK
        launch.wait()
        enqueue_read(queue, buffer, values[1:], 4, None, True)
    except (cl.Error, KernelError) as error:
        return f"can't run a kernel: {' '.join(str(error).split())[:300]}"
    return None if np.array_equal(values[1:], expected) else "ran a kernel and gave a wrong answer"


def _ends_in_time(queue: cl.CommandQueue, event: cl.Event) -> bool:
    """A driver that plain pyopencl started before a fork has lost its threads, unseen by us."""
    queue.flush()
    deadline = time.monotonic() + _PROBE_SECONDS
    while is_running(event):
        if time.monotonic() > deadline:
            return False
        time.sleep(0.001)
    return True
