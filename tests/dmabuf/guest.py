"""Runs the tests marked `dmabuf` in a QEMU guest whose kernel exports real dma-bufs.

The guest has the system heap, udmabuf, vgem and the vivid camera. It sees this checkout, Python
and the OpenCL drivers read-only, and has no network. Other arguments go to pytest.
"""

import argparse
import lzma
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import platformdirs

CHECKOUT = Path(__file__).resolve().parents[2]
CACHE = platformdirs.user_cache_path("allocator-core") / "dmabuf-guest"
QEMU = "qemu-system-x86_64"
MODULES = ["9pnet_virtio", "9p", "vgem", "vivid"]
KERNEL_OPTIONS = ["CONFIG_DMABUF_HEAPS_SYSTEM=y", "CONFIG_UDMABUF=y"]
PASSED_VARIABLES = ("HOME", "PATH", "XDG_DATA_HOME", "OCL_ICD_", "POCL_")

INIT = """#!/busybox sh
set -e
/busybox mkdir -p /proc /sys /dev /tmp
/busybox mount -t proc proc /proc
/busybox mount -t sysfs sysfs /sys
/busybox mount -t devtmpfs devtmpfs /dev
/busybox mkdir /dev/shm
for module in /modules/*; do /busybox insmod $module; done
/busybox ls /dev/dma_heap/system /dev/udmabuf /dev/video0 /dev/dri/card0 >/dev/null
{mounts}
cd {checkout}
set +e
{command} </dev/null
echo $? >/dev/ttyS1
/busybox poweroff -f
"""


def newest_kernel_package():
    search = ["apt-cache", "search", "--names-only", "^linux-image-[0-9].*[0-9]-amd64$"]
    names = [line.split()[0] for line in subprocess.check_output(search, text=True).splitlines()]
    if not names:
        sys.exit("apt lists no Debian kernel for amd64: run `apt-get update`")
    return max(names, key=lambda name: [int(number) for number in re.findall(r"\d+", name[:-6])])


def load_order(folder):
    """The wanted modules, each after those that it depends on."""
    paths = {path.name.split(".")[0].replace("-", "_"): path for path in folder.rglob("*.ko.xz")}
    images = {}

    def add(name):
        if name not in images:
            image = lzma.decompress(paths[name].read_bytes())
            needs = re.search(rb"\0depends=([^\0]*)", image)[1].decode().replace("-", "_")
            for needed in filter(None, needs.split(",")):
                add(needed)
            images[name] = image

    for name in MODULES:
        add(name)
    return images


def fetch():
    """Fill the cache with a kernel and the fixed part of the guest's root folder."""
    kernel = newest_kernel_package()
    print(f"Fetching {kernel} and busybox-static into {CACHE}", flush=True)
    CACHE.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=CACHE.parent) as scratch:
        unpacked, kept = Path(scratch, "unpacked"), Path(scratch, "kept")
        download = ["apt-get", "download", "-qq", kernel, "busybox-static"]
        subprocess.run(download, cwd=scratch, check=True)
        for package in Path(scratch).glob("*.deb"):
            subprocess.run(["dpkg", "-x", package, unpacked], check=True)
        options = next(unpacked.glob("boot/config-*")).read_text().splitlines()
        if missing := [option for option in KERNEL_OPTIONS if option not in options]:
            sys.exit(f"{kernel}, the newest kernel that apt lists, lacks {', '.join(missing)}")
        (kept / "root/modules").mkdir(parents=True)
        for number, (name, image) in enumerate(load_order(unpacked).items()):
            (kept / f"root/modules/{number:02}-{name}.ko").write_bytes(image)
        shutil.copy(next(unpacked.glob("**/bin/busybox")), kept / "root")
        shutil.copy(next(unpacked.glob("boot/vmlinuz-*")), kept / "vmlinuz")
        kept.rename(CACHE)


def shared_folders():
    wanted = ["/usr", "/etc", CHECKOUT, sys.prefix, sys.base_prefix]
    wanted.append(platformdirs.user_data_path("allocator-core"))
    folders = {Path(folder) for folder in wanted if Path(folder).is_dir()}
    return sorted(folder for folder in folders if folders.isdisjoint(folder.parents))


def build_initramfs(scratch, folders, pytest_arguments):
    root = shutil.copytree(CACHE / "root", scratch / "root")
    for name in "bin", "sbin", "lib", "lib64":
        (root / name).symlink_to(f"usr/{name}")
    mounts = []
    for number, folder in enumerate(folders):
        (root / folder.relative_to("/")).mkdir(parents=True)
        options = "trans=virtio,ro,cache=loose,msize=512000"
        mounts.append(f"/busybox mount -t 9p -o {options} share{number} {shlex.quote(str(folder))}")
    variables = [f"{k}={v}" for k, v in os.environ.items() if k.startswith(PASSED_VARIABLES)]
    command = ["/usr/bin/env", *variables, "XDG_CACHE_HOME=/tmp", sys.executable, "-m", "pytest"]
    command += ["-m", "dmabuf", "-o", "testpaths=tests/dmabuf"]
    # Both plugins would write into the checkout.
    command += ["-p", "no:cacheprovider", "-p", "no:hypothesispytest"]
    command += ["--color", "yes" if sys.stdout.isatty() else "no", *pytest_arguments]
    (root / "init").write_text(
        INIT.format(
            mounts="\n".join(mounts),
            checkout=shlex.quote(str(CHECKOUT)),
            command=shlex.join(command),
        )
    )
    (root / "init").chmod(0o755)
    names = "".join(f"{path.relative_to(root)}\n" for path in sorted(root.rglob("*")))
    pack = [root / "busybox", "cpio", "-o", "-H", "newc", "-F", scratch / "initramfs"]
    subprocess.run(pack, cwd=root, input=names, text=True, check=True, capture_output=True)


def boot(scratch, folders, timeout):
    """Run the guest to its end, and return pytest's exit status."""
    # Software emulation works on any machine, in a container or not.
    qemu = [QEMU, "-accel", "tcg", "-cpu", "Nehalem", "-smp", "2", "-m", "2G", "-nic", "none"]
    qemu += ["-nodefaults", "-display", "none", "-no-reboot"]
    qemu += ["-serial", "stdio", "-serial", f"file:{scratch / 'status'}"]
    qemu += ["-kernel", CACHE / "vmlinuz", "-initrd", scratch / "initramfs"]
    qemu += ["-append", "console=ttyS0 loglevel=3 panic=-1 mitigations=off"]
    for number, folder in enumerate(folders):
        path = str(folder).replace(",", ",,")
        options = "security_model=none,readonly=on,multidevs=remap"
        qemu += ["-virtfs", f"local,path={path},mount_tag=share{number},{options}"]
    try:
        subprocess.run(qemu, stdin=subprocess.DEVNULL, timeout=timeout, check=True)
    except subprocess.TimeoutExpired:
        sys.exit(f"\nThe guest was stopped after {timeout:g} s: --guest-timeout allows more")
    status = (scratch / "status").read_text().strip()
    if not status.isdigit():
        sys.exit("The guest ended before pytest did")
    return int(status)


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--guest-timeout", type=float, default=900, metavar="SECONDS")
    arguments, pytest_arguments = parser.parse_known_args()
    if not shutil.which(QEMU):
        sys.exit(f"{QEMU} is missing: run `apt-get install qemu-system-x86`")
    if not CACHE.exists():
        fetch()
    folders = shared_folders()
    with tempfile.TemporaryDirectory() as scratch:
        build_initramfs(Path(scratch), folders, pytest_arguments)
        return boot(Path(scratch), folders, arguments.guest_timeout)


if __name__ == "__main__":
    sys.exit(main())
