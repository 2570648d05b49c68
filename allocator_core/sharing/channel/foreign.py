"""Memory that a writer publishes without having borrowed it: a camera's, or another channel's.

A writer can replace a retired buffer of its own, but a foreign one must go back to its owner. So
each has a pipe, whose writing end, the keeper, goes wherever the buffer's descriptor goes, through
relays too. Once the buffer is retired, the pipe hangs up when the last process lets go of it.
"""

import functools
import os
from typing import NamedTuple

from allocator_core.errors import SharingError
from allocator_core.regions import lending
from allocator_core.sharing import seals
from allocator_core.sharing.channel.dispatch import Borrowing, Buffer, Dispatcher, Posting
from allocator_core.sharing.channel.frames import Frame
from allocator_core.sharing.channel.letters import ReaderLinks
from allocator_core.sharing.channel.mailbox import Hold
from allocator_core.sharing.payload import has_gaps
from allocator_core.sharing.sockets import Descriptor
from allocator_core.system import host
from allocator_core.tensors.tensor import Tensor

_MOST_IDLE = 64


class Source(NamedTuple):
    """Keeps a foreign tensor's memory alive and unchanged while readers may have it."""

    descriptor: int
    frozen: lending.Frozen
    hold: Hold | None  # if it is another channel's frame


def source_of(tensor: Tensor, is_sealed: bool) -> Source | None:
    """None if the tensor must be copied, as readers can't be given its descriptor."""
    region = tensor.region
    # A frame's region is all its own, where its rows are padded too.
    size = region.size if isinstance(tensor, Frame) else tensor.info.nbytes
    lease, is_part = lending.lease_of(region), tensor.parent is not None
    if not size or isinstance(lease, Borrowing) or (is_part and has_gaps(tensor.info)):
        return None
    found = lending.own_descriptor(region)
    if found is None:
        return None
    descriptor, shown = found
    hold = lease if isinstance(lease, Hold) else None
    tail = (shown if hold is None else hold.size) - size  # Only zeros follow a channel's frame.
    if tail and (is_part or not _is_padding(descriptor, size, tail)):
        return None
    frozen = lending.freeze(region)
    if frozen.has_writable_view or not seals.forbid_shrinking(descriptor):
        return None
    if not is_sealed or seals.forbid_writing(descriptor):
        return Source(descriptor, frozen, hold)
    if host.is_dma_buf(descriptor):
        raise SharingError(
            "the kernel can't keep readers from writing to this dma-buf. Create the channel with "
            "trust_readers=True, or publish the import of a read-only descriptor."
        )
    return None


def _is_padding(descriptor: int, start: int, size: int) -> bool:
    """Whether the bytes after a tensor in its file show nothing. A dma-buf has whole pages."""
    if size >= host.PAGE:
        return False
    return host.is_dma_buf(descriptor) or not os.pread(descriptor, size, start).strip(b"\0")


class ForeignBuffer(Buffer):
    def __init__(self, file: os.stat_result, keeper: Descriptor | None, is_relayed: bool) -> None:
        super().__init__(file.st_size, [], True)
        self.file, self.keeper = file, keeper
        self.hang_up: Descriptor | None = None
        """The pipe's reading end. A relay has none, and leaves the waiting to the first writer."""
        self.frozen: list[lending.Frozen] = []  # its tensors, once it is retired
        if not is_relayed:
            self.hang_up, self.keeper = map(Descriptor, os.pipe())

    def may_recur(self) -> bool:
        """Whether the backend still has the memory: in a region, or in its cache of imports."""
        try:
            return os.path.samestat(os.fstat(self.descriptors[0]), self.file)
        except OSError:
            return False


class ForeignBuffers:
    """Remembers each file that a writer has published, so that its readers map it only once."""

    def __init__(self, dispatcher: Dispatcher, links: ReaderLinks) -> None:
        self._dispatcher, self._links = dispatcher, links
        self._by_file: dict[tuple[int, int, Descriptor | None], ForeignBuffer] = {}
        self.all: dict[ForeignBuffer, None] = {}  # the longest unused first
        self.retired: dict[int, ForeignBuffer] = {}
        """Those that wait for their keepers to close, by the descriptor that then hangs up."""

    def put_on(self, lease: Borrowing, source: Source) -> None:
        """The server lets go of `source` when the readers are done. Hold the lock."""
        file, hold = os.fstat(source.descriptor), source.hold
        keeper = None if hold is None else hold.buffer.keeper
        key = file.st_dev, file.st_ino, keeper
        buffer = self._by_file.get(key)
        if buffer is None or buffer.is_retired or buffer.size != file.st_size:
            self.forget_unused()
            buffer = self._by_file[key] = ForeignBuffer(file, keeper, hold is not None)
        buffer.descriptors = [source.descriptor]
        if buffer.keeper is not None:
            buffer.descriptors.append(buffer.keeper.fileno())
        self.all.pop(buffer, None)
        self.all[buffer] = None
        if hold is not None:
            hold.count_forwards(1)
        lease.put_on(buffer, source)
        # The owner may write as soon as the readers are done, which is before the server knows.
        is_over = functools.partial(_is_over, lease.posting)
        source.frozen.is_over = functools.partial(self._dispatcher.try_with_lock, is_over)

    def end_finished(self) -> None:
        """For the server: give back the tensors that every reader is done with."""
        finished = self._dispatcher.finished
        while finished:
            buffer = finished[0].buffer
            _give_back(finished[0], buffer)
            with self._dispatcher.lock:
                del finished[0]  # only now, as `drain` waits for that
                if buffer.is_retired:
                    self.forget_unused()

    def end_retired(self, hung_up: list[int]) -> None:
        """For the server, after `end_finished`."""
        for descriptor in hung_up:
            buffer = self.retired.pop(descriptor, None)
            for frozen in () if buffer is None else buffer.frozen:
                frozen.end()

    def forget_unused(self) -> None:
        """Have readers unmap the buffers that can't be published again. Hold the lock."""
        idle = [buffer for buffer in self.all if not buffer.uses]
        for index, buffer in enumerate(idle):
            if buffer.is_retired or index < len(idle) - _MOST_IDLE or not buffer.may_recur():
                del self.all[buffer]
                self._links.forget(buffer)
                buffer.keeper = None
                if buffer.is_retired and buffer.hang_up is not None:
                    self.retired[buffer.hang_up.fileno()] = buffer
        self._by_file = {key: each for key, each in self._by_file.items() if each in self.all}

    def is_with_readers(self) -> bool:
        """Whether any owner is still waiting for a reader. Hold the lock."""
        return bool(self.retired) or any(each.uses or each.is_retired for each in self.all)

    def disown(self) -> None:
        for buffer in list(self.all):
            if buffer.keeper is not None and buffer.hang_up is not None:
                buffer.keeper.close()


def _give_back(posting: Posting, buffer: ForeignBuffer) -> None:
    """The owner's code may run, so hold no lock."""
    (_, frozen, hold), posting.source = posting.source, None
    if hold is not None:
        if buffer.is_retired:
            hold.retire()
        hold.count_forwards(-1)
    if buffer.is_retired and hold is None:
        buffer.frozen.append(frozen)
    else:
        frozen.end()


def _is_over(posting: Posting) -> bool:
    return not posting.holders and not posting.buffer.is_retired
