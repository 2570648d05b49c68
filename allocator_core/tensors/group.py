"""Tensors that share one allocation, because they are not all in use at once."""

from collections.abc import Callable, Hashable
from typing import Generic, Protocol, SupportsIndex, TypeVar

from numpy.typing import DTypeLike

from allocator_core.regions.region import MemoryRegion
from allocator_core.system.waiting import Lock
from allocator_core.tensors.geometry import ShapeLike
from allocator_core.tensors.info import DataType, TensorInfo, info_from
from allocator_core.tensors.tensor import Tensor


class _Layout(Protocol):
    @property
    def offsets(self) -> list[int]: ...
    @property
    def size(self) -> int: ...


_Plan = TypeVar("_Plan", bound=_Layout, covariant=True)


class _Planner(Protocol[_Plan]):
    def checked_steps(self, lower: object, upper: object) -> tuple[int, int]: ...
    def plan(self, lifetimes: list[tuple[int, int, int]]) -> _Plan: ...


class MemoryGroup(Generic[_Plan]):
    """Collects tensors and their lifetimes. `backend.memory_group()` makes one.

    Give the lifetimes as steps, with `declare`, or by the order of calls to `manage` and `end`.
    Outside its lifetime a tensor's bytes belong to others, and its contents are unspecified.
    """

    def __init__(
        self, allocate: Callable[[int], MemoryRegion], planner: _Planner[_Plan], lock: Lock
    ) -> None:
        self._allocate = allocate
        self._planner = planner
        self._lock = lock  # guards the rest, and is never held while a strategy runs
        self._infos: dict[Hashable, TensorInfo] = {}
        self._lower: dict[Hashable, int] = {}
        self._upper: dict[Hashable, int] = {}
        self._is_managed = False
        self._planned: tuple[dict[Hashable, TensorInfo], _Plan] | None = None

    def declare(
        self,
        name: Hashable,
        shape: ShapeLike | TensorInfo,
        dtype: DataType | DTypeLike | None = None,
        *,
        lifetime: tuple[SupportsIndex, SupportsIndex],
    ) -> None:
        """Add a tensor that is in use over the half-open steps `lifetime = (lower, upper)`."""
        info = info_from(shape, dtype)
        try:
            first, last = lifetime
        except (TypeError, ValueError) as error:
            raise type(error)(f"lifetime must be (lower, upper), not {lifetime!r}") from None
        lower, upper = self._planner.checked_steps(first, last)
        with self._lock:
            self._add(name, info, lower, is_managed=False)
            self._upper[name] = upper

    def manage(
        self,
        name: Hashable,
        shape: ShapeLike | TensorInfo,
        dtype: DataType | DTypeLike | None = None,
    ) -> None:
        """Add a tensor that is in use from now until `end(name)`, or to the last if never ended."""
        info = info_from(shape, dtype)
        with self._lock:
            self._add(name, info, len(self._infos), is_managed=True)

    def end(self, name: Hashable) -> None:
        """End a managed tensor's life: those managed from now on may take its bytes."""
        with self._lock:
            if name not in self._infos:
                raise ValueError(f"the group has no tensor named {name!r}")
            if name in self._upper:
                raise ValueError(f"the lifetime of {name!r} already has its end")
            self._upper[name] = len(self._infos)

    @property
    def plan(self) -> _Plan:
        """The `Plan` of the tensors so far, with offsets in the order that they were added."""
        return self._infos_and_plan()[1]

    def allocate(self) -> dict[Hashable, Tensor]:
        """The tensors by name, on one new allocation that lasts until the last of them is freed."""
        infos, plan = self._infos_and_plan()
        # A tensor that spanned the whole allocation could export its descriptor.
        largest = max((info.nbytes for info in infos.values()), default=0)
        region = self._allocate(max(plan.size, largest + 1))
        try:
            return {
                name: Tensor(info, region.subregion(offset, info.nbytes))
                for (name, info), offset in zip(infos.items(), plan.offsets, strict=True)
            }
        finally:
            region.free()

    def _infos_and_plan(self) -> tuple[dict[Hashable, TensorInfo], _Plan]:
        with self._lock:
            if self._planned is not None:
                return self._planned
            infos = self._infos.copy()
            lifetimes = [
                (self._lower[name], self._upper.get(name, len(infos)), info.nbytes)
                for name, info in infos.items()
            ]
        planned = infos, self._planner.plan(lifetimes)
        with self._lock:
            if len(self._infos) == len(infos):
                planned = self._planned = self._planned or planned
        return planned

    def _add(self, name: Hashable, info: TensorInfo, lower: int, *, is_managed: bool) -> None:
        if name in self._infos:
            raise ValueError(f"the group already has a tensor named {name!r}")
        if self._infos and is_managed != self._is_managed:
            raise ValueError("declare and manage count steps differently: use one in a group")
        self._infos[name] = info
        self._lower[name] = lower
        self._is_managed = is_managed
        self._planned = None
