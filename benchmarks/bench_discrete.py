"""Transfers to and from a discrete GPU. Without one there are no rows."""

import collections
import itertools
from collections.abc import Callable, Iterator

import numpy as np
import pyopencl as cl
import pyopencl.array

import allocator_core as ac
from harness import Row, compare, device_conditions, pyopencl_pool

SOURCE = """
kernel void invert(global const uint *source, global uint *result) {
    size_t index = get_global_id(0);
    result[index] = ~source[index];
}
"""
FRAME = 1080 * 1920 * 3
SIZES = {
    "96 KiB": 96 << 10,
    "720p RGB": 720 * 1280 * 3,
    "1080p RGB": FRAME,
    "4K RGB": 4 * FRAME,
    "200 MiB": 200 << 20,
}
RESULTS = {"600 KB": 3 * 224 * 224 * 4, "25 MB": 4 * FRAME}
IN_FLIGHT = 3
STREAM_FRAMES = 60
IDIOM = "`to_device` and `get`"
PINNED = "pinned buffers"


class Idiom:
    def __init__(self, device: cl.Device) -> None:
        self.queue = cl.CommandQueue(cl.Context([device]))
        self.pool = pyopencl_pool(self.queue)
        self.program = cl.Program(self.queue.context, SOURCE).build()
        self.invert = cl.Kernel(self.program, "invert")

    def round_trip(self, words: np.ndarray) -> np.ndarray:
        source = cl.array.to_device(self.queue, words, allocator=self.pool)
        result = cl.array.empty_like(source)
        self.invert(self.queue, words.shape, None, source.data, result.data)
        return result.get()


class Pinned:
    """By hand: two pinned arrays, two device buffers, and a queue of their own."""

    def __init__(self, idiom: Idiom, words: np.ndarray) -> None:
        context, flags = idiom.queue.context, cl.mem_flags.READ_WRITE
        self.queue = cl.CommandQueue(context)
        self.source, self.result = (self._pinned_like(words) for _ in range(2))
        self.source[:] = words
        self.buffers = [cl.Buffer(context, flags, words.nbytes) for _ in range(2)]
        self.invert = cl.Kernel(idiom.program, "invert")
        self.invert.set_args(*self.buffers)

    def _pinned_like(self, words: np.ndarray) -> np.ndarray:
        flags = cl.mem_flags.READ_WRITE | cl.mem_flags.ALLOC_HOST_PTR
        buffer = cl.Buffer(self.queue.context, flags, words.nbytes)
        access = cl.map_flags.READ | cl.map_flags.WRITE
        return cl.enqueue_map_buffer(self.queue, buffer, access, 0, words.size, words.dtype)[0]

    def start(self, source: np.ndarray) -> list[cl.Event]:
        """Dropping a transfer's event waits for it, so the caller gets both."""
        up = cl.enqueue_copy(self.queue, self.buffers[0], source, is_blocking=False)
        cl.enqueue_nd_range_kernel(self.queue, self.invert, source.shape, None)
        down = cl.enqueue_copy(self.queue, self.result, self.buffers[1], is_blocking=False)
        self.queue.flush()
        return [up, down]

    def round_trip(self, source: np.ndarray | None = None) -> None:
        self.start(self.source if source is None else source)[-1].wait()

    def check(self) -> None:
        assert np.array_equal(self.result, ~self.source)


class Slot:
    """The two tensors of one round trip, and the words that its input holds."""

    def __init__(self, backend: ac.Backend, size: int, seed: int = 0) -> None:
        self.words = np.random.default_rng(seed).integers(1 << 32, size=size // 4, dtype=np.uint32)
        self.source, self.result = (backend.tensor(size // 4, np.uint32) for _ in range(2))
        self.invert = backend.kernel(SOURCE, "invert")
        with self.source.map("discard") as words:
            words[:] = self.words

    def round_trip(self) -> None:
        with self.source.map("discard"):
            pass
        self.invert(self.words.shape, self.source, self.result)
        with self.result.map("r"):
            pass

    def round_trip_of_arrays(self) -> np.ndarray:
        self.source.copy_from(self.words)
        self.invert(self.words.shape, self.source, self.result)
        return self.result.numpy()

    def check(self) -> None:
        assert np.array_equal(self.result.numpy(), ~self.words)


def stream(slots: list[Slot]) -> None:
    in_flight = collections.deque()
    for slot in itertools.islice(itertools.cycle(slots), STREAM_FRAMES):
        if len(in_flight) == len(slots):
            with in_flight.popleft():
                pass
        with slot.source.map("discard"):
            pass
        slot.invert(slot.words.shape, slot.source, slot.result)
        in_flight.append(slot.result.map("r", blocking=False))
    for mapping in in_flight:
        with mapping:
            pass


def pinned_stream(slots: list[Pinned]) -> None:
    in_flight = collections.deque()
    for slot in itertools.islice(itertools.cycle(slots), STREAM_FRAMES):
        if len(in_flight) == len(slots):
            in_flight.popleft()[-1].wait()
        in_flight.append(slot.start(slot.source))
    for events in in_flight:
        events[-1].wait()


def trip_rows(backend: ac.Backend, idiom: Idiom, name: str) -> Iterator[Row]:
    slot = Slot(backend, SIZES[name])
    pinned = Pinned(idiom, slot.words)
    before = backend.stats().copied_bytes
    slot.round_trip()
    slot.round_trip()
    assert backend.stats().copied_bytes - before == 4 * SIZES[name]
    assert np.array_equal(idiom.round_trip(slot.words), ~slot.words)

    def usual() -> None:
        idiom.round_trip(slot.words)

    work = f"round trip, {name}, `{backend.allocator_name}`"
    yield compare(work, slot.round_trip, IDIOM, usual, tuned={PINNED: pinned.round_trip})
    tuned = {"from the array, into a kept pinned one": lambda: pinned.round_trip(slot.words)}
    work += ", from and to ordinary arrays"
    yield compare(work, slot.round_trip_of_arrays, IDIOM, usual, tuned=tuned)
    slot.check()
    pinned.check()


def stream_row(backend: ac.Backend, idiom: Idiom) -> Row:
    slots = [Slot(backend, FRAME, seed) for seed in range(IN_FLIGHT)]
    pinned = [Pinned(idiom, slot.words) for slot in slots]

    def usual() -> None:
        for slot in itertools.islice(itertools.cycle(slots), STREAM_FRAMES):
            idiom.round_trip(slot.words)

    row = compare(
        f"a frame of a 1080p stream, {IN_FLIGHT} in flight",
        lambda: stream(slots),
        IDIOM,
        usual,
        tuned={f"{PINNED}, a queue for each": lambda: pinned_stream(pinned)},
        operations=STREAM_FRAMES,
    )
    for slot in slots + pinned:
        slot.check()
    return row


def torch_rows(backend: ac.Backend, idiom: Idiom, name: str) -> Iterator[Row]:
    import torch

    slot = Slot(backend, RESULTS[name])
    pinned, shape = Pinned(idiom, slot.words), slot.words.shape
    pinned.round_trip()
    result = backend.tensor(shape, np.int32)
    host = torch.from_numpy(pinned.result.view(np.int32))
    torchs_own = torch.empty(shape, dtype=torch.int32, pin_memory=True)
    kept = torch.empty(shape, dtype=torch.int32, device="cuda")
    # Each driver copies at full speed only where it has pinned the pages itself.
    own_array, flags = torchs_own.numpy(), cl.mem_flags.READ_ONLY | cl.mem_flags.USE_HOST_PTR
    also_opencls = cl.Buffer(idiom.queue.context, flags, hostbuf=own_array)

    def ours() -> torch.Tensor:
        slot.invert(shape, slot.source, result.region)
        return torch.from_dlpack(result)

    def download(array: np.ndarray) -> None:
        cl.enqueue_nd_range_kernel(pinned.queue, pinned.invert, shape, None)
        cl.enqueue_copy(pinned.queue, array, pinned.buffers[1])

    def through_an_array() -> torch.Tensor:
        array = np.empty(shape, np.int32)
        download(array)
        return torch.from_numpy(array).cuda()

    def through_torchs() -> torch.Tensor:
        download(own_array)
        return kept.copy_(torchs_own)

    def through_opencls() -> torch.Tensor:
        download(pinned.result)
        return kept.copy_(host)

    def summed(side: Callable[[], torch.Tensor]) -> Callable[[], object]:
        return lambda: side().sum().item()

    tuned = {"PyTorch's pinned memory": through_torchs, "OpenCL's pinned memory": through_opencls}
    for side in (ours, through_an_array, *tuned.values()):
        assert np.array_equal(side().cpu().numpy().view(np.uint32), ~slot.words)
    work, usual = f"a kernel's result of {name}, usable in PyTorch", "through an array"
    yield compare(work, ours, usual, through_an_array, tuned=tuned)
    view = torch.from_dlpack(lent := backend.tensor(shape, np.int32))

    def into_kept_view() -> None:
        slot.invert(shape, slot.source, lent.region)

    yield compare(f"{work}, in a kept view", into_kept_view, usual, through_an_array, tuned=tuned)
    assert torch.equal(view, kept)
    tuned = {peer: summed(side) for peer, side in tuned.items()}
    work = f"a kernel's result of {name}, summed in PyTorch"
    yield compare(work, summed(ours), usual, summed(through_an_array), tuned=tuned)
    del also_opencls


def transfers() -> Iterator[Row | str]:
    with ac.open_backend("opencl") as backend:
        yield device_conditions(backend.device)
        if backend.allocate(1).zero_copy:
            yield "It shares the host's memory, so nothing was timed."
            return
        yield (
            "Unless a row says otherwise, each side starts with its input in host memory of its "
            "own kind, as after a capture or a decode, and ends with the result readable on the "
            "host. `to_device` has pyopencl's pool."
        )
        idiom = Idiom(backend.device)
        yield stream_row(backend, idiom)
        for name in SIZES:
            yield from trip_rows(backend, idiom, name)
    for allocator in ("memfd", "cl_mem"):
        with ac.open_backend("opencl", allocator) as backend:
            yield from trip_rows(backend, idiom, "1080p RGB")


def cuda() -> Iterator[Row | str]:
    try:
        backend = ac.open_backend("opencl", "cuda")
    except ac.BackendUnavailableError as error:
        yield f"Nothing was timed on `cuda`: {error}"
        return
    with backend:
        yield device_conditions(backend.device)
        idiom = Idiom(backend.device)
        yield from trip_rows(backend, idiom, "1080p RGB")
        for name in RESULTS:
            yield from torch_rows(backend, idiom, name)


PARTS = {"transfers": transfers, "cuda": cuda}


def run() -> Iterator[Row | str]:
    for part in PARTS.values():
        yield from part()
