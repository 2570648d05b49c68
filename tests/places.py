"""Where bytes really lie, to show that nothing was copied whatever `copied_bytes` says."""

import ctypes

import numpy as np


def address_of(tensor):
    return np.asarray(tensor).ctypes.data


def address_of_buffer(buffer):
    """Where an element that maps this `Gst.Buffer` finds its first byte."""
    library, pointer = ctypes.CDLL("libgstreamer-1.0.so.0"), ctypes.c_void_p(hash(buffer))
    map_info = (ctypes.c_size_t * 16)()
    assert library.gst_buffer_map(pointer, map_info, 1)
    address = map_info[2]
    library.gst_buffer_unmap(pointer, map_info)
    return address


def place_of(address):
    """The inode and the offset that are mapped there. For anonymous memory, 0 and the address."""
    with open("/proc/self/maps") as maps:
        for line in maps:
            span, _, offset, _, inode, *_ = line.split()
            start, stop = (int(end, 16) for end in span.split("-"))
            if start <= address < stop:
                is_file = inode != "0"
                return int(inode), (int(offset, 16) + address - start) if is_file else address
    raise LookupError(f"nothing is mapped at {address:#x}")
