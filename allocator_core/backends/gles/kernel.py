# cython: language_level=3, annotation_typing=False, infer_types=True, binding=False
"""Launches a compute shader."""

import functools
import itertools
import struct
from typing import Any

import cython

from allocator_core.backends.base import Backend
from allocator_core.backends.gles import glsl
from allocator_core.backends.gles.api import gl
from allocator_core.backends.gles.fences import Fence
from allocator_core.backends.gles.programs import Program
from allocator_core.backends.gles.signature import signatures
from allocator_core.backends.gles.storage import Range, whole_words
from allocator_core.backends.parameters import sort_arguments
from allocator_core.backends.work_size import work_sizes
from allocator_core.errors import format_bytes
from allocator_core.tensors.tensor import Tensor

if not cython.compiled:  # the .pxd imports these
    from allocator_core.backends.gles.context import Context
    from allocator_core.backends.gles.entry_points import calls
    from allocator_core.memory.region import MemoryRegion

_STORAGE = gl.GL_SHADER_STORAGE_BUFFER
_MOST_ITEMS_ON_AN_AXIS = 1 << 32
_MEMORY = (MemoryRegion, Tensor)


class Shader:
    """A built shader, which any number of kernels share."""

    def __init__(self, context: Context, code: str) -> None:
        self._context = context
        self._program = context.run(Program, context, code)
        self._program_in_parts: Program | None = None
        self.group = self._program.group
        self.signatures = signatures(self._program)

    def enqueue(self, groups: list[int], targets: list[Any], values: list[Any]) -> Fence:
        """Run with each value, a `Range` or a packed number, at its binding or uniform."""
        return self._context.run(self._dispatch, groups, targets, values)

    def _dispatch(self, groups: list[int], targets: list[Any], values: list[Any]) -> Fence:
        context = self._context
        most = context.most_groups
        fits = groups[0] <= most[0] and groups[1] <= most[1] and groups[2] <= most[2]
        if not fits and self._program_in_parts is None:
            self._program_in_parts = Program(context, glsl.in_parts(self._program.code, self.group))
        program = self._program if fits or not self._program_in_parts else self._program_in_parts
        calls.glUseProgram(program.name)
        for index, target in enumerate(targets):
            if type(target) is int:
                _bind(target, values[index])
            elif target in program.uniforms:
                program.uniforms[target].send(values[index])
        # A dispatch after a refused binding would run on the last launch's memory.
        context.check("take a kernel's arguments")
        if fits:
            _dispatch_groups(groups[0], groups[1], groups[2])
        else:
            _dispatch_in_parts(program, groups, most)
        context.check("launch a kernel")
        return context.fence()


def _bind(binding: int, view: Range | None) -> int:
    if view is None:
        gl.glBindBufferBase(_STORAGE, binding, 0)
    else:
        calls.glBindBufferRange(_STORAGE, binding, view[0], view[1], whole_words(view[2]))
    return 0


def _dispatch_groups(x: int, y: int, z: int) -> int:
    with cython.nogil:
        calls.glDispatchCompute(x, y, z)
    return 0


def _dispatch_in_parts(program: Program, groups: list[int], most: list[int]) -> None:
    for first in itertools.product(*map(range, (0, 0, 0), groups, most)):
        for name, value in ((glsl.FIRST_GROUP, first), (glsl.ALL_GROUPS, groups)):
            if name in program.uniforms:
                program.uniforms[name].send(struct.pack("=3I", *value))
        x, y, z = [min(most[axis], groups[axis] - first[axis]) for axis in range(3)]
        _dispatch_groups(x, y, z)


class Kernel:
    """Call it as `kernel(global_size, *args)`, from any thread. It returns once enqueued.

    Regions and tensors go to the storage blocks, by rising binding. Numbers go to the uniforms as
    they are declared, or by rising location if each has one. Declare inputs `readonly`: where
    memory is staged, what a kernel can't write is never copied back.
    """

    def __init__(self, backend: Backend, context: Context, shader: Shader, name: str) -> None:
        self.name = name
        self._submit = backend.submit
        self._context = context
        self._shader = shader

    def __call__(self, global_size: Any, *args: Any, local_size: Any = None) -> None:
        groups = self._count_groups(global_size, local_size)
        memory: list[Any] = []
        numbers: list[Any] = []
        for argument in args:
            (memory if isinstance(argument, _MEMORY) else numbers).append(argument)
        signature = self._shader.signatures.get((len(memory), len(numbers)))
        if signature is None:
            raise self._wrong_count(len(memory), len(numbers))
        values, regions, writes = sort_arguments(signature.parameters, memory + numbers)
        for region in regions:
            if region.size > self._context.largest_block:
                raise ValueError(
                    f"a shader can take at most {format_bytes(self._context.largest_block)} in "
                    f"one argument on this device, not {format_bytes(region.size)}. "
                    "Launch on its subregions in turn."
                )
        command = functools.partial(self._enqueue, groups, signature.targets, values[len(memory) :])
        self._submit(command, regions, writes)

    def _enqueue(
        self, groups: list[int], targets: list[Any], numbers: list[bytes], views: list[Range | None]
    ) -> Fence:
        return self._shader.enqueue(groups, targets, [*views, *numbers])

    def _count_groups(self, global_size: Any, local_size: Any) -> list[int]:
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
        return groups

    def _wrong_count(self, regions: int, numbers: int) -> TypeError:
        counts = max(self._shader.signatures)
        labels = ", ".join(each.label for each in self._shader.signatures[counts].parameters)
        return TypeError(
            f"{self.name} takes {counts[0]} regions and {counts[1]} numbers ({labels or 'none'}), "
            f"not {regions} and {numbers}"
        )
