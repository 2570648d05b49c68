"""Boots a Debian kernel in QEMU, and runs commands there on read-only folders of this machine."""

import argparse
import contextlib
import dataclasses
import lzma
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import platformdirs

CHECKOUT = Path(__file__).resolve().parents[1]
CACHE = platformdirs.user_cache_path("allocator-core")

INIT = """#!/busybox sh
set -e
/busybox mkdir -p /proc /sys /dev /tmp /results
/busybox mount -t proc proc /proc
/busybox mount -t sysfs sysfs /sys
/busybox mount -t devtmpfs devtmpfs /dev
/busybox mkdir /dev/shm
{setup}
/busybox mount -t 9p -o trans=virtio results /results
cd {checkout}
status=0
{commands}
echo $status >/results/status
/busybox poweroff -f
"""


@contextlib.contextmanager
def filling(folder):
    """Yields an empty folder, which takes the place of `folder` only if the block ends well."""
    print(f"Fetching into {folder}", flush=True)
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        Path(scratch, "new").mkdir()
        yield Path(scratch, "new")
        Path(scratch, "new").rename(folder)


def newest_kernel_package(flavour, apt_options):
    pattern = f"^linux-image-[0-9]+[.][0-9]+[.].*[0-9]-{flavour}$"
    found = subprocess.check_output(
        ["apt-cache", *apt_options, "search", "--names-only", pattern], text=True
    )
    names = [line.split()[0] for line in found.splitlines()]
    if not names:
        sys.exit(f"apt lists no Debian kernel for {flavour}: run `apt-get update`")
    return max(names, key=lambda name: [int(number) for number in re.findall(r"\d+", name)])


def load_order(folder, wanted):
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

    for name in wanted:
        add(name)
    return images


def fetch_kernel(kept, flavour, modules, required_options, apt_options=()):
    """Put a kernel in `kept`, with the fixed part of the guest's root folder."""
    kernel = newest_kernel_package(flavour, apt_options)
    with tempfile.TemporaryDirectory(dir=kept.parent) as scratch:
        unpacked = Path(scratch, "unpacked")
        download = ["apt-get", *apt_options, "download", "-qq", kernel, "busybox-static"]
        subprocess.run(download, cwd=scratch, check=True)
        for package in Path(scratch).glob("*.deb"):
            subprocess.run(["dpkg", "-x", package, unpacked], check=True)
        options = next(unpacked.glob("boot/config-*")).read_text().splitlines()
        if missing := [option for option in required_options if option not in options]:
            sys.exit(f"{kernel}, the newest kernel that apt lists, lacks {', '.join(missing)}")
        (kept / "root/modules").mkdir(parents=True)
        for number, (name, image) in enumerate(load_order(unpacked, modules).items()):
            (kept / f"root/modules/{number:02}-{name}.ko").write_bytes(image)
        shutil.copy(next(unpacked.glob("**/bin/busybox")), kept / "root")
        shutil.copy(next(unpacked.glob("boot/vmlinuz-*")), kept / "vmlinuz")


def pytest_command(python, *arguments):
    # Both plugins would write into the checkout.
    command = [python, "-m", "pytest", "-p", "no:cacheprovider", "-p", "no:hypothesispytest"]
    return [*command, "--color", "yes" if sys.stdout.isatty() else "no", *arguments]


def parse_arguments(description, timeout):
    """The seconds that the guest may take, and the arguments for pytest."""
    parser = argparse.ArgumentParser(description=description, allow_abbrev=False)
    parser.add_argument("--guest-timeout", type=float, default=timeout, metavar="SECONDS")
    arguments, others = parser.parse_known_args()
    return arguments.guest_timeout, others


def require(program, packages):
    if not shutil.which(program):
        sys.exit(f"{program} is missing: run `apt-get install --no-install-recommends {packages}`")


def initramfs(root):
    """The folder in cpio's "newc" format. The guest's own cpio may not run on this machine."""
    archive = bytearray()

    def add(name, mode, contents, number):
        fields = number, mode, 0, 0, 1, 0, len(contents), 0, 0, 0, 0, len(name) + 1, 0
        for part in (b"070701" + b"%08x" * 13 % fields + name + b"\0", contents):
            archive.extend(part + bytes(-len(part) % 4))

    for number, path in enumerate(sorted(root.rglob("*")), 1):
        if path.is_symlink():
            contents = bytes(path.readlink())
        else:
            contents = path.read_bytes() if path.is_file() else b""
        add(bytes(path.relative_to(root)), path.lstat().st_mode, contents, number)
    add(b"TRAILER!!!", 0, b"", 0)
    return archive


@dataclasses.dataclass
class Guest:
    qemu: list[str]
    """The program, with the options that choose the machine."""
    console: str
    kernel: Path
    """A folder that `fetch_kernel` filled."""
    devices: list[str]
    """Without one of these the tests would be left out, so the guest fails instead."""
    folders: dict[Path, Path]
    """For each place in the guest, the folder of this machine that is seen there."""
    variables: dict[str, str]
    module_options: dict[str, str] = dataclasses.field(default_factory=dict)

    def run(self, commands, timeout):
        """Run each command in the checkout. Return the status of the last that failed, or 0."""
        with tempfile.TemporaryDirectory() as name:
            scratch = Path(name)
            root = shutil.copytree(self.kernel / "root", scratch / "root")
            for folder in "bin", "sbin", "lib", "lib64":
                (root / folder).symlink_to(f"usr/{folder}")
            (root / "init").write_text(self._init(commands))
            (root / "init").chmod(0o755)
            (scratch / "initramfs").write_bytes(initramfs(root))
            (scratch / "results").mkdir()
            try:
                qemu = self._qemu_command(scratch)
                subprocess.run(qemu, stdin=subprocess.DEVNULL, timeout=timeout, check=True)
            except subprocess.TimeoutExpired:
                sys.exit(f"\nThe guest was stopped after {timeout:g} s: see --guest-timeout")
            if not (scratch / "results/status").exists():
                sys.exit("The guest ended before its commands did")
            return int((scratch / "results/status").read_text())

    def _init(self, commands):
        setup = []
        for module in sorted((self.kernel / "root/modules").iterdir()):
            options = self.module_options.get(module.stem.partition("-")[2], "")
            setup.append(f"/busybox insmod /modules/{module.name} {options}")
        setup.append(f"/busybox ls {shlex.join(self.devices)} >/dev/null")
        for number, place in enumerate(map(shlex.quote, map(str, self.folders))):
            options = "trans=virtio,ro,cache=loose,msize=512000"
            setup.append(f"/busybox mkdir -p {place}")
            setup.append(f"/busybox mount -t 9p -o {options} share{number} {place}")
        variables = {**self.variables, "XDG_CACHE_HOME": "/tmp"}
        env = ["/usr/bin/env", *map("=".join, variables.items())]
        lines = [f"{shlex.join([*env, *command])} </dev/null || status=$?" for command in commands]
        checkout = shlex.quote(str(CHECKOUT))
        return INIT.format(setup="\n".join(setup), checkout=checkout, commands="\n".join(lines))

    def _qemu_command(self, scratch):
        # Software emulation works on any machine, in a container or not.
        qemu = [*self.qemu, "-accel", "tcg", "-smp", "2", "-nic", "none"]
        qemu += ["-nodefaults", "-display", "none", "-no-reboot", "-serial", "stdio"]
        qemu += ["-kernel", self.kernel / "vmlinuz", "-initrd", scratch / "initramfs"]
        qemu += ["-append", f"console={self.console} loglevel=3 panic=-1 mitigations=off"]
        shares = {f"share{n},readonly=on": path for n, path in enumerate(self.folders.values())}
        for tag, folder in {**shares, "results": scratch / "results"}.items():
            path = str(folder).replace(",", ",,")
            options = "security_model=none,multidevs=remap"
            qemu += ["-virtfs", f"local,path={path},{options},mount_tag={tag}"]
        return qemu
