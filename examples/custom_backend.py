"""A whole backend. Its "device" has memory of its own, as an accelerator card would.

The base class adds pooling, lifetimes, mapping rules and the choice of which bytes to copy.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

import allocator_core as ac


class CardStorage(ac.Storage):
    zero_copy = False

    def __init__(self, memory: ac.Memory) -> None:
        super().__init__(memory)
        self.on_card = np.empty(memory.size, np.uint8)

    def make_view(self, offset: int, size: int) -> np.ndarray:
        return self.on_card[offset : offset + size]

    def upload(self, offset: int, size: int, after: None) -> None:
        self.view(offset, size)[:] = self.memory.host.array(offset, size)

    def download(self, offset: int, size: int, after: None) -> None:
        self.memory.host.array(offset, size)[:] = self.view(offset, size)


class CardBackend(ac.Backend):
    name = "card"
    sources = ac.MemorySource.Malloc | ac.MemorySource.DmaBuf

    def wrap(self, memory: ac.Memory) -> ac.Storage:
        return CardStorage(memory)

    def kernel(self, source: str, name: str) -> Callable[..., None]:
        """This card knows NumPy's element-wise functions: `kernel(count, *inputs, output)`."""
        function = getattr(np, name)

        def launch(count: int, *tensors: ac.Tensor) -> None:
            def command(views: list[Any]) -> None:
                function(*(v.view(t.dtype)[:count] for v, t in zip(views, tensors, strict=True)))

            self.submit(command, [t.region for t in tensors], [t is tensors[-1] for t in tensors])

        return launch


@ac.hookimpl
def allocator_core_backends() -> dict[str, Callable[..., ac.Backend]]:
    return {"card": CardBackend}


if __name__ == "__main__":
    with CardBackend("memfd") as backend:
        numbers, squares = backend.tensor(4, np.int32), backend.tensor(4, np.int32)
        numbers.copy_from([1, 2, 3, 4])
        backend.kernel("", "square")(4, numbers, squares)
        print(squares.numpy(), f"{backend.stats().copied_bytes} bytes copied")
