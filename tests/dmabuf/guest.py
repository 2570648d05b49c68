"""Runs the tests marked `dmabuf` in a QEMU guest whose kernel exports real dma-bufs.

The guest has the system heap, udmabuf, vgem and two vivid cameras. It sees this checkout, Python
and the OpenCL drivers read-only, and has no network. Other arguments go to pytest.
"""

import os
import sys
from pathlib import Path

import platformdirs

sys.path.insert(0, str(Path(__file__).parents[1]))
import guests

KERNEL = guests.CACHE / "dmabuf-guest"
QEMU = "qemu-system-x86_64"
MODULES = ["9pnet_virtio", "9p", "vgem", "vivid"]
KERNEL_OPTIONS = ["CONFIG_DMABUF_HEAPS_SYSTEM=y", "CONFIG_UDMABUF=y"]
DEVICES = ["/dev/dma_heap/system", "/dev/udmabuf", "/dev/video0", "/dev/video1", "/dev/dri/card0"]
# Capture nodes alone. The first is single-planar, and the second multi-planar.
CAMERAS = "n_devs=2 node_types=1,1 multiplanar=1,2"
PASSED_VARIABLES = ("HOME", "PATH", "PYTHONPATH", "XDG_DATA_HOME", "OCL_ICD_", "POCL_", "REQUIRE_")
GSTREAMER_PLUGINS = ["app", "coreelements", "video4linux2", "videotestsrc"]


def shared_folders():
    wanted = ["/usr", "/etc", guests.CHECKOUT, sys.prefix, sys.base_prefix]
    wanted += [entry for entry in sys.path if os.path.isabs(entry)]
    wanted.append(platformdirs.user_data_path("allocator-core"))
    folders = {Path(folder) for folder in wanted if Path(folder).is_dir()}
    return sorted(folder for folder in folders if folders.isdisjoint(folder.parents))


def link_gstreamer_plugins():
    """A folder with just those that the tests use, as the guest takes minutes to scan them all."""
    folder = guests.CACHE / "dmabuf-guest-gstreamer"
    folder.mkdir(exist_ok=True)
    for name in GSTREAMER_PLUGINS:
        link = folder / f"libgst{name}.so"
        link.unlink(missing_ok=True)
        link.symlink_to(Path("/usr/lib/x86_64-linux-gnu/gstreamer-1.0", link.name))
    return folder


def main():
    timeout, arguments = guests.parse_arguments(__doc__, timeout=900)
    guests.require(QEMU, "qemu-system-x86")
    if not KERNEL.exists():
        with guests.filling(KERNEL) as folder:
            guests.fetch_kernel(folder, "amd64", MODULES, KERNEL_OPTIONS)
    plugins = link_gstreamer_plugins()
    passed = {
        name: value for name, value in os.environ.items() if name.startswith(PASSED_VARIABLES)
    }
    guest = guests.Guest(
        qemu=[QEMU, "-cpu", "Nehalem", "-m", "2G"],
        console="ttyS0",
        kernel=KERNEL,
        devices=DEVICES,
        folders={folder: folder for folder in [*shared_folders(), plugins]},
        variables=passed | {"GST_PLUGIN_SYSTEM_PATH": str(plugins)},
        module_options={"vivid": CAMERAS},
    )
    chosen = ["-m", "dmabuf", "-o", "testpaths=tests/dmabuf", *arguments]
    return guest.run([guests.pytest_command(sys.executable, *chosen)], timeout)


if __name__ == "__main__":
    sys.exit(main())
