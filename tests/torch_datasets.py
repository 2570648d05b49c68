"""Data sets and collate functions, where a spawned worker can import them."""

import collections
import dataclasses
import os
import signal

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset, default_collate, get_worker_info

SHAPE = (3, 96, 96)
Pair = collections.namedtuple("Pair", "first second")


class Numbered(Dataset):
    """Each image is filled with its index."""

    def __init__(self, count, fails_at=None, dies_at=None):
        self.count, self.fails_at, self.dies_at = count, fails_at, dies_at

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        if index == self.fails_at:
            raise KeyError("a bad sample")
        if index == self.dies_at:
            os.kill(os.getpid(), signal.SIGKILL)
        return torch.full(SHAPE, float(index))


class Nested(Numbered):
    """Random in each way that a worker is seeded for."""

    def __getitem__(self, index):
        return {
            "image": torch.rand(SHAPE),
            "mask": np.random.randint(0, 9, (150, 150)),
            "pair": Pair(torch.rand(3000).bfloat16(), (index, 0.5, f"file {index}")),
            "many": [torch.rand(70_000) > 0.5 for _ in range(12)],
            "none": torch.empty(0, 4),
        }


class Ragged(Numbered):
    def __getitem__(self, index):
        return torch.rand(1 + index * 7919 % 40_000)


class Stream(IterableDataset):
    """The workers have different numbers of samples."""

    def __iter__(self):
        for _ in range(5 + 9 * get_worker_info().id):
            yield torch.rand(SHAPE)


@dataclasses.dataclass
class Custom:
    padded: torch.Tensor
    others: list


def pad(samples):
    padded = torch.nn.utils.rnn.pad_sequence(samples)
    frozen = samples[-1].numpy().copy()
    frozen.flags.writeable = False
    kinds = [padded.T, padded[1:], padded[:3].to_sparse(), torch.nn.Parameter(samples[0]), frozen]
    return Custom(padded, [*samples, *kinds])


def mix(samples):
    """Calls the default, and changes, drops and keeps its results."""
    mix.kept = default_collate(samples)
    images = default_collate(samples).mul_(2).add_(default_collate(samples))
    return images, images[:, 1], images.flip(0)


def seed_again(worker_id):
    torch.manual_seed(worker_id)


class Tagged(torch.Tensor):
    pass


def oddities(samples):
    """Each kind of array and tensor, small and large."""
    kinds = {}
    for count in 6, 60_000:
        flat, tensor = np.arange(count, dtype="f4"), torch.arange(float(count))
        grid, fields = flat.reshape(3, -1), np.zeros(count, [("a", ">i4"), ("b", "f8")])
        kinds[count] = [
            *(flat.astype(kind) for kind in (">f8", "?", "c8", "f2", "g", "U3", "O")),
            *(flat.astype("i8").view("M8[s]"), fields, fields.view(np.recarray)),
            *(grid.T, grid[:, ::2], grid[::-1], np.broadcast_to(flat, (2, count)), flat[:0]),
            *(np.array(1.5), np.float32(2), np.ma.masked_greater(flat, 3), flat, flat),
            *(tensor.to(kind) for kind in (torch.bfloat16, torch.complex64, torch.bool)),
            *(tensor.expand(2, -1), tensor.view(3, -1).T, tensor[:0], tensor[1], tensor[::2]),
            tensor.view(1, 2, 3, -1).contiguous(memory_format=torch.channels_last),
            *(tensor.clone().requires_grad_(), tensor.as_subclass(Tagged), tensor.to("meta")),
            tensor.view(3, -1).to_sparse(),
            torch.nn.utils.rnn.pack_sequence([tensor[:5], tensor[:2]]),
            default_collate([tensor, tensor.int()]),
            default_collate([tensor, tensor]).numpy(),
            default_collate([tensor.as_subclass(Tagged)] * 2),
            *(bytes(count), bytearray(count)),
        ]
    return kinds


class WithLastBatch:
    """Reads a batch again after it was sent, as mixup may."""

    def __init__(self):
        self.last, self.weight = 0, 1

    def __call__(self, samples):
        batch = default_collate(samples)
        mixed, self.last = batch + self.weight * self.last, batch
        return batch, mixed


class Reloaded(Numbered):
    """Each sample comes from a loader without workers."""

    def __init__(self, count, collate_fn):
        self.count, self.collate_fn = count, collate_fn

    def __getitem__(self, index):
        return next(iter(torch.utils.data.DataLoader(Numbered(4), 4, collate_fn=self.collate_fn)))
