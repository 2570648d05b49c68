"""Calls an allocator with no pool in between, and checks each answer before anything uses it."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from allocator_core.backends.base import Backend
from allocator_core.contract import Handle
from allocator_core.discovery import describe
from allocator_core.errors import format_bytes
from allocator_core.system.host import PAGE
from allocator_core.testing import process, sources
from allocator_core.testing.subject import Subject
from allocator_core.testing.verdict import Violation


class Block(NamedTuple):
    handle: Handle
    size: int
    address: int | None


class Caller:
    def __init__(self, backend: Backend) -> None:
        self.allocator = backend.allocator
        self.kind = sources.kind_of(self.allocator.GetMemorySourceType())
        self.live: list[Block] = []
        self._is_exhaustion = backend.is_exhaustion

    def take(
        self, size: int, *limits: process.Limit, alignment: int = PAGE, any_error: bool = False
    ) -> Block | None:
        """A block, or None if the allocator reports exhaustion, or with `any_error` just raises."""
        size = self.kind.request(size)
        try:
            with process.under(*limits):
                handle = self.allocator.allocate(size, alignment)
        except Exception as error:
            if any_error or self._is_exhaustion(error):
                return None
            raise Violation(
                f"a request for {format_bytes(size)} gave {describe(error)}. Running out must "
                "raise MemoryError, ENOMEM, ENOSPC, EMFILE or an OpenCL allocation failure"
            ) from error
        self.kind.verify(handle, size)
        block = Block(handle, size, self.kind.address(handle))
        if block.address is not None:
            if block.address % (alignment or 1):
                raise Violation(f"address {block.address:#x} is not aligned to {alignment}")
            self.refuse_overlap(block, "allocate handed out memory that is in use")
        self.live.append(block)
        return block

    def require(self, size: int, alignment: int = PAGE) -> Block:
        block = self.take(size, alignment=alignment)
        if block is None:
            held = format_bytes(sum(each.size for each in self.live))
            raise Violation(f"allocate refused {format_bytes(size)} with {held} in use")
        return block

    def refuse_overlap(self, block: Block, fault: str) -> None:
        start = block.address or 0
        for other in self.live:
            if other.address and -block.size < start - other.address < other.size:
                raise Violation(
                    f"{fault}: {block.size} bytes at {start:#x} overlap {other.size} at "
                    f"{other.address:#x}"
                )

    def free_all(self) -> None:
        while self.live:
            try:
                self.allocator.free(self.live.pop().handle)
            except Exception as error:
                raise Violation(f"freeing raised {describe(error)}") from error


@contextlib.contextmanager
def calling(subject: Subject) -> Iterator[Caller]:
    """A caller of a new instance, which has made what it makes at its first call."""
    with subject.open() as backend:
        caller = Caller(backend)
        caller.require(PAGE)
        caller.free_all()
        try:
            yield caller
        except BaseException:
            with contextlib.suppress(Violation):
                caller.free_all()
            raise
        caller.free_all()
