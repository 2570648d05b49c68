"""`allocator-core install-driver`."""

import typer

from allocator_core.cli.failure import fail
from allocator_core.errors import BackendUnavailableError


def install_driver() -> None:
    """Install PoCL, an OpenCL driver for the CPU, unless a device already works. Needs no root."""
    from allocator_core.backends.opencl import driver, driver_install

    if device := driver_install.working_device():
        typer.echo(f"Nothing to install: {device} already works.")
        return
    typer.echo(f"No OpenCL device works. Installing PoCL into {driver.driver_home()}")
    try:
        device = driver_install.install_driver()
    except (BackendUnavailableError, OSError) as error:
        fail(error)
    typer.echo(f"Installed: {device} works.")
