"""Takes frames from a V4L2 camera into an OpenCL kernel by descriptor, with no copy.

    python examples/v4l2_capture.py [/dev/video0] [--frames 10]

The camera may be single- or multi-planar, and its rows padded. It keeps the format that it is set
to, if that is 8-bit YUV or grey. With no camera at hand, `modprobe vivid` makes a virtual one.
The layouts are 64-bit Linux's.
"""

import argparse
import ctypes
import errno
import fcntl
import functools
import os
import select
import sys
import threading
from collections.abc import Iterator
from ctypes import c_int32, c_uint32, c_uint64

import numpy as np

import allocator_core as ac

ROW_BRIGHTNESS = """
kernel void row_brightness(
    global const uchar *plane, int start, int step, int pitch, int width, global float *rows
) {
    global const uchar *row = plane + start + get_global_id(0) * pitch;
    uint sum = 0;
    for (int x = 0; x < width; x++) sum += row[step * x];
    rows[get_global_id(0)] = (float)sum / width;
}
"""
# Where a row of the first plane has its first brightness, and how many bytes apart they are.
LUMA = {
    **dict.fromkeys(["YUYV", "YVYU"], (0, 2)),
    **dict.fromkeys(["UYVY", "VYUY"], (1, 2)),
    **dict.fromkeys(["GREY", "NV12", "NV21", "NV16", "NV61", "YU12", "YV12", "422P"], (0, 1)),
    **dict.fromkeys(["NM12", "NM21", "NM16", "NM61", "YM12", "YM21", "YM16"], (0, 1)),
}
CAPTURE, CAPTURE_PLANES, MMAP, MOST_PLANES, BUFFER_FLAG_ERROR = 1, 9, 1, 8, 0x40
CAN_CAPTURE, CAN_CAPTURE_PLANES = 0x1, 0x1000
DMA_BUF = ac.MemorySource.DmaBuf


def words(names: str) -> list[tuple[str, type]]:
    return [(name, c_uint32) for name in names.split()]


class Capabilities(ctypes.Structure):
    _fields_ = (("names", ctypes.c_char * 80), *words("version all device"), ("rest", c_uint32 * 3))


class Offer(ctypes.Structure):
    _fields_ = (
        *words("index type flags"),
        ("description", ctypes.c_char * 32),
        ("code", c_uint32),
        ("rest", c_uint32 * 4),
    )


class Format(ctypes.Structure):
    _fields_ = (*words("type _ width height code field pitch size"), ("rest", c_uint64 * 22))


class PlanarFormat(ctypes.Structure):
    """`size` and `pitch` are the first plane's."""

    _fields_ = (
        *words("type _ width height code field colours size pitch"),
        ("rest", c_uint32 * 43),
    )


class Plane(ctypes.Structure):
    _fields_ = (*words("used length"), ("memory", c_uint64), *words("start"), ("_", c_uint32 * 11))


class Request(ctypes.Structure):
    _fields_ = words("count type memory capabilities flags")


class Buffer(ctypes.Structure):
    _fields_ = (
        *words("index type used flags field"),
        ("times", c_uint64 * 4),
        *words("sequence memory"),
        ("planes", ctypes.POINTER(Plane)),
        *words("length _ request"),
    )


class Export(ctypes.Structure):
    _fields_ = (*words("type index plane flags"), ("descriptor", c_int32), ("rest", c_uint32 * 11))


QUERY, LIST_FORMATS, GET_FORMAT, SET_FORMAT = 0x80685600, 0xC0405602, 0xC0D05604, 0xC0D05605
REQUEST_BUFFERS, QUEUE, EXPORT = 0xC0145608, 0xC058560F, 0xC0405610
DEQUEUE, STREAM_ON = 0xC0585611, 0x40045612


def name_of(code: int) -> str:
    """A format's four characters. The top bit marks a big-endian one."""
    return (code & 0x7FFFFFFF).to_bytes(4, "little").decode("latin-1").strip()


class Camera:
    """A streaming camera whose frame buffers are dma-bufs."""

    def __init__(self, path: str) -> None:
        self.device = os.open(path, os.O_RDWR)
        self.descriptors: list[int] = []
        self._lock = threading.Lock()
        try:
            self.type = self._buffer_type()
            self.format = self._choose_format()
            self._start()
        except BaseException:
            self.close()
            raise

    def _buffer_type(self) -> int:
        capabilities = Capabilities()
        fcntl.ioctl(self.device, QUERY, capabilities)
        if not capabilities.device & (CAN_CAPTURE | CAN_CAPTURE_PLANES):
            raise OSError("it captures no video. Try the camera's other /dev/video nodes.")
        return CAPTURE if capabilities.device & CAN_CAPTURE else CAPTURE_PLANES

    def _offered_codes(self) -> list[int]:
        codes: list[int] = []
        while True:
            offer = Offer(index=len(codes), type=self.type)
            try:
                fcntl.ioctl(self.device, LIST_FORMATS, offer)
            except OSError as error:
                if error.errno == errno.EINVAL:  # the end of the list
                    return codes
                raise
            codes.append(offer.code)

    def _choose_format(self) -> Format | PlanarFormat:
        layout = Format if self.type == CAPTURE else PlanarFormat
        chosen, offered = layout(type=self.type), self._offered_codes()
        fcntl.ioctl(self.device, GET_FORMAT, chosen)
        for code in offered:
            if name_of(chosen.code) not in LUMA and name_of(code) in LUMA:
                # The driver fills in the rest, and may answer with another format.
                chosen = layout(type=self.type, width=chosen.width, height=chosen.height, code=code)
                fcntl.ioctl(self.device, SET_FORMAT, chosen)
        if name_of(chosen.code) not in LUMA:
            names = ", ".join(map(name_of, offered)) or "no format"
            raise OSError(f"it offers {names}, and this program needs one of {', '.join(LUMA)}.")
        return chosen

    def _start(self) -> None:
        request = Request(count=4, type=self.type, memory=MMAP)
        fcntl.ioctl(self.device, REQUEST_BUFFERS, request)
        for index in range(request.count):
            export = Export(type=self.type, index=index, plane=0, flags=os.O_RDWR | os.O_CLOEXEC)
            fcntl.ioctl(self.device, EXPORT, export)
            self.descriptors.append(export.descriptor)
            fcntl.ioctl(self.device, QUEUE, self._buffer(index))
        fcntl.ioctl(self.device, STREAM_ON, c_int32(self.type))

    def _buffer(self, index: int = 0) -> Buffer:
        buffer = Buffer(index=index, type=self.type, memory=MMAP)
        if self.type == CAPTURE_PLANES:
            buffer.planes, buffer.length = (Plane * MOST_PLANES)(), MOST_PLANES
        return buffer

    def frames(self, backend: ac.Backend, count: int) -> Iterator[tuple[ac.Tensor, int]]:
        """Each frame's first plane as bytes, and where in them the picture starts.

        The camera gets a buffer back when its tensor's last view, kernel and reader is done.
        """
        while count > 0:
            if not select.select([self.device], [], [], 10)[0]:
                raise TimeoutError("no frame came for 10 seconds")
            buffer = self._buffer()
            fcntl.ioctl(self.device, DEQUEUE, buffer)
            give_back = functools.partial(self._give_back, buffer.index)
            if buffer.flags & BUFFER_FLAG_ERROR:
                give_back()
                continue
            count -= 1
            descriptor = self.descriptors[buffer.index]
            plane = backend.tensor(self.format.size, np.uint8, import_flags=DMA_BUF)
            plane.import_memory(descriptor, DMA_BUF, on_release=give_back)
            yield plane, buffer.planes[0].start if self.type == CAPTURE_PLANES else 0

    def _give_back(self, index: int) -> None:
        """This may run on any thread, and after `close`."""
        with self._lock:
            if self.descriptors:
                fcntl.ioctl(self.device, QUEUE, self._buffer(index))

    def close(self) -> None:
        with self._lock:
            while self.descriptors:
                os.close(self.descriptors.pop())
            os.close(self.device)


def brightness(backend: ac.Backend, camera: Camera, count: int) -> Iterator[float]:
    width, height, pitch = camera.format.width, camera.format.height, camera.format.pitch
    first, step = LUMA[name_of(camera.format.code)]
    row_brightness = backend.kernel(ROW_BRIGHTNESS, "row_brightness")
    rows = backend.tensor(height, np.float32)
    for plane, start in camera.frames(backend, count):
        row_brightness((height,), plane, start + first, step, pitch, width, rows)
        yield float(rows.numpy().mean())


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
