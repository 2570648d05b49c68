"""The memory under the frames that a writer borrows.

A pool never recycles memory whose descriptor it gave out, as it can't know who has that. A channel
does know, so it keeps such regions for its next frames, as a part of the pool's cache.
"""

from collections.abc import Callable, Iterable

from allocator_core.backends.base import Backend
from allocator_core.errors import OutOfMemoryError, SharingError
from allocator_core.pool.attachment import Attachment
from allocator_core.regions import lending
from allocator_core.regions.region import MemoryRegion
from allocator_core.sharing import backends, seals
from allocator_core.sharing.channel.dispatch import Borrowing, Buffer, Dispatcher
from allocator_core.sharing.channel.diversion import Diversion
from allocator_core.sharing.channel.letters import ReaderLinks
from allocator_core.sharing.payload import import_arrival
from allocator_core.system import host
from allocator_core.system.cpython import HAS_NO_GIL

_SMALLEST_BYTES = 64 << 10
_ALWAYS_FITS_BYTES = 256 << 10
# A frame takes a buffer of up to twice its size, or of up to eight times if the budget is spent.
_USUAL_RATIO, _MOST_RATIO = 2, 8
# The spare buffers' budget is this share of the most bytes in use during the last two windows.
_BUDGET_SHARE, _WINDOW_FRAMES, _LEAST_BUDGET_BYTES = 1.25, 256, 16 << 20


class OwnBuffer(Buffer):
    """Whoever has taken it may change it. An idle one is under the dispatcher's lock."""

    def __init__(self, region: MemoryRegion) -> None:
        super().__init__(region.size, [region.fileno()], False)
        self.region = region
        # The backend may close first, and the descriptor's number would then go to another file.
        self._stored = lending.keep_alive(region)
        self.is_reserved = False  # It lasts as long as the channel, unlike a spare.
        self.is_inherited = False  # A forked child has its frame, and may write to it.
        self.filled = 0  # the size of its last frame
        self.last_taken = 0
        self.frozen: lending.Frozen | None = None
        self._diversion: Diversion | None = None

    def has_arrays(self) -> bool:
        """For a frozen buffer, which has two pins of its own."""
        return lending.count_pins(self.region) > 2

    def divert(self) -> bool:
        """Keep writes to the writer's arrays from reaching the frame, if the kernel can."""
        if self._diversion is None:
            if host.is_dma_buf(self.descriptors[0]):
                return False
            self._diversion = Diversion(self._stored, self.descriptors[0])
        return self._diversion.begin()

    def thaw(self) -> None:
        """Let the writer change the memory again."""
        if self._diversion is not None:
            self._diversion.end()
        if self.frozen is not None:
            self.frozen.end()
            self.frozen = None

    def let_go(self) -> None:
        """With no GIL, a finaliser would wait for the thread that made the buffer to run."""
        self.thaw()
        lending.stop_keeping(self._stored)
        lending.try_to_free(self.region)


class Buffers(Attachment):
    """One writer's. A buffer that is freed is dropped after the lock, as a plugin then runs."""

    def __init__(
        self, backend: Backend, dispatcher: Dispatcher, links: ReaderLinks, is_sealed: bool
    ) -> None:
        self._backend, self._pool = backend, backends.pool_of(backend)
        self._dispatcher, self._links, self._is_sealed = dispatcher, links, is_sealed
        self.all: list[OwnBuffer] = []  # replaced, and never changed
        self.clears_tails = True
        """Whether only zeros follow a frame, so that its descriptor shows no earlier one."""
        self._usual_size = self._taken = 0
        self._peaks = [0, 0]  # of the spares' bytes in use, in the last window and this one

    def start(self, usual_size: int) -> None:
        """Exhaustion, or an unfit allocator, is reported when the channel is created."""
        self._usual_size = usual_size
        self._pool.attach(self)
        if not usual_size:
            self._new_buffer(_SMALLEST_BYTES)
        for _ in range(self._dispatcher.slots if usual_size else 0):
            buffer = self._new_buffer(usual_size)
            buffer.is_reserved = True
            self.all = [*self.all, buffer]

    def take(self, lease: Borrowing, size: int) -> OwnBuffer:
        with self._dispatcher.lock:
            buffer = self._find(size)
            if buffer is not None:
                lease.put_on(buffer)
        if buffer is None or not buffer.is_reserved:
            buffer = self._take_spare(lease, size, buffer)
        try:
            buffer.thaw()
            if lending.may_be_busy(buffer.region):
                lending.poll_commands(buffer.region)
            if buffer.filled > size and self.clears_tails:
                with buffer.region.subregion(size, buffer.filled - size).map("discard") as tail:
                    tail.fill(0)
        except BaseException:
            buffer.retire()
            raise
        buffer.filled = size
        return buffer

    def has_idle(self, size: int) -> bool:
        """Hold the lock."""
        return self._find(size, any_size=True) is not None

    def _find(self, size: int, any_size: bool = False) -> OwnBuffer | None:
        """The smallest idle buffer that fits."""
        best = None
        for buffer in self.all:
            fits = not buffer.uses and buffer.size >= size and not buffer.is_retired
            if fits and (best is None or buffer.size < best.size):
                if buffer.size == size:
                    return buffer
                best = buffer
        if best is None or any_size or best.size <= max(_USUAL_RATIO * size, _ALWAYS_FITS_BYTES):
            return best
        is_short = self._count_spare_bytes() + size > self._budget()
        return best if is_short and best.size <= _MOST_RATIO * size else None

    def _take_spare(self, lease: Borrowing, size: int, found: OwnBuffer | None) -> OwnBuffer:
        capacity = size if size and size == self._usual_size else _with_headroom(size)
        with self._dispatcher.lock:
            self._taken += 1
            if not self._taken % _WINDOW_FRAMES:
                self._peaks = [self._peaks[1], 0]
            others = [each for each in self.all if each.uses and each is not found]
            in_use = size + sum(each.filled for each in others if not each.is_reserved)
            self._peaks[1] = max(self._peaks[1], in_use)
        self.tidy(capacity if found is None else 0)
        buffer = found or self._grow(lease, size, capacity)
        buffer.last_taken = self._taken
        return buffer

    def _grow(self, lease: Borrowing, size: int, capacity: int) -> OwnBuffer:
        backends.require_backend(self._backend)
        try:
            buffer = self._new_buffer(capacity)
        except OutOfMemoryError:
            if not backends.could_allocate(self._backend, size):
                raise
            with self._dispatcher.lock:
                self._dispatcher.settle()
                if (found := self._find(size, any_size=True)) is not None:
                    lease.put_on(found)
                    return found
            self._free(self._idle)
            buffer = self._new_buffer(max(size, 1))
        with self._dispatcher.lock:
            self._dispatcher.require_open()
            lease.put_on(buffer)
            self.all = [*self.all, buffer]
        self._pool.plan_sweep()
        return buffer

    def _new_buffer(self, size: int) -> OwnBuffer:
        region = _shareable_region(self._backend, size)
        try:
            _seal(region.fileno(), self._is_sealed, self._backend.allocator_name)
            return OwnBuffer(region)
        except BaseException:
            region.free()
            raise

    def _budget(self) -> float:
        return max(_BUDGET_SHARE * max(self._peaks), _LEAST_BUDGET_BYTES)

    def _count_spare_bytes(self) -> int:
        return sum(buffer.size for buffer in self.all if not buffer.is_reserved)

    def _idle(self) -> list[OwnBuffer]:
        return [buffer for buffer in self.all if not buffer.uses]

    def _idle_spares(self) -> list[OwnBuffer]:
        return [buffer for buffer in self._idle() if not buffer.is_reserved]

    def tidy(self, wanted_bytes: int = 0) -> None:
        """Free the retired buffers, and the longest idle ones that the budget has no room for."""

        def choose() -> Iterable[OwnBuffer]:
            idle = [each for each in self._idle() if each.is_retired or not each.is_reserved]
            idle.sort(key=lambda buffer: (buffer.is_retired, -buffer.last_taken))
            excess = self._count_spare_bytes() + wanted_bytes - self._budget()
            most_idle = 2 * self._dispatcher.slots + 24  # Each has a descriptor.
            while idle and (idle[-1].is_retired or excess > 0 or len(idle) > most_idle):
                excess -= idle[-1].size
                yield idle.pop()

        if self._free(choose):
            backends.release_dropped(self._backend)

    def _free(self, choose: Callable[[], Iterable[OwnBuffer]]) -> bool:
        """Tell whether any was chosen. The caller may hold the backend's lock."""
        freed = self._dispatcher.try_with_lock(self._unlist, choose) or []
        for buffer in freed if HAS_NO_GIL else ():
            buffer.let_go()
        return bool(freed)

    def _unlist(self, choose: Callable[[], Iterable[OwnBuffer]]) -> list[OwnBuffer]:
        self._dispatcher.settle()
        freed = list(choose())
        if freed:
            self.all = [buffer for buffer in self.all if buffer not in freed]
        for buffer in freed:
            self._links.forget(buffer)
        return freed

    def sweep(self) -> bool:
        """Free the spares that have been idle since the pool's last sweep."""

        def choose() -> Iterable[OwnBuffer]:
            for buffer in self._idle_spares():
                if buffer.is_stale:
                    yield buffer
                buffer.is_stale = True

        if self._free(choose):
            self._pool.catch_up()
        return not all(buffer.is_reserved for buffer in self.all)

    def collect(self, wait: bool) -> bool:
        if wait:  # for `trim`, or at exhaustion
            self._free(self._idle_spares)
        return False

    def retire_lent(self) -> None:
        """At a fork. The child may go on using the frames that are in hand."""
        for buffer in self.all:
            if buffer.is_lent:
                buffer.is_inherited = True
                buffer.retire()

    def close(self) -> None:
        self.all = []
        self._pool.detach(self)


def _with_headroom(size: int) -> int:
    """Four sizes a doubling, so that frames whose size wanders find a buffer."""
    step = 1 << max(size.bit_length() - 3, 0)
    return max(size + -size % step, _SMALLEST_BYTES)


def _shareable_region(backend: Backend, size: int) -> MemoryRegion:
    """The allocator's memory if it has descriptors, or else a memfd of our own."""
    if not backends.gives_descriptors(backend):
        with seals.new_memfd(size) as descriptor:
            return import_arrival(backend, descriptor, size)
    region = backend.allocate(size)
    # Readers can see all of it, so an earlier owner's bytes must go.
    with region.map("discard") as contents:
        contents.fill(0)
    return region


def _seal(descriptor: int, seals_writing: bool, allocator: str) -> None:
    if not seals.forbid_shrinking(descriptor):
        raise SharingError(
            f"{allocator!r} gives descriptors that could be shrunk while in use. "
            "A channel needs dma-bufs, or memfds that take seals."
        )
    if seals_writing and not seals.forbid_writing(descriptor):
        raise SharingError(
            f"the kernel can't keep readers from writing to {allocator!r} memory. "
            "Use the 'memfd' allocator, or pass trust_readers=True."
        )
