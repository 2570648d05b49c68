"""What happens at a miss: reuse what there is, grow, or say why neither works."""

import functools
import weakref
from collections.abc import Callable, Iterator

from allocator_core.contract import MemorySource
from allocator_core.errors import OutOfMemoryError, format_bytes
from allocator_core.pool.giving_back import GivingBack
from allocator_core.pool.memory import Memory, Wrapper
from allocator_core.pool.policy import Policy
from allocator_core.pool.slabs import Request, Slab
from allocator_core.pool.upstream import Upstream
from allocator_core.system.file_mappings import lies_on_disk
from allocator_core.system.garbage import collect_until
from allocator_core.system.host import PAGE, gets_huge_pages, locks_new_pages
from allocator_core.system.interrupts import uninterrupted
from allocator_core.system.unraisable import call_unraisably, report_unraisable
from allocator_core.system.waiting import wait_until

# Two pools that both run out may each hold the lock that the other asks for.
_OTHER_POOL_PATIENCE_SECONDS = 0.2
# The kernel charges whole pages for a descriptor. Under a limit, the first so many count only their
# size, so that a limit of some frames holds that many.
_MANY_SLABS = (2 << 20) // PAGE


class _Refused(Exception):
    """No slab was to be had. The text is the plugin's reason, and is empty for the limit."""


class Supply:
    """Callers hold the pool's lock."""

    def __init__(
        self,
        policy: Policy,
        upstream: Upstream,
        giving_back: GivingBack,
        reclaim: Callable[[bool], object],
    ) -> None:
        self._policy, self._settings, self._upstream = policy, policy.settings, upstream
        self._giving_back, self._reclaim = giving_back, reclaim
        self._lock = giving_back.progress.lock
        self._slabs, self._cache = giving_back.slabs, giving_back.slabs.cache
        self._limit = self._settings.most_bytes
        self._may_purge = upstream.can_purge and self._settings.divisible
        upstream.plugin.supplies.append(weakref.ref(self, upstream.plugin.supplies.remove))

    def serve(self, request: Request) -> None:
        """Fill `request`, unless the pool is closed meanwhile. Raises `OutOfMemoryError`."""
        if request.take_free():
            return
        refusal = self._grow(request, frugally=False)
        if refusal is None:
            return
        self._cache.set_bounds(fills_small_slabs=True)
        for _ in self._ways_to_free_memory(request):
            self._reclaim(True)
            if self._cache.closed or request.take_free():
                return
            self._giving_back.give_back_all(True)
            refusal = self._grow(request, frugally=True)
            if refusal is None or request.take_anywhere():
                self._cache.note_peak()
                return
        raise self.exhausted(request.asked, refusal)

    def _ways_to_free_memory(self, request: Request) -> Iterator[None]:
        """Ever more costly ways to free memory. The request is tried again at each `yield`."""
        yield
        for other in self._other_supplies():
            call_unraisably(other._trim_for_other_pool)
        yield
        # A collection stops once it has freed enough bytes, which may not yet lie together.
        while self._collect(request):
            yield
        yield

    def _collect(self, request: Request) -> object:
        """Collect garbage, and tell whether that freed as many bytes as the request has."""
        target = self._cache.read()["used_bytes"] - max(request.size, 1)
        collect = functools.partial(
            collect_until, lambda: self._cache.read()["used_bytes"] <= target
        )
        return collect() if request.is_nested else self._lock.call_without(collect)

    def _grow(self, request: Request, frugally: bool) -> str | None:
        """Reserve more, for `request`. Or else say what refused."""
        with uninterrupted:
            if self._may_purge:  # Asked only now, since the backend may have to try its driver.
                self._may_purge = False
                self._policy.set_purging(not request.owner.pins_memory())
            try:
                if request.piece_size:
                    self._add_piece(request)
                elif not (self._policy.purges and self._commit(request)):
                    self._add_slab(request, frugally)
            except _Refused as refusal:
                return str(refusal)
            if self._policy.purges:
                # The new pages are untouched, so purging old ones now keeps the resident peak down.
                self._giving_back.purge_to_budget()
            self._cache.note_peak()
        return None

    def _commit(self, request: Request) -> bool:
        """Use pages that were purged."""
        if request.take_purged():
            return True
        needed = request.size + request.alignment + PAGE
        excess = self._cache.reserved_bytes + needed - self._limit
        return self._giving_back.shrink(excess) > 0 and request.take_purged()

    def _add_slab(self, request: Request, frugally: bool) -> None:
        settings, size = self._settings, max(request.size, 1)
        padding = 0
        if settings.by_descriptor and settings.pooled and len(self._slabs.members) >= _MANY_SLABS:
            size += -size % PAGE
        if settings.margin:
            padding = max(request.alignment, settings.margin) + settings.margin
        elif self._upstream.source == MemorySource.Malloc:
            padding = max(0, request.alignment - PAGE)
        least = size + padding
        if least > settings.largest and settings.limit is None:
            raise _Refused("the alignment needs too much padding")
        if self._policy.purges and settings.limit is not None:
            self._cache.set_attention(True)  # Hits would commit pages, and take the room for this.
        if self._policy.purges and not request.is_small and self._add_arena(request):
            return
        wanted = (
            least if frugally else self._make_room(request, self._policy.rounded(size) + padding)
        )
        if self._policy.adapt_spread(request.size) and request.take_free():
            return
        room = self._limit - self._cache.reserved_bytes
        if least > room:
            raise _Refused("")
        wanted += -wanted % self._upstream.granule
        wanted = min(wanted, room, max(least, settings.largest))
        self._enter(request, *self._get(request, least, wanted))

    def _add_piece(self, request: Request) -> None:
        room = (self._limit - self._cache.reserved_bytes) & -self._upstream.granule
        if request.size > room:
            raise _Refused("")
        self._enter(request, *self._get(request, request.size, min(request.piece_size, room)))

    def _make_room(self, request: Request, needed: int) -> int:
        """Choose the next slab's size, and give back idle slabs that it would make redundant."""
        if not self._settings.divisible:
            self._giving_back.shrink(self._cache.reserved_bytes + needed - self._limit)
            return needed
        wanted = self._policy.slab_size(needed, request.is_small)
        if self._policy.purges:
            return wanted
        self._policy.adapt_to_scarcity(needed)
        evicted = self._giving_back.shrink(self._cache.over_budget(request.size) + wanted)
        self._policy.note_eviction(evicted, request.size)
        room = -self._cache.over_budget(request.size)
        return self._policy.slab_size(needed, request.is_small, room)

    def _add_arena(self, request: Request) -> bool:
        """A large slab that starts out purged. False where only one of the exact size will do."""
        least = request.size + max(0, request.alignment - self._settings.unit)
        least += -least % PAGE
        if least > min(self._limit - self._cache.reserved_bytes, self._settings.largest):
            return False
        if locks_new_pages():  # All of an arena would be resident.
            self._policy.set_purging(False)
            return False
        self._giving_back.evict(0)
        memory, wrapper = self._get(request, least, self._policy.arena_size(least), PAGE)
        purged = is_huge = False
        try:
            if wrapper.purgeable:
                start = memory.host.address
                # Reading ahead looks like a huge page, and on disk each would take 2 MiB of space.
                is_huge = not lies_on_disk(start) and gets_huge_pages(start, memory.size)
                purged = self._upstream.plugin.purge(memory.handle, 0, memory.size)
        except Exception as error:
            report_unraisable(error)
        finally:
            if not purged:  # No command has used it, so the driver lets go at once.
                call_unraisably(wrapper.release)
                wait_until(wrapper.is_released, 1.0)
                memory.release()
        if purged:
            self._enter(request, memory, wrapper, is_arena=True, is_huge=is_huge)
        else:
            self._policy.set_purging(False)
        return purged

    def _get(
        self, request: Request, least: int, wanted: int, alignment: int = 1
    ) -> tuple[Memory, Wrapper]:
        """Get and wrap a slab of `wanted` bytes, or after each refusal less, down to `least`."""
        owner = request.owner
        while True:
            memory = None
            try:
                memory = self._upstream.acquire(wanted, max(alignment, request.alignment))
                return memory, owner._wrap_slab(memory)
            except BaseException as error:
                if memory is not None:
                    memory.release()
                if not owner.is_exhaustion(error):
                    raise
                self._policy.ceiling.note_refusal(self._cache.reserved_bytes + wanted)
                if wanted <= least + -least % self._upstream.granule:
                    raise _Refused(str(error) or type(error).__name__) from None
            wanted = max(least, wanted // 2 // least * least)
            wanted += -wanted % self._upstream.granule

    def _enter(
        self,
        request: Request,
        memory: Memory,
        wrapper: Wrapper,
        is_arena: bool = False,
        is_huge: bool = False,
    ) -> None:
        purgeable = self._policy.purges and wrapper.purgeable
        slab = Slab(
            memory,
            wrapper,
            admission=self._policy.admission(memory.size, request.is_small, purgeable),
            is_small=request.is_small,
            divisible=self._settings.divisible and not request.piece_size,
            purgeable=purgeable,
            has_huge_pages=is_huge,
            reusable=self._settings.pooled,
        )
        self._slabs.add(slab, request, 0 if request.piece_size else self._settings.margin, is_arena)
        if not request.piece_size:
            self._policy.note_slab(slab, self._policy.rounded(request.size))
        for attachment in self._giving_back.attachments[:]:
            attachment.slab_added(slab)

    def _other_supplies(self) -> list["Supply"]:
        """The supplies of the other pools on the same plugin."""
        everyone = [alive() for alive in self._upstream.plugin.supplies[:]]
        return [each for each in everyone if each is not None and each is not self]

    def _trim_for_other_pool(self) -> None:
        """Give back all that is idle, as the plugin has refused another of its pools."""
        if not self._lock.is_mine():
            wait_until(lambda: self._lock.call_if_free(self._trim), _OTHER_POOL_PATIENCE_SECONDS)

    def _trim(self) -> None:
        if not self._cache.closed:
            self._reclaim(True)
            self._giving_back.give_back_all(True)

    def refuse_impossible(self, size: int) -> None:
        if self._settings.limit is not None and size > self._settings.limit:
            raise self.exhausted(size, "")
        if size > self._settings.largest and size > self._settings.read_largest():
            where = "on this machine and device"
            if self._settings.largest == self._upstream.capacity:
                where = "by its capacity"
            raise OutOfMemoryError(
                f"cannot allocate {format_bytes(size)} from {self._upstream.name!r}: one region "
                f"can have at most {format_bytes(self._settings.largest)} {where}."
            )

    def exhausted(self, size: int, refusal: str) -> OutOfMemoryError:
        figures = self._cache.read()
        live, count = figures["live_bytes"], figures["live_blocks"]
        reserved = figures["reserved_bytes"]
        if refusal or self._settings.limit is None:
            obstacle, advice = f"no more was to be had ({refusal})", "Free regions."
            held = reserved + sum(other._cache.reserved_bytes for other in self._other_supplies())
            room = (self._upstream.capacity or figures["peak_reserved_bytes"]) - held
        else:
            obstacle = f"the limit is {format_bytes(self._limit)}"
            advice, room = "Free regions or raise limit=.", self._limit - reserved
        if self._settings.divisible:
            room += reserved - figures["used_bytes"]
        if 0 < size <= room and not self._settings.by_descriptor and not self._settings.margin:
            advice = (
                f"The cause is fragmentation: {format_bytes(room)} is unused, but in pieces that "
                f"are too small. {advice}"
            )
        return OutOfMemoryError(
            f"cannot allocate {format_bytes(size)} from {self._upstream.name!r}: "
            f"{format_bytes(live)} is live in {count} region{'' if count == 1 else 's'} "
            f"({format_bytes(reserved)} reserved) and {obstacle}. {advice}"
        )
