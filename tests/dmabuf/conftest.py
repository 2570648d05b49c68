"""Tests marked `dmabuf` need a kernel that exports dma-bufs. `make test-dmabuf` boots one."""

import fcntl
import os
import struct

import pytest

DMA_BUF_IOCTL_SYNC = 0x40086200
DEVICES = {"system": "/dev/dma_heap/system", "udmabuf": "/dev/udmabuf"}
EXPORTERS = [name for name, device in DEVICES.items() if os.access(device, os.R_OK)]


@pytest.fixture(params=DEVICES)
def heap(request):
    """The name of each exporter in turn, for the plugin's `heap=`."""
    return request.param


@pytest.fixture
def syncs(monkeypatch):
    """The flags of each sync ioctl that the kernel has accepted."""
    accepted = []
    ioctl = fcntl.ioctl

    def record(descriptor, request, argument):
        result = ioctl(descriptor, request, argument)
        if request == DMA_BUF_IOCTL_SYNC:
            accepted.extend(struct.unpack("=Q", argument))
        return result

    monkeypatch.setattr(fcntl, "ioctl", record)
    return accepted


def pytest_collection_modifyitems(config, items):
    def can_run(item):
        if not item.get_closest_marker("dmabuf"):
            return True
        wanted = item.callspec.params.get("heap") if hasattr(item, "callspec") else None
        return wanted in EXPORTERS if wanted else len(EXPORTERS) == len(DEVICES)

    config.hook.pytest_deselected(items=[item for item in items if not can_run(item)])
    items[:] = filter(can_run, items)
