"""Checks tensors against what a model says of its inputs and outputs."""

from collections.abc import Mapping, Sequence

import onnxruntime

from allocator_core.tensors.tensor import Tensor

ELEMENT_TYPES = {
    "float32": ("float", 1),
    "uint8": ("uint8", 2),
    "int8": ("int8", 3),
    "uint16": ("uint16", 4),
    "int16": ("int16", 5),
    "int32": ("int32", 6),
    "int64": ("int64", 7),
    "bool": ("bool", 9),
    "float16": ("float16", 10),
    "float64": ("double", 11),
    "uint32": ("uint32", 12),
    "uint64": ("uint64", 13),
    "bfloat16": ("bfloat16", 16),
    "float8_e4m3fn": ("float8e4m3fn", 17),
    "float8_e4m3fnuz": ("float8e4m3fnuz", 18),
    "float8_e5m2": ("float8e5m2", 19),
    "float8_e5m2fnuz": ("float8e5m2fnuz", 20),
}
"""For each of NumPy's names, ONNX's name and its number in `TensorProto.DataType`."""

_NUMPY_NAMES = {
    spelling: name
    for name, (element, _) in ELEMENT_TYPES.items()
    for spelling in (f"tensor({element})", f"optional(tensor({element}))")
}


def check_arguments(
    session: onnxruntime.InferenceSession,
    inputs: Mapping[str, Tensor],
    outputs: Mapping[str, Tensor],
) -> None:
    if not isinstance(session, onnxruntime.InferenceSession):
        raise TypeError(f"session must be an onnxruntime.InferenceSession, not {session!r}")
    needed = session.get_inputs()
    _check("input", inputs, [*needed, *session.get_overridable_initializers()])
    _check("output", outputs, session.get_outputs())
    for each in needed:
        if each.name not in inputs and not each.type.startswith("optional"):
            raise ValueError(f"input {each.name!r} is missing")
    if not outputs:
        raise ValueError(f"outputs is empty. The model has {_names(session.get_outputs())}.")


def _check(
    role: str, tensors: Mapping[str, Tensor], arguments: Sequence[onnxruntime.NodeArg]
) -> None:
    if not isinstance(tensors, Mapping):
        raise TypeError(f"{role}s must be a dict of tensors by name, not {type(tensors).__name__}")
    by_name = {each.name: each for each in arguments}
    for name, tensor in tensors.items():
        if name not in by_name:
            raise ValueError(f"the model has no {role} {name!r}. It has {_names(arguments)}.")
        if not isinstance(tensor, Tensor):
            raise TypeError(
                f"{role} {name!r} must be a Tensor, not {type(tensor).__name__}. "
                "For arrays, call session.run()."
            )
        kind, shape = by_name[name].type, by_name[name].shape
        if kind not in _NUMPY_NAMES:
            raise TypeError(f"{role} {name!r} is a {kind}, which needs session.run()")
        if tensor.dtype.name != _NUMPY_NAMES[kind] or not tensor.dtype.isnative:
            raise TypeError(f"{role} {name!r} must be {_NUMPY_NAMES[kind]}, not {tensor.dtype}")
        if shape and not _fits(tensor.shape, shape):  # No axes can also mean any number.
            raise ValueError(f"{role} {name!r} must have shape {tuple(shape)}, not {tensor.shape}")


def _fits(shape: Sequence[int], declared: Sequence[int | str | None]) -> bool:
    return len(shape) == len(declared) and all(
        not isinstance(wanted, int) or wanted < 0 or wanted == extent
        for extent, wanted in zip(shape, declared, strict=True)
    )


def _names(arguments: Sequence[onnxruntime.NodeArg]) -> str:
    return ", ".join(repr(each.name) for each in arguments) or "none"
