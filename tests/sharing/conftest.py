import socket
import uuid

import numpy as np
import pytest

import allocator_core as ac
from sharing.streams import WORDS


@pytest.fixture
def name():
    """A channel's name that nothing else on this machine has."""
    return f"test-{uuid.uuid4().hex}"


@pytest.fixture
def pair():
    left, right = socket.socketpair()
    with left, right:
        yield left, right


@pytest.fixture
def host(open_backend):
    return open_backend("host-memfd")


@pytest.fixture
def ends(name, open_backend):
    """Makes a writer and its readers, each on a backend of its own."""
    opened = []

    def make(readers=1, reader_backend=None, writer=True, **options):
        if writer:
            backend = open_backend("host-memfd")
            opened.append(ac.Channel.create(name, backend, WORDS, np.uint32, **options))
        for _ in range(readers):
            opened.append(ac.Channel.open(name, reader_backend or open_backend("host")))
        return list(opened)

    yield make
    for end in opened:
        end.close()
