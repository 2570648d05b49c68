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
