"""The package's exceptions. Wrong arguments are plain `TypeError` and `ValueError`."""


class AllocatorError(Exception):
    """The base of every error that this package defines."""

    # The built-in exceptions have no signature for `inspect` to find.
    def __init__(self, *args: object) -> None:
        super().__init__(*args)


class OutOfMemoryError(AllocatorError, MemoryError):
    """A request can't be met, even after cached memory was given back."""


class MemoryImportError(AllocatorError):
    """Memory that someone else made can't be used as asked."""


class MappingError(AllocatorError):
    """Host access conflicts with another mapping or a launch, or isn't possible."""


class RegionFreedError(AllocatorError):
    """A region was used after `free()`, or after its backend was closed."""


class PluginError(AllocatorError):
    """A plugin is unknown, failed to load, or broke the contract."""


class BackendUnavailableError(AllocatorError):
    """A backend can't run on this machine, in this process, or with this allocator."""


class KernelError(AllocatorError):
    """A kernel failed to build, to launch, or later on the device."""


class MemoryCorruptionError(AllocatorError):
    """With `debug=True`: something wrote outside a region, or to one that was freed."""


class SharingError(AllocatorError):
    """Memory can't pass between processes as asked, or the other side failed."""


def format_bytes(count: int) -> str:
    """Spell a byte count for a message: `512 B`, `80.0 MiB`."""
    if count < 1024:
        return f"{count} B"
    for power, unit in enumerate(("KiB", "MiB", "GiB", "TiB", "PiB", "EiB"), start=1):
        if count < 1024 ** (power + 1):
            return f"{count / 1024**power:.1f} {unit}"
    return f"about 2**{count.bit_length() - 1} B"
