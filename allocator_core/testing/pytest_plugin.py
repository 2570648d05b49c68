"""Fixtures and a leak check. pytest loads this for every run, so it imports only on demand."""

from __future__ import annotations

from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING

import pytest

import allocator_core as ac

if TYPE_CHECKING:
    from allocator_core.backends.base import Backend

_NO_LEAKS = "allocator_core_no_leaks"


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", f"{_NO_LEAKS}: fail if the test leaves memory allocated")


@pytest.fixture(params=["aligned_malloc", "memfd", "cl_mem", "dmabuf"])
def allocator_core_allocator_name(request: pytest.FixtureRequest) -> str:
    """The name of each sample allocator. Override it to run on others."""
    return str(request.param)


@pytest.fixture(params=["host", "opencl", "gles"])
def allocator_core_backend_name(request: pytest.FixtureRequest) -> str:
    """The name of each built-in backend. Override it to run on others."""
    return str(request.param)


@pytest.fixture
def allocator_core_backend(
    allocator_core_backend_name: str, allocator_core_allocator_name: str
) -> Iterator[Backend]:
    """Each backend, open on each allocator. A pair that can't work here is skipped."""
    try:
        backend = ac.open_backend(allocator_core_backend_name, allocator_core_allocator_name)
    except ac.BackendUnavailableError as error:
        pytest.skip(str(error))
    with backend:
        yield backend


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    # Around the call alone: what fixtures hold is no leak, and a leak is a failure, not an error.
    if item.get_closest_marker(_NO_LEAKS) is None:
        return (yield)
    from allocator_core.testing.leaks import watch_for_leaks

    with watch_for_leaks() as leaks:
        yield
    if leaks:
        pytest.fail("\n".join(["the test left memory allocated:", *leaks]), pytrace=False)
    return None
