"""Runs the demo and part of the tests on an emulated arm64 with 16 KiB pages, as a Raspberry Pi 5.

The package is cross-compiled for Debian's Python there. Other arguments go to pytest, and replace
the demo and the usual choice of tests.
"""

import compileall
import hashlib
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))
import guests

CACHE = guests.CACHE / "arm-guest"
BUILD = guests.CHECKOUT / "build/arm"
QEMU, COMPILER = "qemu-system-aarch64", "aarch64-linux-gnu-gcc"
TOOLS = "qemu-system-arm gcc-aarch64-linux-gnu libc6-dev-arm64-cross"
MODULES = ["9pnet_virtio", "9p"]
KERNEL_OPTIONS = ["CONFIG_ARM64_16K_PAGES=y", "CONFIG_UDMABUF=y"]
# PoCL links each kernel with gcc's files.
PACKAGES = ["python3", "libpython3-dev", "pocl-opencl-icd", "gcc", "coreutils", "dash"]
TEST_REQUIREMENTS = ["hypothesis", "pytest", "pytest-timeout"]
PYTHON = "/usr/bin/python3"
COMMAND = f"#!{PYTHON}\nfrom allocator_core.cli import main\nmain()\n"

HOST_TESTS = [
    "tests/system",
    "tests/pool",
    "tests/regions/test_region.py",
    "tests/imports",
    "tests/tensors",
    "tests/plugins",
    "tests/diagnostics/test_guards.py",
    "tests/interop/test_numpy_arrays.py",
    "tests/sharing/test_transfer.py",
    "tests/dmabuf",
]
OPENCL_TESTS = ["tests/backends/test_arm_nn.py", "tests/regions/test_region.py", "tests/dmabuf"]
# Emulated, these take minutes, mostly to start Python, and have nothing to do with the CPU.
COSTLY = (
    "test_lifecycle or test_intervals or test_interrupts or test_indexing or million or linear_time"
    " or allocator_error or ml_dtypes_loads or unlucky_cycle or running_out_of_descriptors"
    " or (lets_go_of_idle_memory and None)"
)
# The guest has neither cuda-bindings nor `cc`.
LACKING = "test_cuda or never_take_the_gil"
USUAL_RUNS = [
    [*HOST_TESTS, "-k", f"not (opencl or gles or cl_mem or {COSTLY} or {LACKING})"],
    [*OPENCL_TESTS, "-k", "opencl and not (mapped or discrete or cl_mem or cuda)"],
]


def cached(name, contents, fetch):
    """The folder that `fetch` fills, once for each list of contents."""
    folder = CACHE / f"{name}-{hashlib.sha256(repr(contents).encode()).hexdigest()[:8]}"
    if not folder.exists():
        with guests.filling(folder) as new:
            fetch(new)
        for outdated in set(CACHE.glob(f"{name}-*")) - {folder}:
            shutil.rmtree(outdated)
    return folder


def apt_for_arm(state):
    """Options that give apt lists of its own: that needs no root, and changes nothing here."""
    for folder in "lists/partial", "archives/partial":
        (state / folder).mkdir(parents=True)
    (state / "status").touch()
    options = ["-oAPT::Architecture=arm64", "-oAPT::Architectures=arm64"]
    options += [f"-oDir::State={state}", f"-oDir::State::status={state}/status"]
    options += [f"-oDir::Cache={state}", "-oDebug::NoLocking=1"]
    # A source that we don't need may be out of reach. The next step fails if Debian's is.
    subprocess.run(["apt-get", *options, "update", "-qq"], check=False)
    return options


def fetch_system(kept):
    with tempfile.TemporaryDirectory(dir=kept.parent) as state:
        apt = apt_for_arm(Path(state))
        guests.fetch_kernel(kept, "arm64-16k", MODULES, KERNEL_OPTIONS, apt)
        install = ["install", "-qq", "--download-only", "--no-install-recommends", *PACKAGES]
        subprocess.run(["apt-get", *apt, *install], check=True)
        for package in Path(state, "archives").glob("*.deb"):
            subprocess.run(["dpkg", "-x", package, kept / "files"], check=True)
    for name in "bin", "sbin", "lib":  # Installing would merge these.
        if (folder := kept / "files" / name).is_dir() and not folder.is_symlink():
            subprocess.run(["cp", "-aln", folder, kept / "files/usr"], check=False)
    (kept / "files/usr/bin/allocator-core").write_text(COMMAND)
    (kept / "files/usr/bin/allocator-core").chmod(0o755)
    # Emulated, compiling the standard library would take longer than many a test.
    compileall.compile_dir(kept / f"files/usr/lib/python{python_version(kept)}", quiet=2)


def python_version(system):
    return (system / "files/usr/bin/python3").readlink().name.removeprefix("python")


def fetch_wheels(kept, requirements, version):
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--only-binary=:all:"]
    pip += ["--target", kept, "--python-version", version]
    pip += [f"--platform=manylinux{tag}_aarch64" for tag in ("2014", "_2_27", "_2_28")]
    subprocess.run([*pip, *requirements], check=True)


def cross_compile(system, wheels):
    """Build the package with its entry points, and return the folder that holds both."""
    version, headers, library = python_version(system), system / "files/usr/include", BUILD / "lib"
    for module in library.rglob("*.py"):
        # What an earlier build made of a module that has changed or gone mustn't stand in for it.
        name = module.relative_to(library)
        source = guests.CHECKOUT / name
        if not (source.exists() and source.read_bytes() == module.read_bytes()):
            for stale in module.parent.glob(f"{module.stem}.*"):
                stale.unlink()
    flags = ["-O0", f"-I{headers}/python{version}", f"-I{wheels}/numpy/_core/include"]
    variables = {
        "CC": COMPILER,
        "LDSHARED": f"{COMPILER} -shared",
        "CFLAGS": shlex.join([*flags, f"-idirafter{headers}"]),
        "SETUPTOOLS_EXT_SUFFIX": f".cpython-{version.replace('.', '')}-aarch64-linux-gnu.so",
    }
    library.mkdir(parents=True, exist_ok=True)
    setup = [sys.executable, "setup.py", "--quiet", "egg_info", "--egg-base", "build/arm/lib"]
    setup += ["build", "--build-base", BUILD, "--build-lib", library]
    subprocess.run(setup, cwd=guests.CHECKOUT, env=os.environ | variables, check=True)
    compileall.compile_dir(library, quiet=2)
    return library


def main():
    timeout, arguments = guests.parse_arguments(__doc__, timeout=2400)
    for program in QEMU, COMPILER:
        guests.require(program, TOOLS)
    system = cached("system", [MODULES, PACKAGES, COMMAND], fetch_system)
    project = tomllib.loads((guests.CHECKOUT / "pyproject.toml").read_text())["project"]
    wanted = [*project["dependencies"], *TEST_REQUIREMENTS], python_version(system)
    wheels = cached("wheels", wanted, lambda kept: fetch_wheels(kept, *wanted))
    library = cross_compile(system, wheels)
    guest = guests.Guest(
        qemu=[QEMU, "-M", "virt", "-cpu", "cortex-a76", "-m", "4G"],
        console="ttyAMA0",
        kernel=system,
        devices=["/dev/udmabuf"],
        folders={
            Path("/usr"): system / "files/usr",
            Path("/etc"): system / "files/etc",
            Path("/wheels"): wheels,
            guests.CHECKOUT: guests.CHECKOUT,
        },
        # The last keeps the checkout's own package, which is built for this machine, off the path.
        variables={
            "HOME": "/tmp",
            "PATH": "/usr/bin",
            "PYTHONPATH": f"{library}:/wheels",
            "PYTHONSAFEPATH": "1",
        },
    )
    if arguments:
        return guest.run([guests.pytest_command(PYTHON, *arguments)], timeout)
    tests = [guests.pytest_command(PYTHON, "-q", "-m", "not slow", *run) for run in USUAL_RUNS]
    return guest.run([["allocator-core", "demo", "--backend", "opencl"], *tests], timeout)


if __name__ == "__main__":
    sys.exit(main())
