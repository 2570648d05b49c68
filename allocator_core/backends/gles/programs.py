"""Compiles a compute shader, and asks the driver what it takes."""

import collections
import ctypes
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from allocator_core.backends.gles.api import gl, integers
from allocator_core.backends.gles.context import Context
from allocator_core.errors import KernelError

_LONGEST_TEXT = 1 << 14


class Block(NamedTuple):
    name: str
    binding: int
    scalars: set[str | None]
    """The `struct` code of each member's components, or None for an extension's type."""


class Uniform(NamedTuple):
    location: int
    length: int
    type_name: str
    code: str
    """Of one component, for `struct`."""
    components: int
    set: Callable[[bytes], None]


@functools.cache
def _uniform_types() -> dict[int, tuple[str, str, int, str]]:
    """For each GL type: its GLSL name, its component, how many of them, and its setter."""
    types = {}
    for constant, scalar, prefix, code, suffix in (
        ("FLOAT", "float", "", "f", "f"),
        ("INT", "int", "i", "i", "i"),
        ("UNSIGNED_INT", "uint", "u", "I", "ui"),
        ("BOOL", "bool", "b", "i", "i"),
    ):
        types[getattr(gl, f"GL_{constant}")] = scalar, code, 1, f"glUniform1{suffix}v"
        for count in (2, 3, 4):
            vector = f"{prefix}vec{count}", code, count, f"glUniform{count}{suffix}v"
            types[getattr(gl, f"GL_{constant}_VEC{count}")] = vector
    for columns in (2, 3, 4):
        for rows in (2, 3, 4):
            shape = f"{columns}" if columns == rows else f"{columns}x{rows}"
            matrix = f"mat{shape}", "f", columns * rows, f"glUniformMatrix{shape}fv"
            types[getattr(gl, f"GL_FLOAT_MAT{shape}")] = matrix
    return types


class Program:
    """Made inside `Context.run`. `blocks` and `uniforms` hold those that the shader uses."""

    def __init__(self, context: Context, code: str) -> None:
        self.code = code
        self.name = context.create_program(self)
        self._link()
        group = integers(0, 0, 0)
        gl.glGetProgramiv(self.name, gl.GL_COMPUTE_WORK_GROUP_SIZE, group)
        self.group: tuple[int, ...] = tuple(group)
        scalars = self._scalars_by_block()
        blocks = self._resources(gl.GL_SHADER_STORAGE_BLOCK, gl.GL_BUFFER_BINDING)
        self.blocks = [
            Block(name.partition("[")[0], binding, scalars[index])
            for index, (name, binding) in enumerate(blocks)
        ]
        properties = gl.GL_LOCATION, gl.GL_TYPE, gl.GL_ARRAY_SIZE
        self.uniforms = {
            name.removesuffix("[0]"): _uniform(name.removesuffix("[0]"), *values)
            for name, *values in self._resources(gl.GL_UNIFORM, *properties)
        }

    def _scalars_by_block(self) -> dict[int, set[str | None]]:
        """The driver sees through macros and structs."""
        scalars, known = collections.defaultdict(set), _uniform_types()
        for _, index, kind in self._resources(gl.GL_BUFFER_VARIABLE, gl.GL_BLOCK_INDEX, gl.GL_TYPE):
            scalars[index].add(known[kind][1] if kind in known else None)
        return scalars

    def _link(self) -> None:
        shader = gl.glCreateShader(gl.GL_COMPUTE_SHADER)
        try:
            text = self.code.encode(errors="replace")
            gl.glShaderSource(shader, 1, (ctypes.c_char_p * 1)(text), integers(len(text)))
            gl.glCompileShader(shader)
            _require(shader, gl.glGetShaderiv, gl.GL_COMPILE_STATUS, gl.glGetShaderInfoLog)
            gl.glAttachShader(self.name, shader)
            gl.glLinkProgram(self.name)
            _require(self.name, gl.glGetProgramiv, gl.GL_LINK_STATUS, gl.glGetProgramInfoLog)
        finally:
            gl.glDeleteShader(shader)

    def _resources(self, interface: int, *properties: int) -> list[tuple[Any, ...]]:
        """The name of each active one, and the values of `properties`."""
        count, name = integers(0), ctypes.create_string_buffer(_LONGEST_TEXT)
        gl.glGetProgramInterfaceiv(self.name, interface, gl.GL_ACTIVE_RESOURCES, count)
        found = []
        for index in range(count[0]):
            asked, values = integers(*properties), integers(*properties)
            gl.glGetProgramResourceName(self.name, interface, index, len(name), None, name)
            gl.glGetProgramResourceiv(
                self.name, interface, index, len(asked), asked, len(values), None, values
            )
            found.append((name.value.decode(), *values))
        return found


def _require(name: int, query: Any, step: int, read_log: Any) -> None:
    succeeded = integers(0)
    query(name, step, succeeded)
    if not succeeded[0]:
        log = ctypes.create_string_buffer(_LONGEST_TEXT)
        read_log(name, len(log), None, log)
        raise KernelError(f"the shader failed to build:\n{log.value.decode(errors='replace')}")


def _uniform(name: str, location: int, kind: int, length: int) -> Uniform:
    if location < 0 or kind not in _uniform_types() or not name.isidentifier():
        raise KernelError(
            f"uniform {name!r} can't be passed: a kernel takes storage blocks, and numbers, "
            "vectors, matrices or arrays of those outside any struct or block."
        )
    type_name, code, components, setter = _uniform_types()[kind]
    transposed = [False] if "Matrix" in setter else []
    set_values = functools.partial(getattr(gl, setter), location, length, *transposed)
    return Uniform(location, length, type_name, code, components, set_values)
