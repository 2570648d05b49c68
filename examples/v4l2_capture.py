"""Takes frames from a V4L2 camera into an OpenCL kernel by descriptor, with no copy.

    python examples/v4l2_capture.py [/dev/video0] [--frames 10]

With no camera at hand, `modprobe vivid` makes a virtual one. The layouts are 64-bit Linux's.
"""

import argparse
import ctypes
import fcntl
import os
import select
import sys
from collections.abc import Iterator
from ctypes import c_int32, c_uint32, c_uint64

import numpy as np

import allocator_core as ac

ROW_BRIGHTNESS = """
kernel void row_brightness(global const uchar *yuyv, int pitch, int width, global float *rows) {
    global const uchar *row = yuyv + get_global_id(0) * pitch;
    uint sum = 0;
    for (int x = 0; x < width; x++) sum += row[2 * x];
    rows[get_global_id(0)] = (float)sum / width;
}
"""
CAPTURE, MMAP, BUFFER_FLAG_ERROR = 1, 1, 0x40
YUYV = int.from_bytes(b"YUYV", "little")


def words(names: str) -> list[tuple[str, type]]:
    return [(name, c_uint32) for name in names.split()]


class Format(ctypes.Structure):
    _fields_ = (*words("type _ width height code field pitch size"), ("rest", c_uint64 * 22))


class Request(ctypes.Structure):
    _fields_ = words("count type memory capabilities flags")


class Buffer(ctypes.Structure):
    _fields_ = (
        *words("index type used flags field"),
        ("times", c_uint64 * 4),
        *words("sequence memory"),
        ("rest", c_uint64 * 3),
    )


class Export(ctypes.Structure):
    _fields_ = (*words("type index plane flags"), ("descriptor", c_int32), ("rest", c_uint32 * 11))


GET_FORMAT, SET_FORMAT, REQUEST_BUFFERS = 0xC0D05604, 0xC0D05605, 0xC0145608
QUEUE, EXPORT, DEQUEUE, STREAM_ON = 0xC058560F, 0xC0405610, 0xC0585611, 0x40045612


class Camera:
    """A streaming camera whose frame buffers are dma-bufs."""

    def __init__(self, path: str) -> None:
        self.device = os.open(path, os.O_RDWR)
        self.format = Format(type=CAPTURE)
        fcntl.ioctl(self.device, GET_FORMAT, self.format)
        self.format.code, self.format.pitch = YUYV, 0
        fcntl.ioctl(self.device, SET_FORMAT, self.format)
        if self.format.code != YUYV:
            raise OSError("it offers no YUYV frames")
        request = Request(count=4, type=CAPTURE, memory=MMAP)
        fcntl.ioctl(self.device, REQUEST_BUFFERS, request)
        self.descriptors = []
        for index in range(request.count):
            export = Export(type=CAPTURE, index=index, flags=os.O_RDWR | os.O_CLOEXEC)
            fcntl.ioctl(self.device, EXPORT, export)
            self.descriptors.append(export.descriptor)
            fcntl.ioctl(self.device, QUEUE, Buffer(index=index, type=CAPTURE, memory=MMAP))
        fcntl.ioctl(self.device, STREAM_ON, c_int32(CAPTURE))

    def frames(self, count: int) -> Iterator[int]:
        """Each frame's descriptor. The camera gets it back when the next one is asked for."""
        while count > 0:
            if not select.select([self.device], [], [], 10)[0]:
                raise TimeoutError("no frame came for 10 seconds")
            buffer = Buffer(type=CAPTURE, memory=MMAP)
            fcntl.ioctl(self.device, DEQUEUE, buffer)
            if not buffer.flags & BUFFER_FLAG_ERROR:
                count -= 1
                yield self.descriptors[buffer.index]
            fcntl.ioctl(self.device, QUEUE, buffer)

    def close(self) -> None:
        for descriptor in (*self.descriptors, self.device):
            os.close(descriptor)


def brightness(backend: ac.Backend, camera: Camera, count: int) -> Iterator[float]:
    width, height, pitch = camera.format.width, camera.format.height, camera.format.pitch
    row_brightness = backend.kernel(ROW_BRIGHTNESS, "row_brightness")
    frame = backend.tensor((height, pitch), np.uint8, import_flags=ac.MemorySource.DmaBuf)
    rows = backend.tensor(height, np.float32)
    for descriptor in camera.frames(count):
        frame.import_memory(descriptor, ac.MemorySource.DmaBuf)
        row_brightness((height,), frame, pitch, width, rows)
        # This waits for the kernel, so the camera can't refill the frame under it.
        with rows.map("r") as values:
            yield float(values.mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("device", nargs="?", default="/dev/video0")
    parser.add_argument("--frames", type=int, default=10)
    arguments = parser.parse_args()
    try:
        camera = Camera(arguments.device)
        with ac.open_backend("opencl") as backend:
            for number, value in enumerate(brightness(backend, camera, arguments.frames)):
                print(f"frame {number}: mean brightness {value:.1f}")
            print(f"{backend.stats().copied_bytes} bytes copied")
        camera.close()
    except (OSError, ac.AllocatorError) as error:
        sys.exit(f"cannot capture from {arguments.device}: {error}")


if __name__ == "__main__":
    main()
