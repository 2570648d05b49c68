"""Zeroes and copies arrays on a plugin's shared mappings, without touching what is unwritten."""

import ctypes
import mmap
import os
import warnings

from allocator_core.errors import format_bytes
from allocator_core.system.address_space import Area, shared_mappings
from allocator_core.system.file_mappings import data_in, file_under, is_on_disk
from allocator_core.system.host import MAP_FIXED, MAP_NORESERVE, PAGE, checked, libc, map_anonymous

_CHUNK = 256 * PAGE
_ZERO_RANGE_KEEPING_SIZE = 0x11
_MOVE_TO_FIXED_ADDRESS = 3

_int, _long, _size = ctypes.c_int, ctypes.c_long, ctypes.c_size_t
libc.fallocate.argtypes = _int, _int, _long, _long
# Conda's Pythons are built against a glibc that is too old for `os` to have this.
libc.copy_file_range.argtypes = *(_int, ctypes.POINTER(_long)) * 2, _size, ctypes.c_uint
libc.copy_file_range.restype = ctypes.c_ssize_t


def zero(address: int, size: int, may_drop_pages: bool) -> bool:
    """Zero a range through its files. False unless it all lies on shared mappings."""
    stop = address + size
    first, last = address + -address % PAGE, stop - stop % PAGE
    reached = first
    for mapping in shared_mappings():
        if mapping.start <= reached < (end := min(mapping.stop, last)):
            if not _zero(mapping, reached, end - reached, may_drop_pages):
                break
            reached = end
    if reached == last:
        ctypes.memset(address, 0, first - address)
        ctypes.memset(last, 0, stop - last)
    return reached == last


def _zero(mapping: Area, start: int, size: int, may_drop_pages: bool) -> bool:
    with file_under(mapping) as file:
        if file is None:
            may_drop_pages = may_drop_pages or is_on_disk(mapping)
            return may_drop_pages and not libc.madvise(start, size, mmap.MADV_REMOVE)
        # Punching a hole would give up space that the plugin may have reserved against a full disk.
        origin = mapping.start - mapping.offset
        for part in data_in(file, start - origin, start + size - origin):
            if libc.fallocate(file, _ZERO_RANGE_KEEPING_SIZE, part.start, len(part)):
                ctypes.memset(origin + part.start, 0, len(part))
    return True


def copy_for_child(mapping: Area, pages: range, used: list[range]) -> "DiskCopy | MemoryCopy":
    return DiskCopy(mapping, pages) if is_on_disk(mapping) else MemoryCopy(mapping, pages, used)


class MemoryCopy:
    """What shared memory's `used` bytes hold at a fork, in private pages, for the child."""

    is_whole = True

    def __init__(self, mapping: Area, pages: range, used: list[range]) -> None:
        self.addresses = pages
        self._copy = map_anonymous(len(pages))
        origin, shift = mapping.start - mapping.offset, self._copy.address - pages.start
        with file_under(mapping) as file:
            for each in used:
                start = max(each.start, pages.start) - origin
                stop = min(each.stop, pages.stop) - origin
                parts = [range(start, stop)]
                if file is not None and stop - start >= _CHUNK:  # Reading a hole would fill it.
                    parts = data_in(file, start, stop)
                for part in parts:
                    ctypes.memmove(origin + part.start + shift, origin + part.start, len(part))

    def close(self) -> None:
        self._copy.close()

    def adopt(self) -> None:
        size, place = len(self.addresses), self.addresses.start
        _check(libc.mremap(self._copy.address, size, size, _MOVE_TO_FIXED_ADDRESS, place))


class DiskCopy:
    """A mapping's contents at a fork, in a nameless file beside the original, for the child.

    Only what was written is copied, and a filesystem with reflinks copies nothing.
    """

    is_whole = True  # Else the child goes on seeing the parent's pages until it writes them.

    def __init__(self, mapping: Area, in_use: range) -> None:
        import tempfile

        self._offset, self._flags = 0, mmap.MAP_SHARED
        self._folder = os.path.dirname(mapping.path)
        with file_under(mapping) as original:
            # All of an arena, where that is cheap: the child's plugin goes on cutting it up.
            self.addresses = in_use if original is None else range(mapping.start, mapping.stop)
            """Whole pages, which the child gets for its own."""
            self._start, self._size = self.addresses.start, len(self.addresses)
            try:
                with tempfile.TemporaryFile(dir=self._folder, buffering=0) as copy:
                    copy.truncate(self._size)
                    if original is None:
                        self._copy_through_mapping(copy.fileno())
                    else:
                        self._copy_data(original, mapping.offset, copy.fileno())
                    self._file = os.dup(copy.fileno())
            except OSError as error:
                if original is None:
                    raise
                self._file, self._offset = os.dup(original), mapping.offset
                self._flags, self.is_whole = mmap.MAP_PRIVATE | MAP_NORESERVE, False
                self._warn(error)

    def _copy_data(self, original: int, offset: int, copy: int) -> None:
        parts = data_in(original, offset, offset + self._size)
        self._require_room(sum(map(len, parts)))
        for part in parts:
            at = part.start
            while at < part.stop:
                source, target = _long(at), _long(at - offset)
                count = checked(
                    libc.copy_file_range(original, source, copy, target, part.stop - at, 0)
                )
                at = at + count if count else part.stop

    def _copy_through_mapping(self, copy: int) -> None:
        """With no descriptor to say where the holes are, every page has to be read."""
        for at in self.addresses[::_CHUNK]:
            data = ctypes.string_at(at, min(_CHUNK, self.addresses.stop - at))
            if data != bytes(len(data)):
                self._require_room(len(data))
                os.pwrite(copy, data, at - self._start)
            libc.madvise(at, len(data), mmap.MADV_DONTNEED)

    def _require_room(self, size: int) -> None:
        # On a full disk, the next write to a sparse array would kill either process.
        disk = os.statvfs(self._folder)
        if size > disk.f_bavail * disk.f_frsize // 2:
            raise OSError(f"{format_bytes(size)} is over half of the free space there")

    def _warn(self, error: OSError) -> None:
        message = (
            f"cannot copy the arrays on disk in {self._folder} for a forked child: {error}. The "
            "child's writes stay its own, but it may see the parent's. Start it with 'spawn'."
        )
        # Not `warn`: as an error, that would leave the child with no mapping of its own at all.
        warnings.showwarning(message, RuntimeWarning, __file__, 0)

    def close(self) -> None:
        os.close(self._file)

    def adopt(self) -> None:
        """In the child, put the copy in place. It stays open for the child's own forks."""
        protection, flags = mmap.PROT_READ | mmap.PROT_WRITE, self._flags | MAP_FIXED
        _check(libc.mmap(self._start, self._size, protection, flags, self._file, self._offset))


def _check(address: int) -> None:
    if address == -1:
        raise OSError(ctypes.get_errno(), "this child still shares arrays with its parent")
