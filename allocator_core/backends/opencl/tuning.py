"""Chooses local work sizes, from a file or by timing a launch on scratch copies."""

import functools
import hashlib
import itertools
import math
import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pyopencl as cl

from allocator_core.backends.opencl import tuning_file
from allocator_core.backends.opencl.device_copy import DeviceCopy
from allocator_core.backends.opencl.programs import Programs
from allocator_core.backends.opencl.pyopencl_internals import kernel_of, set_argument
from allocator_core.backends.opencl.queue_watch import private_queue
from allocator_core.backends.opencl.queues import Queues
from allocator_core.backends.opencl.source_text import is_tunable
from allocator_core.backends.opencl.tuning_file import LEVELS, Choice, Launch
from allocator_core.errors import AllocatorError

Size = tuple[int, ...]

_RAPID_TOTALS = (32, 128, 256, 512)
_RUNS = 3
# A smaller gain over the driver's choice is as likely to be noise.
_WORTHWHILE = 0.97


class Tuner:
    """The choices for one device."""

    def __init__(self, device: cl.Device, level: str, file: str | os.PathLike[str] | None) -> None:
        if level not in LEVELS:
            raise ValueError(f"tuning must be one of {', '.join(map(repr, LEVELS))}, not {level!r}")
        if not isinstance(file, str | os.PathLike | None):
            raise TypeError(f"tuning_file must be a path, not {file!r}")
        self._device = device
        self._stamp = device.name, f"{device.platform.name} {device.driver_version}"
        self._level = level
        self._path = None if file is None else Path(file).expanduser().resolve()
        self._choices = {} if self._path is None else tuning_file.read(self._path)
        if self._path is not None:
            if level != "none":
                self._path.parent.mkdir(parents=True, exist_ok=True)
            elif not self._path.exists():
                _warn(f"the tuning file {str(self._path)!r} doesn't exist, so nothing is tuned.")

    def chooser(
        self, queues: Queues, source: str, program: cl.Program, name: str
    ) -> Callable[[Size, list[Any]], Size | None] | None:
        """What picks a kernel's local size from its global size and its arguments, if anything."""
        if (self._level == "none" and not self._choices) or not is_tunable(source):
            return None
        digest = hashlib.sha256(source.encode()).hexdigest()[:16]
        launch = Launch(*self._stamp, name, digest, ())
        return functools.partial(self._choose, queues, kernel_of(program, name), launch, {})

    def _choose(
        self,
        queues: Queues,
        kernel: cl.Kernel,
        launch: Launch,
        chosen: dict[Size, Size | None],
        items: Size,
        arguments: list[Any],
    ) -> Size | None:
        if items in chosen:
            return chosen[items]
        launch = launch._replace(global_size=items)
        choice = self._choices.get(launch)
        if self._level != "none" and not (choice and choice.is_as_thorough_as(self._level)):
            choice = self._tune(queues, kernel, launch, arguments) or choice
        if choice is None and self._level == "none":
            return None
        group = choice.local_size if choice else None
        chosen[items] = group if group and fits(group, kernel, self._device) else None
        return chosen[items]

    def _tune(
        self, queues: Queues, kernel: cl.Kernel, launch: Launch, arguments: list[Any]
    ) -> Choice | None:
        groups = candidates(self._level, launch.global_size, kernel, self._device)
        queues.wait_for(queues.enqueue_marker(queues.take_prerequisites()))
        try:
            times = _time_trials(queues, kernel, launch.global_size, arguments, [None, *groups])
        except cl.Error as error:
            _warn(f"{launch.kernel} runs untuned, as its trial on scratch copies failed: {error}")
            return None
        times[None] *= _WORTHWHILE
        choice = self._choices[launch] = Choice(min(times, key=times.__getitem__), self._level)
        if self._path is not None:
            try:
                tuning_file.add(self._path, launch, choice)
            except (AllocatorError, OSError) as error:
                _warn(f"the tuning of {launch.kernel} was not saved: {error}")
        return choice


def fits(group: Size, kernel: cl.Kernel, device: cl.Device) -> bool:
    most: int = kernel.get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, device)
    axes = zip(group, device.max_work_item_sizes, strict=False)
    return math.prod(group) <= most and all(count <= bound for count, bound in axes)


def candidates(level: str, items: Size, kernel: cl.Kernel, device: cl.Device) -> list[Size]:
    """Local sizes that divide `items`. Each level's include those of the level below."""
    divisors = [
        [count for count in range(1, min(length, bound) + 1) if length % count == 0]
        for length, bound in zip(items, device.max_work_item_sizes, strict=False)
    ]
    groups = [group for group in itertools.product(*divisors) if fits(group, kernel, device)]
    if level == "exhaustive":
        return groups
    shapes = [(total, total) for total in _RAPID_TOTALS]
    if level == "normal":
        shapes += [(16 << power, width) for power in range(7) for width in (4, 16, 64, 1024)]
    return list(dict.fromkeys(_nearest(groups, total, width) for total, width in shapes))


def _nearest(groups: list[Size], total: int, width: int) -> Size:
    """The group nearest to `total` work items, and then to `width` of them on the first axis."""
    return min(
        groups, key=lambda g: (abs(math.log(math.prod(g) / total)), abs(math.log(g[0] / width)))
    )


def _time_trials(
    queues: Queues, kernel: cl.Kernel, items: Size, arguments: list[Any], groups: list[Size | None]
) -> dict[Size | None, float]:
    """The best time for each local size. The arguments' own buffers are only read."""
    context = queues.context
    queue = private_queue(context, queues.device, profiling=True)
    copier = DeviceCopy(queues.device, Programs(context, queues.device))
    scratch: dict[cl.Buffer, cl.Buffer] = {}
    for index, argument in enumerate(arguments):
        if isinstance(argument, cl.Buffer):
            if argument not in scratch:
                scratch[argument] = cl.Buffer(context, cl.mem_flags.READ_WRITE, argument.size)
            argument = scratch[argument]
        set_argument(kernel, index, argument)

    def run(group: Size | None) -> float:
        # On its own output a kernel might run for another time, or index out of bounds.
        for original, copy in scratch.items():
            copier.enqueue(queue, (copy, 0), (original, 0), original.size)
        event = cl.enqueue_nd_range_kernel(queue, kernel, items, group)
        event.wait()
        return event.profile.end - event.profile.start

    try:
        rounds = [[run(group) for group in groups] for _ in range(_RUNS)]
    finally:
        queue.finish()
    return dict(zip(groups, map(min, *rounds), strict=True))


def _warn(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)
