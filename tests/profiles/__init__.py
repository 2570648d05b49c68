"""Stand-ins for drivers that the tests can't run, each laid over the real one.

A profile does what its vendor's documents and source say, and notes every rule that a program
breaks. Kernels really run. tests/backends/opencl/test_profiles.py shows that each rule can fire.
"""

import pyopencl as cl

from profiles.arm import ArmImport
from profiles.dma_bufs import DmaBufs
from profiles.driver import Driver, is_anonymous
from profiles.khronos import ExternalMemory, OpaqueMemory


def mali(monkeypatch):
    """`USE_HOST_PTR` always copies (Mali OpenCL Developer Guide, 8.3). Imports never do."""
    driver = Driver(monkeypatch, "mali", shares=lambda address, size: False)
    driver.arm = ArmImport(driver)
    return driver


def early_mali(monkeypatch):
    """From before version 1.1.0 of `cl_arm_import_memory`, and with the embedded profile."""
    driver = mali(monkeypatch)
    driver.arm.takes_transfers = driver.has_long = False
    return driver


def amd(monkeypatch):
    """amdgpu takes only anonymous pages as user memory. rusticl copies any others, once."""
    return Driver(monkeypatch, "amd", shares=lambda address, size: is_anonymous(address))


def intel(monkeypatch):
    """Shares whole cache lines, and imports dma-bufs without naming the extension for them."""
    driver = Driver(monkeypatch, "intel", shares=lambda address, size: not (address | size) % 64)
    driver.khronos = ExternalMemory(driver)
    return driver


def nvidia(monkeypatch):
    """Has memory of its own, and imports what CUDA exports."""
    from profiles import cuda

    driver = Driver(monkeypatch, "nvidia", shares=lambda address, size: False)
    monkeypatch.setattr(cl.Device, "host_unified_memory", False)
    driver.khronos = OpaqueMemory(driver, cuda)
    return driver


PROFILES = {profile.__name__: profile for profile in (mali, early_mali, amd, intel, nvidia)}
__all__ = ["PROFILES", "DmaBufs"]
