"""What an allocator must do."""

import functools
from collections.abc import Callable

from allocator_core import registry
from allocator_core.testing.rules import blocks, bounds, leaks, purging
from allocator_core.testing.subject import Subject

Rule = Callable[[], None]
start = blocks.start

_PLAIN = (
    blocks.alignment,
    blocks.sizes,
    bounds.huge_size,
    blocks.overlap,
    blocks.instances,
    bounds.exhaustion,
    bounds.capacity,
    leaks.reuse,
    leaks.memory_leaks,
    leaks.descriptor_leaks,
    purging.purge,
    blocks.threads,
    blocks.pooled,
)


def rules_for(subject: Subject) -> dict[str, Rule]:
    backends = {each.name for each in registry.list_plugins() if each.kind == "backend"}
    backends.discard("cuda")  # It runs no kernels.
    if subject.needs_opencl:
        backends = {"opencl"}
    return {
        **{rule.__name__: functools.partial(rule, subject) for rule in _PLAIN},
        **{
            f"kernel_on_{name}": functools.partial(blocks.kernel, subject, name)
            for name in sorted(backends)
        },
    }
