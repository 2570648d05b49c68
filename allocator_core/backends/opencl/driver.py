"""Where `allocator-core install-driver` keeps PoCL, and how OpenCL's loader gets to see it."""

import contextlib
import functools
import os
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path

import platformdirs
import pyopencl as cl

from allocator_core.system import icd, unwinder

_loading = threading.Lock()


def driver_home() -> Path:
    return platformdirs.user_data_path("allocator-core").absolute() / "driver"


def driver_link() -> Path:
    """Return the link to the driver's library, which exists only once an install is complete."""
    return driver_home() / "libpocl.so"


def load_platforms() -> list[cl.Platform]:
    """Return every platform, the installed driver's too. Plain pyopencl then sees the same ones.

    The loader looks for drivers once per process, so this must be the first OpenCL call.
    """
    with _loading:
        return list(_platforms())


@functools.cache
def _platforms() -> tuple[cl.Platform, ...]:
    link = driver_link()
    with visible(link.resolve()) if link.exists() else contextlib.nullcontext():
        unwinder.preload(icd.drivers())
        try:
            return tuple(cl.get_platforms())
        except cl.Error:  # The loader reports "no driver" as an error.
            return ()


@contextlib.contextmanager
def visible(library: Path) -> Iterator[None]:
    """Within the block, the loader finds `library` beside the other vendors' drivers.

    Two builds of PoCL in one process share library names and corrupt each other's heap. So one
    that the user's environment names is left alone, and any other gives way to ours.
    """
    chosen, drivers = os.environ.get("OCL_ICD_VENDORS"), icd.drivers()
    named = [os.environ.get("OCL_ICD_FILENAMES", ""), *(drivers if chosen else ())]
    if any(map(icd.is_pocl, named)):
        yield
        return
    with tempfile.TemporaryDirectory(prefix="allocator-core-") as vendors:
        others = [driver for driver in drivers if not icd.is_pocl(driver)]
        for index, driver in enumerate([*others, str(library)]):
            Path(vendors, f"{index}.icd").write_text(f"{driver}\n")
        changes = {"OCL_ICD_VENDORS": vendors}
        # pyopencl's own loader also looks there, for the drivers of `pyopencl[pocl]` and the like.
        if any(map(icd.is_pocl, icd.drivers_in(Path(cl.__file__).with_name(".libs")))):
            changes["PYOPENCL_HOME"] = vendors
        before = {name: os.environ[name] for name in changes if name in os.environ}
        os.environ.update(changes)
        try:
            yield
        finally:
            for name in changes:
                del os.environ[name]
            os.environ.update(before)
