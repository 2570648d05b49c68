"""Puts a shader's storage blocks and uniforms in the order in which a launch passes them.

A compiler removes those that are unused, and numbers the rest as it likes. So the order comes from
the source, and a launch means the same on every driver.
"""

import struct
from typing import Any, NamedTuple

import numpy as np

from allocator_core.backends.gles import glsl
from allocator_core.backends.gles.programs import Block, Program, Uniform
from allocator_core.backends.parameters import Parameter
from allocator_core.errors import KernelError


class Signature(NamedTuple):
    """Parameters, and for each its binding or its uniform's name: None where it is unused."""

    parameters: list[Parameter]
    targets: list[Any]


class _Unused(Parameter):
    def pack(self, value: Any) -> bytes:
        return b""


def signatures(program: Program) -> dict[tuple[int, int], Signature]:
    """By the number of regions and of other arguments."""
    blocks, uniforms = glsl.declarations(program.code)
    found = {}
    for memory in _readings(program, _bindings(program, blocks)):
        for numbers in _readings(program, _uniforms(program, uniforms)):
            both = memory + numbers
            found[len(memory), len(numbers)] = Signature([p for p, _ in both], [t for _, t in both])
    return found


def _readings(program: Program, entries: list[tuple[Parameter, Any]]) -> list[Any]:
    """What looks unused may have been cut out by an `#if`, and is then no parameter at all."""
    if not glsl.has_conditions(program.code):
        return [entries]
    return [entries, [entry for entry in entries if entry[1] is not None]]


def _bindings(program: Program, declared: list[glsl.Declaration]) -> list[tuple[Parameter, Any]]:
    readonly = {block.name for block in declared} - {b.name for b in declared if not b.readonly}
    used: dict[int, list[Block]] = {}
    for active in program.blocks:
        used.setdefault(active.binding, []).append(active)
    entries: dict[int, tuple[Parameter, Any]] = {}
    for block in declared:
        if block.slot is not None and all(block.name != active.name for active in program.blocks):
            label = f"buffer {block.name} (binding {block.slot})"
            entries[block.slot] = Parameter(label, writable=False), None
    for binding, blocks in used.items():
        names = [active.name for active in blocks]
        label = f"buffer {' and '.join(names)} (binding {binding})"
        writable = not readonly.issuperset(names)
        entries[binding] = Parameter(label, writable=writable, scalar=_scalar(blocks)), binding
    return [entries[binding] for binding in sorted(entries)]


def _scalar(blocks: list[Block]) -> np.dtype[Any] | None:
    """What the blocks at one binding are made of, if that is one type."""
    codes = {code for block in blocks for code in block.scalars}
    code = codes.pop() if len(codes) == 1 else None
    return None if code is None else np.dtype(code)


def _uniforms(program: Program, written: list[glsl.Declaration]) -> list[tuple[Parameter, Any]]:
    used = program.uniforms
    declared = {uniform.name: uniform for uniform in written}
    hidden = sorted(used.keys() - declared.keys())
    if hidden:
        raise KernelError(
            f"uniform {hidden[0]!r} is declared by a macro, so its place among the arguments is "
            "unknown. Write its declaration out."
        )
    order = list(declared)
    locations: dict[str, Any] = {
        name: used[name].location if name in used else declared[name].slot for name in order
    }
    if all(declared[name].has_slot and locations[name] is not None for name in order):
        order.sort(key=locations.__getitem__)
    else:
        names = [uniform.name for uniform in written if uniform.name in used]
        if [*dict.fromkeys(names)] != [*dict.fromkeys(names[::-1])][::-1]:
            raise KernelError(
                "the order of the uniforms depends on an #if, so their places among the arguments "
                "are unknown. Declare each once, or give each a location."
            )
    return [
        (_parameter(declared[name], used[name]), name)
        if name in used
        else (_Unused(f"uniform {name}"), None)
        for name in order
    ]


def _parameter(declared: glsl.Declaration, uniform: Uniform) -> Parameter:
    # A driver counts an array only as far as its last used element.
    lanes = uniform.components * max(uniform.length, declared.length)
    return Parameter(
        f"uniform {uniform.type_name} {declared.name}",
        takes_memory=False,
        layout=struct.Struct(f"={lanes}{uniform.code}"),
        lanes=lanes,
    )
