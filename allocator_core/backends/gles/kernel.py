"""Launches a compute shader."""

import itertools
import struct
from typing import Any

from allocator_core.backends.base import Backend
from allocator_core.backends.gles import glsl
from allocator_core.backends.gles.commands import Command, Dispatch, Groups, Range, whole_words
from allocator_core.backends.gles.programs import Program
from allocator_core.backends.gles.signature import signatures
from allocator_core.backends.gles.timeline import GLTimeline
from allocator_core.backends.parameters import sort_arguments
from allocator_core.backends.work_sizes import work_sizes
from allocator_core.errors import format_bytes
from allocator_core.regions.region import MemoryRegion
from allocator_core.tensors.tensor import Tensor

_MOST_ITEMS_ON_AN_AXIS = 1 << 32


class Shader:
    """A built shader, which any number of kernels share."""

    def __init__(self, timeline: GLTimeline, code: str) -> None:
        self._timeline = timeline
        self.context = context = timeline.context
        self._program = context.run(Program, context, code)
        self._program_in_parts: Program | None = None
        self.group = self._program.group
        self.signatures = signatures(self._program)

    def enqueue(self, groups: Groups, targets: list[Any], values: list[Any]) -> Command:
        """Run with each value, a `Range` or a packed number, at its binding or uniform."""
        most = self.context.most_groups
        if groups[0] > most[0] or groups[1] > most[1] or groups[2] > most[2]:
            return self._enqueue_in_parts(groups, targets, values)
        return self._timeline.enqueue(*self._dispatch(self._program, groups, targets, values))

    def _dispatch(
        self, program: Program, groups: Groups, targets: list[Any], values: list[Any]
    ) -> tuple[Dispatch, list[int]]:
        """The command, and the buffers that it uses."""
        dispatch = Dispatch(program.name, groups)
        for target, value in zip(targets, values, strict=True):
            if type(target) is int:
                dispatch.bindings[target] = self._bound_range(value)
            elif target in program.uniforms:
                dispatch.uniforms.append((program.uniforms[target], value))
        return dispatch, [name for name, _, _ in dispatch.bindings.values()]

    def _bound_range(self, view: Range | None) -> Range:
        return (view[0], view[1], whole_words(view[2])) if view else self.context.placeholder

    def _enqueue_in_parts(self, groups: Groups, targets: list[Any], values: list[Any]) -> Command:
        context, timeline, most = self.context, self._timeline, self.context.most_groups
        if self._program_in_parts is None:
            code = glsl.in_parts(self._program.code, self.group)
            self._program_in_parts = context.run(Program, context, code)
        for first in itertools.product(*map(range, (0, 0, 0), groups, most)):
            x, y, z = [min(most[axis], groups[axis] - first[axis]) for axis in range(3)]
            part, buffers = self._dispatch(
                self._program_in_parts,
                (x, y, z),
                [*targets, glsl.FIRST_GROUP, glsl.ALL_GROUPS],
                [*values, struct.pack("=3I", *first), struct.pack("=3I", *groups)],
            )
            timeline.require(timeline.push(part, buffers))
        return timeline.enqueue(Command())


class Kernel:
    """Call it as `kernel(global_size, *args)`, from any thread. It returns once enqueued.

    Regions and tensors go to the storage blocks, by rising binding. Numbers go to the uniforms as
    they are declared, or by rising location if each has one. Declare inputs `readonly`: where
    memory is staged, what a kernel can't write is never copied back.
    """

    def __init__(self, backend: Backend, shader: Shader, name: str) -> None:
        self.name = name
        self._backend = backend
        self._shader = shader

    def __call__(self, global_size: Any, *args: Any, local_size: Any = None) -> None:
        groups = self._count_groups(global_size, local_size)
        memory: list[Any] = []
        numbers: list[Any] = []
        for argument in args:
            is_memory = issubclass(type(argument), (MemoryRegion, Tensor))
            (memory if is_memory else numbers).append(argument)
        signature = self._shader.signatures.get((len(memory), len(numbers)))
        if signature is None:
            raise self._wrong_count(len(memory), len(numbers))
        parameters, targets = signature
        values, regions, writes = sort_arguments(parameters, memory + numbers)
        largest = self._shader.context.largest_block
        for region in regions:
            if region.size > largest:
                raise ValueError(
                    f"a shader can take at most {format_bytes(largest)} in one argument on this "
                    f"device, not {format_bytes(region.size)}. Launch on its subregions in turn."
                )

        def launch(views: list[Range | None]) -> Command:
            return self._shader.enqueue(groups, targets, views + values[len(views) :])

        self._backend.submit(launch, regions, writes)

    def _count_groups(self, global_size: Any, local_size: Any) -> Groups:
        items, asked = work_sizes(global_size, local_size)
        group = self._shader.group
        if asked is not None and (*asked, 1, 1)[:3] != group:
            raise ValueError(f"the shader fixes its group size at {group}: leave local_size out")
        groups = []
        for axis in range(3):
            count = items[axis] if axis < len(items) else 1
            width = group[axis]
            if count % width:
                raise ValueError(
                    f"global_size {items} counts work items, and must divide by the shader's "
                    f"group size {group} on every axis. Round it up, and skip the extra items."
                )
            if count > _MOST_ITEMS_ON_AN_AXIS:
                raise ValueError(f"GLSL counts at most 2**32 items on an axis, not {count}")
            groups.append(count // width)
        return groups[0], groups[1], groups[2]

    def _wrong_count(self, regions: int, numbers: int) -> TypeError:
        counts = max(self._shader.signatures)
        labels = ", ".join(each.label for each in self._shader.signatures[counts].parameters)
        return TypeError(
            f"{self.name} takes {counts[0]} regions and {counts[1]} numbers ({labels or 'none'}), "
            f"not {regions} and {numbers}"
        )
