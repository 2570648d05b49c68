"""Eight threads on one tensor or one group."""

import contextlib
import random
import threading

import numpy as np
import pytest

import allocator_core as ac
from together import THREADS, live_regions, together

LOST = ac.RegionFreedError, ac.MappingError, ac.MemoryImportError, BufferError


def test_parts_that_are_cut_during_imports_end_on_their_parents_memory(open_backend):
    backend, step = open_backend("host"), threading.Barrier(THREADS)
    frames = [np.full((4, 4), seed, "u1") for seed in range(THREADS)]
    tensors = [backend.tensor((4, 4), "u1") for _ in range(100)]

    def work(seed):
        parts = []
        for tensor in tensors:
            step.wait()
            for _ in range(3):
                if seed % 2:
                    tensor.import_memory(frames[seed])
                else:
                    parts.append((tensor, tensor[1:][1]))
        return parts

    for parts in together(work):
        for tensor, part in parts:
            assert part.numpy().tolist() == tensor.numpy()[2].tolist()


def test_a_part_that_is_freed_during_imports_stays_freed(open_backend):
    backend, frame = open_backend("host"), np.zeros(64, "u1")
    tensor = backend.tensor(64, "u1")

    def work(seed):
        parts = []
        for _ in range(200):
            if seed % 2:
                tensor.import_memory(frame)
            else:
                parts += tensor[:8], tensor[8:]
                parts[-1].free()
                del parts[-2]
        return parts

    for parts in together(work):
        for part in parts:
            with pytest.raises(ac.RegionFreedError):
                part.numpy()


@pytest.mark.parametrize("allocator", ["aligned_malloc", "memfd"])
def test_any_call_on_a_shared_tensor_may_lose_its_race_and_only_says_so(open_backend, allocator):
    backend = open_backend("host", allocator, cache_seconds=0.002)
    tensors = [backend.tensor((8, 8), "u4", import_flags=ac.MemorySource.Malloc) for _ in range(3)]

    def work(seed):
        rng = random.Random(seed)
        for _ in range(500):
            slot = rng.randrange(len(tensors))
            tensor = tensors[slot]
            with contextlib.suppress(*LOST):
                match rng.randrange(10):
                    case 0:
                        new = backend.tensor((8, 8), "u4")
                        new.copy_from(np.full((8, 8), seed, "u4"))
                        tensors[slot] = new
                    case 1:
                        tensor.import_memory(np.full(tensor.shape, seed, "u4"))
                    case 2:
                        tensor.free()
                    case 3:
                        tensors[slot] = tensors[slot - 1][:, :]
                    case 4:
                        with tensor.map("r"):
                            assert len(set(tensor[2:4].numpy().flat)) == 1
                    case 5:
                        tensor.unmap()
                    case 6:
                        tensor.copy_from(np.full(tensor.shape, seed, "u4"))
                    case 7:
                        assert len(set(tensor.numpy().flat)) == 1
                    case 8:  # A view keeps no writer out, so its contents aren't for us to read.
                        assert np.asarray(tensor.reshape(-1)).shape == (64,)
                    case 9:
                        assert memoryview(tensor).shape == (8, 8)

    together(work)
    tensors.clear()
    assert live_regions(backend) == 0


def test_descriptions_are_right_while_their_caches_overflow(open_backend):
    backend = open_backend("host")
    whole = backend.tensor(2000, "u1")

    def work(seed):
        for size in random.Random(seed).sample(range(2000), 300):
            assert backend.tensor(size, "u2").nbytes == 2 * size
            assert whole.subtensor((size,), (0,)).shape == (size,)

    together(work)
    assert live_regions(backend) == 1


def test_a_group_gives_disjoint_tensors_while_threads_add_to_it(open_backend):
    backend = open_backend("host")
    group = backend.memory_group()

    def work(seed):
        added = []
        for name in range(12):
            with contextlib.suppress(ValueError):
                group.declare(name, 1 + seed, "u1", lifetime=(0, 1))
                added.append(name)
            group.declare((seed, name), 1, "u1", lifetime=(0, 1))
            if name % 4 == 3:
                tensors = group.allocate()
                assert (seed, name) in tensors
                places = {np.asarray(tensor).ctypes.data for tensor in tensors.values()}
                assert len(places) == len(tensors)
        return added

    assert sorted(name for added in together(work) for name in added) == list(range(12))
    assert len(group.plan.offsets) == 12 + 12 * THREADS
    assert live_regions(backend) == 0


def test_threads_plan_side_by_side():
    rng = random.Random(0)
    lifetimes = [(lower, lower + rng.randint(1, 9), rng.randint(1, 99)) for lower in range(60)]
    assert together(lambda _: ac.plan_offsets(lifetimes)) == [ac.plan_offsets(lifetimes)] * THREADS
