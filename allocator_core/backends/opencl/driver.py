"""Where `allocator-core install-driver` keeps PoCL, and how OpenCL's loader gets to see it."""

import contextlib
import functools
import os
import sys
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path

import platformdirs
import pyopencl as cl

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
    chosen = os.environ.get("OCL_ICD_VENDORS", "")
    drivers = _drivers_chosen_by(chosen) if chosen else _drivers_in(_vendors_folder())
    named = [os.environ.get("OCL_ICD_FILENAMES", ""), *(drivers if chosen else ())]
    if any(map(_is_pocl, named)):
        yield
        return
    with tempfile.TemporaryDirectory(prefix="allocator-core-") as vendors:
        others = [driver for driver in drivers if not _is_pocl(driver)]
        for index, driver in enumerate([*others, str(library)]):
            Path(vendors, f"{index}.icd").write_text(f"{driver}\n")
        changes = {"OCL_ICD_VENDORS": vendors}
        # pyopencl's own loader also looks there, for the drivers of `pyopencl[pocl]` and the like.
        if any(map(_is_pocl, _drivers_in(Path(cl.__file__).with_name(".libs")))):
            changes["PYOPENCL_HOME"] = vendors
        before = {name: os.environ[name] for name in changes if name in os.environ}
        os.environ.update(changes)
        try:
            yield
        finally:
            for name in changes:
                del os.environ[name]
            os.environ.update(before)


def _vendors_folder() -> Path:
    conda = Path(sys.prefix, "etc/OpenCL/vendors")
    default = conda if conda.is_dir() else "/etc/OpenCL/vendors"
    return Path(os.environ.get("OPENCL_VENDOR_PATH") or default)


def _drivers_chosen_by(setting: str) -> list[str]:
    """Read OCL_ICD_VENDORS as the loader does: a folder, an `.icd` file or a library."""
    if os.path.isdir(setting):
        return _drivers_in(Path(setting))
    if setting.endswith(".icd"):
        return _named_in(_vendors_folder() / setting) or _named_in(Path(setting))
    return [setting]


def _drivers_in(folder: Path) -> list[str]:
    return [driver for file in sorted(folder.glob("*.icd")) for driver in _named_in(file)]


def _named_in(icd_file: Path) -> list[str]:
    try:
        return icd_file.read_text().splitlines()[:1]
    except (OSError, ValueError):  # The loader skips such a file too.
        return []


def _is_pocl(library: str) -> bool:
    return "libpocl" in library
