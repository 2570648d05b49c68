import os
import re
import shlex
import subprocess
import time
from pathlib import Path

import pytest

from allocator_core.backends.opencl.driver import visible
from installing import COMMAND, environment, output_of, run, without_drivers

SHOW_DRIVER = """
import os
before = dict(os.environ)
from allocator_core.backends.opencl.devices import choose_device, list_devices
choose_device()
list_devices()
assert os.environ.get("OCL_ICD_VENDORS") == before.get("OCL_ICD_VENDORS")
print({line.split(None, 5)[5].strip() for line in open("/proc/self/maps") if "libpocl.so" in line})
"""


def drivers_the_loader_sees():
    return {file.read_text().strip() for file in Path(os.environ["OCL_ICD_VENDORS"]).iterdir()}


@pytest.fixture
def vendors(tmp_path, monkeypatch):
    (tmp_path / "gpu.icd").write_text("libgpu.so\n")
    (tmp_path / "pocl.icd").write_text("libpocl.so.2\n")
    monkeypatch.delenv("OCL_ICD_VENDORS", raising=False)
    monkeypatch.delenv("OCL_ICD_FILENAMES", raising=False)
    return tmp_path


@pytest.mark.guest
def test_other_vendors_stay_and_the_systems_pocl_gives_way(vendors, monkeypatch):
    monkeypatch.setenv("OPENCL_VENDOR_PATH", str(vendors))
    with visible(Path("/ours/libpocl.so")):
        assert drivers_the_loader_sees() == {"libgpu.so", "/ours/libpocl.so"}
    assert "OCL_ICD_VENDORS" not in os.environ


def test_pocl_that_the_user_names_is_left_alone(vendors, monkeypatch):
    monkeypatch.setenv("OCL_ICD_VENDORS", str(vendors))
    with visible(Path("/ours/libpocl.so")):
        assert drivers_the_loader_sees() == {"libgpu.so", "libpocl.so.2"}


def test_nothing_is_installed_when_a_device_works():
    done = run(COMMAND, "install-driver")
    assert done.returncode == 0
    assert done.stdout.startswith("Nothing to install")


def test_missing_extra_is_named(tmp_path):
    (tmp_path / "rattler.py").write_text("raise ImportError")
    done = run(COMMAND, "install-driver", PYTHONPATH=tmp_path, **without_drivers(tmp_path))
    assert done.returncode == 1
    assert "pip install py-rattler" in done.stderr


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """A machine on which one install was killed half-way, and then two ran at once."""
    machine = without_drivers(tmp_path_factory.mktemp("machine"))
    home = machine["XDG_DATA_HOME"] / "allocator-core/driver"

    def start():
        command = [COMMAND, "install-driver"]
        return subprocess.Popen(command, env=environment(**machine), stdout=subprocess.DEVNULL)

    with start() as killed:
        while killed.poll() is None and not (home / "pocl/lib").exists():
            time.sleep(0.01)
        killed.kill()
    assert not (home / "libpocl.so").is_symlink()
    assert [install.wait() for install in [start(), start()]] == [0, 0]
    assert sorted(os.listdir(home)) == ["libpocl.so", "lock", "pocl"]
    return machine


@pytest.mark.slow
@pytest.mark.parametrize("system_drivers", ["hidden", "visible"])
def test_installed_driver_is_found_and_is_the_only_pocl(installed, system_drivers):
    machine = installed if system_drivers == "hidden" else installed | {"OCL_ICD_VENDORS": ""}
    library = installed["XDG_DATA_HOME"] / "allocator-core/driver/libpocl.so"
    assert output_of(SHOW_DRIVER, **machine) == str({str(library.resolve())})


@pytest.mark.slow
def test_program_that_asked_the_loader_first_gets_advice_that_works(installed):
    program = """
        import contextlib, pyopencl as cl, allocator_core as ac
        from allocator_core.backends.opencl.devices import choose_device
        with contextlib.suppress(cl.Error):
            cl.get_platforms()
        try:
            print(bool(choose_device()))
        except ac.BackendUnavailableError as error:
            print(error)
    """
    advice = re.search(r"OCL_ICD_VENDORS=(.*)\. Otherwise", output_of(program, **installed))
    (library,) = shlex.split(advice[1])
    assert output_of(program, **installed | {"OCL_ICD_VENDORS": library}) == "True"
