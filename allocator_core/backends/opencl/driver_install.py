"""Installs conda-forge's PoCL into the user's data folder."""

import asyncio
import fcntl
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from allocator_core.backends.opencl.driver import driver_home, driver_link
from allocator_core.errors import BackendUnavailableError

# A process sees only the drivers that it started with, and a bad driver may crash it.
_TRIAL = """
import os, pathlib, sys
from allocator_core import BackendUnavailableError
from allocator_core.backends.opencl import devices, driver

os.environ.pop("PYOPENCL_CTX", None)
for library in sys.argv[1:]:
    with driver.visible(pathlib.Path(library)):
        driver.load_platforms()
try:
    print(devices.choose_device().name)
except BackendUnavailableError:
    faults = [f"{record.name!r} {record.error}" for record in devices.list_devices()]
    sys.exit("; ".join(faults) or "OpenCL lists no device")
"""


def working_device() -> str | None:
    """Name a device on which a new process can run a kernel, if there is one."""
    try:
        return _try_drivers()
    except BackendUnavailableError:
        return None


def install_driver() -> str:
    """Install or repair the driver, and name the device that then works.

    Nothing looks at the new files until they have run a kernel, so an interrupted install is as
    good as none. Concurrent calls take turns.
    """
    home = driver_home()
    home.mkdir(parents=True, exist_ok=True)
    with (home / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if driver_link().exists() and (device := working_device()):
            return device
        driver_link().unlink(missing_ok=True)
        for leftover in home.iterdir():
            if leftover.is_dir():
                shutil.rmtree(leftover)
        # The packages record their own location, so they can't be staged elsewhere and moved.
        prefix = home / "pocl"
        try:
            library = _download(prefix)
            device = _try_drivers(library)
        except BaseException:
            shutil.rmtree(prefix, ignore_errors=True)
            raise
        driver_link().symlink_to(library)
    return device


def _download(prefix: Path) -> Path:
    """Put PoCL and what it needs under `prefix`, and return its library."""
    try:
        import rattler
    except ImportError as error:
        raise BackendUnavailableError(
            "installing a driver needs py-rattler (the `driver` extra): pip install py-rattler"
        ) from error

    async def fetch(cache: Path) -> None:
        records = await rattler.solve(
            ["conda-forge"],
            ["pocl-cpu >=7"],
            gateway=rattler.Gateway(cache_dir=cache / "index"),
            virtual_packages=rattler.VirtualPackage.detect(),
        )
        await rattler.install(records, prefix, cache_dir=cache / "packages", show_progress=True)

    with tempfile.TemporaryDirectory(dir=prefix.parent, ignore_cleanup_errors=True) as cache:
        try:
            asyncio.run(fetch(Path(cache)))
        except Exception as error:  # Rattler's errors share no narrower base.
            raise BackendUnavailableError(f"can't get PoCL from conda-forge: {error}") from error
    return Path((prefix / "etc/OpenCL/vendors/pocl.icd").read_text().strip())


def _try_drivers(*extra_libraries: Path) -> str:
    command = [sys.executable, "-P", "-c", _TRIAL, *map(str, extra_libraries)]
    trial = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if trial.returncode != 0:
        last_line = trial.stderr.strip().rpartition("\n")[2] or f"status {trial.returncode}"
        raise BackendUnavailableError(f"the driver doesn't work on this machine: {last_line}")
    return trial.stdout.strip().rpartition("\n")[2]
