"""Memory that a writer publishes without having borrowed it: a camera's, or another channel's.

A writer can replace a retired buffer of its own, but a foreign one must go back to its owner. So
each has a pipe, whose writing end, the keeper, goes wherever the buffer's descriptor goes, through
relays too. Once the buffer is retired, the pipe hangs up when the last process lets go of it.
"""

import functools
import os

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


class ForeignBuffer(Buffer):
    def __init__(self, file: os.stat_result, keeper: Descriptor | None, is_relayed: bool) -> None:
        super().__init__(file.st_size, [], True)
        self.file, self.keeper, self.used_at = file, keeper, 0
        self.hang_up: Descriptor | None = None
        """The pipe's reading end. A relay has none, and leaves the waiting to the first writer."""
        self.frozen: list[lending.Frozen] = []  # its tensors, once it is retired
        if not is_relayed:
            self.hang_up, self.keeper = map(Descriptor, os.pipe())

    def use(self, descriptor: int, number: int) -> None:
        """For the frame of that number, whose tensor has this descriptor."""
        keepers = [] if self.keeper is None else [self.keeper.fileno()]
        self.descriptors, self.used_at = [descriptor, *keepers], number

    def close_own_keeper(self) -> None:
        if self.keeper is not None and self.hang_up is not None:
            self.keeper.close()

    def may_recur(self) -> bool:
        """Whether the backend still has the memory: in a region, or in its cache of imports."""
        try:
            return os.path.samestat(os.fstat(self.descriptors[0]), self.file)
        except OSError:
            return False


class ForeignBuffers:
    """Remembers each file that a writer has published, so that its readers map it only once."""

    def __init__(self, dispatcher: Dispatcher, links: ReaderLinks, is_sealed: bool) -> None:
        self._dispatcher, self._links, self._is_sealed = dispatcher, links, is_sealed
        self._by_file: dict[tuple[int, int, int, Descriptor | None], ForeignBuffer] = {}
        self.all: list[ForeignBuffer] = []
        self.retired: dict[int, ForeignBuffer] = {}
        """Those that wait for their keepers to close, by the descriptor that then hangs up."""

    def take(self, lease: Borrowing, tensor: Tensor, hold: Hold | None) -> bool:
        """Put `lease` on the tensor's memory, or return False if that must be copied.

        `hold` is its lease if it is another channel's frame. The server gives it back.
        """
        descriptor, dispatcher = _descriptor_of(tensor, hold), self._dispatcher
        if descriptor is None:
            return False
        frozen, file = lending.freeze(tensor.region), os.fstat(descriptor)
        keeper = None if hold is None else hold.buffer.keeper
        key = file.st_dev, file.st_ino, file.st_size, keeper
        if frozen.has_writable_view or not (key in self._by_file or self._seal(descriptor)):
            return False
        # The owner may write as soon as the readers are done, which is before the server knows.
        frozen.is_over = functools.partial(
            dispatcher.try_with_lock, dispatcher.is_over, lease.posting
        )
        with dispatcher.lock:
            dispatcher.require_open()
            buffer = self._by_file.get(key)
            if buffer is None or buffer.is_retired:
                self.forget_unused()
                buffer = ForeignBuffer(file, keeper, hold is not None)
            buffer.use(descriptor, dispatcher.published)
            if buffer not in self.all:  # Only now is it whole, wherever Ctrl-C comes.
                self.all.append(buffer)
            self._by_file[key] = buffer
            if hold is not None:
                hold.count_forwards(1)
            lease.put_on(buffer, (frozen, hold))
        return True

    def _seal(self, descriptor: int) -> bool:
        if not seals.forbid_shrinking(descriptor):
            return False
        if not self._is_sealed or seals.forbid_writing(descriptor):
            return True
        if host.is_dma_buf(descriptor):
            raise SharingError(
                "the kernel can't keep readers from writing to this dma-buf. Create the channel "
                "with trust_readers=True, or publish the import of a read-only descriptor."
            )
        return False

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
            while buffer is not None and buffer.frozen:
                buffer.frozen.pop().end()  # It refers to the buffer, where no collector sees.

    def forget_unused(self) -> None:
        """Have readers unmap the buffers that can't be published again. Hold the lock."""
        idle = sorted((each for each in self.all if not each.uses), key=lambda each: each.used_at)
        for index, buffer in enumerate(idle):
            if buffer.is_retired or index < len(idle) - _MOST_IDLE or not buffer.may_recur():
                self.all.remove(buffer)
                self._links.forget(buffer)
                buffer.close_own_keeper()
                if buffer.is_retired and buffer.hang_up is not None:
                    self.retired[buffer.hang_up.fileno()] = buffer
        self._by_file = {key: each for key, each in self._by_file.items() if each in self.all}

    def is_with_readers(self) -> bool:
        """Whether any owner is still waiting for a reader. Hold the lock."""
        return bool(self.retired) or any(each.uses or each.is_retired for each in self.all)

    def disown(self) -> None:
        for buffer in self.all:
            buffer.close_own_keeper()


def _descriptor_of(tensor: Tensor, hold: Hold | None) -> int | None:
    """None unless it shows the tensor and nothing else."""
    region, is_part = tensor.region, tensor.parent is not None
    # A frame's region is all its own, where its rows are padded too.
    size = region.size if isinstance(tensor, Frame) else tensor.info.nbytes
    if not size or (is_part and has_gaps(tensor.info)):
        return None
    found = lending.own_descriptor(region)
    if found is None:
        return None
    descriptor, shown = found
    tail = (shown if hold is None else hold.size) - size  # Only zeros follow a channel's frame.
    if tail and (is_part or tail >= host.PAGE):
        return None
    # A dma-buf has whole pages, so it is padded.
    if tail and not host.is_dma_buf(descriptor) and os.pread(descriptor, tail, size).strip(b"\0"):
        return None
    return descriptor


def _give_back(posting: Posting, buffer: ForeignBuffer) -> None:
    """The owner's code may run, so hold no lock."""
    (frozen, hold), posting.source = posting.source, None
    if hold is not None:
        if buffer.is_retired:
            hold.retire()
        hold.count_forwards(-1)
    if buffer.is_retired and hold is None:
        buffer.frozen.append(frozen)
    else:
        frozen.end()
