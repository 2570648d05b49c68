"""Runs a session on tensors where they lie."""

import contextlib
import ctypes
import itertools
import re
from collections.abc import Mapping

import numpy as np
import onnxruntime
from numpy.typing import NDArray

from allocator_core.errors import AllocatorError, MappingError
from allocator_core.interop.onnxruntime.signature import ELEMENT_TYPES, check_arguments
from allocator_core.regions.lending import count_copy
from allocator_core.tensors.tensor import Tensor

# The runtime's message, in its newer and older words: the given shape, and then the computed one.
_WRONG_OUTPUT_SHAPE = re.compile(
    r"(?:has shape |Current shape:)\{(.*?)\} (?:but the computed output|Requested) .*?\{(.*?)\}"
)


def run(
    session: onnxruntime.InferenceSession,
    inputs: Mapping[str, Tensor],
    outputs: Mapping[str, Tensor],
) -> None:
    """Compute `outputs` from `inputs`, once the commands on them are done. Keys are the model's.

    A tensor whose elements aren't in C order without gaps goes through a copy, which counts in
    `copied_bytes`. After an error from the model, the outputs' contents are unspecified.
    """
    check_arguments(session, inputs, outputs)
    sources = [_Argument(name, tensor, False) for name, tensor in inputs.items()]
    results = [_Argument(name, tensor, True) for name, tensor in outputs.items()]
    with contextlib.ExitStack() as copies:
        with contextlib.ExitStack() as maps:
            # Other arguments may lie in a tensor's gaps, so it is copied and unmapped first.
            for argument in sorted(sources + results, key=lambda each: not each.has_gaps):
                argument.open(maps, copies)
            _refuse_overlap(results)
            _run_bound(session, sources, results)
        for result in results:
            result.write_back()


class _Argument:
    """An input or an output, on a subregion that another thread's `free` or `unmap` can't end."""

    elements: NDArray[np.generic]
    """The tensor's elements, where they lie."""
    dense: NDArray[np.generic]
    """What the runtime sees: `elements`, or a copy of them."""

    def __init__(self, name: str, tensor: Tensor, is_output: bool) -> None:
        self.name, self._is_output, self.has_gaps = name, is_output, tensor.info.has_gaps
        self._tensor = Tensor(tensor.info, tensor.region.subregion(0, tensor.info.nbytes))

    def __str__(self) -> str:
        return f"{'output' if self._is_output else 'input'} {self.name!r}"

    def open(self, maps: contextlib.ExitStack, copies: contextlib.ExitStack) -> None:
        tensor = self._tensor
        try:
            self.elements = maps.enter_context(tensor.map("discard" if self._is_output else "r"))
        except MappingError as error:
            raise MappingError(
                f"{self}: {error} An output must be writable, and apart from the other arguments."
                if self._is_output
                else f"{self}: {error}"
            ) from None
        elements = self.dense = self.elements
        if not elements.size:
            self.dense = np.empty_like(elements)  # The runtime refuses a null address.
        elif not (elements.flags.c_contiguous and elements.flags.aligned):
            self.count_copy("which is strided or misaligned")
            dense = tensor.region._backend.tensor(tensor.shape, tensor.dtype)
            self.dense = copies.enter_context(dense.map("discard"))
            if not self._is_output:
                self.dense[...] = elements
            tensor.unmap()

    def count_copy(self, reason: str) -> None:
        cause = f"for ONNX Runtime's {self}, {reason}"
        count_copy(self._tensor.region, self.elements.nbytes, cause)

    def as_bound(self) -> tuple[str, str, int, int, tuple[int, ...], int]:
        """The arguments of `IOBinding.bind_input` and `bind_output`."""
        dense = self.dense
        element_type = ELEMENT_TYPES[dense.dtype.name][1]
        return self.name, "cpu", 0, element_type, dense.shape, dense.ctypes.data

    def collect(self, value: onnxruntime.OrtValue) -> None:
        """The runtime ignores the binding of an output that is also an input."""
        if (shape := tuple(value.shape())) != self.dense.shape:
            raise ValueError(f"{self} must have shape {shape}, not {self.dense.shape}")
        if self.dense.size and value.data_ptr() != self.dense.ctypes.data:
            self.count_copy("which no node computes")
            ctypes.memmove(self.dense.ctypes.data, value.data_ptr(), self.dense.nbytes)

    def write_back(self) -> None:
        if self.dense is not self.elements:
            with self._tensor.map("discard") as elements:
                elements[...] = self.dense


def _refuse_overlap(results: list[_Argument]) -> None:
    """Outputs in place have been kept apart by their maps."""
    copied = [each for each in results if each.dense is not each.elements]
    for one, other in itertools.product(copied, results):
        if one is not other and np.shares_memory(one.elements, other.elements):
            raise MappingError(f"{one} and {other} overlap. Give each its own elements.")


def _run_bound(
    session: onnxruntime.InferenceSession, sources: list[_Argument], results: list[_Argument]
) -> None:
    binding = session.io_binding()
    for source in sources:
        binding.bind_input(*source.as_bound())
    for result in results:
        binding.bind_output(*result.as_bound())
    try:
        session.run_with_iobinding(binding)
    except AllocatorError:
        raise
    except Exception as error:
        if match := _WRONG_OUTPUT_SHAPE.search(str(error)):
            given, wanted = (tuple(map(int, re.findall(r"\d+", each))) for each in match.groups())
            if suspects := [str(each) for each in results if each.dense.shape == given]:
                raise ValueError(
                    f"{' or '.join(suspects)} must have shape {wanted}, not {given}"
                ) from error
        raise
    for result, value in zip(results, binding.get_outputs(), strict=True):
        result.collect(value)
