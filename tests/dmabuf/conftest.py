"""Tests marked `dmabuf` need a kernel that exports dma-bufs. `make test-dmabuf` boots one."""

import os

import pytest

DEVICES = {"system": "/dev/dma_heap/system", "udmabuf": "/dev/udmabuf"}
EXPORTERS = [name for name, device in DEVICES.items() if os.access(device, os.R_OK)]


@pytest.fixture(params=DEVICES)
def heap(request):
    """The name of each exporter in turn, for the plugin's `heap=`."""
    return request.param


def pytest_collection_modifyitems(config, items):
    def can_run(item):
        if not item.get_closest_marker("dmabuf"):
            return True
        wanted = item.callspec.params.get("heap") if hasattr(item, "callspec") else None
        return wanted in EXPORTERS if wanted else len(EXPORTERS) == len(DEVICES)

    config.hook.pytest_deselected(items=[item for item in items if not can_run(item)])
    items[:] = filter(can_run, items)
