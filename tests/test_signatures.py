"""Editors, `help` and mocks all need `inspect.signature`, which compiled code can lack."""

import inspect
import os

import pytest

import allocator_core as ac
from allocator_core import testing
from support import KERNELS


def lacking_signatures(thing):
    """Of the thing and its public members, but for what it inherits from a built-in type."""
    kind = thing if isinstance(thing, type) else type(thing)
    ours = [base for base in kind.__mro__ if base.__module__.startswith("allocator_core")]
    names = {name for base in ours for name in vars(base) if not name.startswith("_")}
    members = {name: getattr(kind, name) for name in names}
    lacking = []
    for name, member in {"itself": thing, **members}.items():
        if callable(member):
            try:
                inspect.signature(member)
            except ValueError:
                lacking.append(name)
    return sorted(lacking)


@pytest.mark.parametrize(
    ("module", "name"),
    [pytest.param(each, name, id=name) for each in (ac, testing) for name in each.__all__],
)
def test_every_exported_name_has_signatures(module, name):
    # A compiled class has no way to tell its constructor's, and these two take no arguments.
    excused = ["itself"] if name in ("MemoryRegion", "Timeline") else []
    assert lacking_signatures(getattr(module, name)) == excused


def test_backends_and_what_they_return_have_signatures(open_backend, backend_name):
    backend = open_backend(backend_name)
    mapping = backend.allocate(8).map()
    for thing in type(backend), backend.memory_group(), backend.stats(), mapping:
        assert lacking_signatures(thing) == [], thing


def test_a_kernel_has_the_signature_of_a_launch(open_backend, backend_name):
    fill = open_backend(backend_name).kernel(KERNELS[backend_name]["fill"], "fill")
    assert list(inspect.signature(fill).parameters) == ["global_size", "args", "local_size"]


def test_the_allocator_for_pyopencl_has_a_signature(open_backend):
    assert lacking_signatures(ac.pyopencl_allocator(open_backend("opencl"))) == []


def test_the_ends_of_a_channel_have_signatures(open_backend):
    backend, name = open_backend("host", "memfd"), f"signatures-{os.getpid()}"
    writer = ac.Channel.create(name, backend, 8, "u1")
    with writer, ac.Channel.open(name, backend) as reader:
        for thing in writer, reader, writer.borrow():
            assert lacking_signatures(thing) == [], thing
