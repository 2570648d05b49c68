import socket
import uuid

import pytest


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
