from types import SimpleNamespace

import pyopencl as cl
import pytest

import allocator_core as ac
from allocator_core.backends.opencl import devices
from allocator_core.backends.opencl.devices import choose_device, list_devices
from installing import output_of, without_drivers

TRY_TO_CHOOSE = """
import allocator_core as ac
from allocator_core.backends.opencl import devices
{before}
try:
    devices.choose_device()
except ac.BackendUnavailableError as error:
    print(error)
"""


def test_device_is_chosen_by_object_index_or_name():
    device = choose_device()
    record = next(each for each in list_devices() if each.name == device.name)
    assert record.error is None
    for choice in (device, record.index, device.name[1:].swapcase(), record.platform):
        assert choose_device(choice).name == device.name


@pytest.mark.parametrize("choice", [99, -1, "no such device"])
def test_choice_that_matches_nothing_lists_the_devices(choice):
    with pytest.raises(ac.BackendUnavailableError, match=r"matches.*Devices: 0: "):
        choose_device(choice)


@pytest.mark.parametrize("choice", [True, 0.0, b"cpu"])
def test_choice_of_another_type_is_refused(choice):
    with pytest.raises(TypeError, match="device must be"):
        choose_device(choice)


def test_pyopencl_ctx_chooses_and_never_falls_back(monkeypatch):
    device = choose_device()
    position = device.platform.get_devices().index(device)
    monkeypatch.setenv("PYOPENCL_CTX", f"{cl.get_platforms().index(device.platform)}:{position}")
    assert choose_device() == device
    monkeypatch.setenv("PYOPENCL_CTX", "0:99999")
    with pytest.raises(ac.BackendUnavailableError, match="PYOPENCL_CTX"):
        choose_device()
    assert choose_device(device.name) == device


def test_working_gpu_is_preferred_and_a_broken_one_is_passed_over(monkeypatch):
    def stand_in(name, kind):
        return SimpleNamespace(name=name, type=kind, platform=SimpleNamespace(name="stand-in"))

    kinds = {"cpu": cl.device_type.CPU, "bad": cl.device_type.GPU, "gpu": cl.device_type.GPU}
    monkeypatch.delenv("PYOPENCL_CTX", raising=False)
    monkeypatch.setattr(devices, "_all_devices", lambda: [stand_in(*k) for k in kinds.items()])
    monkeypatch.setattr(devices, "_fault", lambda each: "fails" if each.name == "bad" else None)
    assert choose_device().name == "gpu"
    with pytest.raises(ac.BackendUnavailableError, match="'bad' fails"):
        choose_device("bad")


@pytest.mark.parametrize(
    ("body", "reason"), [("", "gave a wrong answer"), ("nonsense", "can't run a kernel")]
)
def test_device_that_fails_the_probe_is_refused(body, reason):
    before = f"devices._PROBE = 'kernel void probe(global int *values, int factor) {{ {body} }}'"
    message = output_of(TRY_TO_CHOOSE.format(before=before))
    assert reason in message
    assert "allocator-core install-driver" in message


def test_no_driver_names_the_command(tmp_path):
    message = output_of(TRY_TO_CHOOSE.format(before=""), **without_drivers(tmp_path))
    assert "allocator-core install-driver" in message


@pytest.mark.parametrize("started", [True, False])
def test_forked_child_is_refused_only_after_the_driver_started(started):
    before = (
        f"import os\nif {started}: devices.choose_device()\n"
        "if os.fork(): os._exit(os.waitstatus_to_exitcode(os.wait()[1]))"
    )
    assert ("spawn" in output_of(TRY_TO_CHOOSE.format(before=before))) == started


@pytest.mark.parametrize(
    ("blinded", "message"), [(False, "can't be used in a process"), (True, "never finishes")]
)
def test_child_forked_after_plain_pyopencl_does_not_hang(blinded, message):
    before = (
        "import os\n[platform.get_devices() for platform in devices.load_platforms()]\n"
        f"devices._PROBE_SECONDS = 0.2\nif {blinded}: devices._FORKED_WITHOUT_EXEC = 0\n"
        "if os.fork(): os._exit(os.waitstatus_to_exitcode(os.wait()[1]))"
    )
    printed = output_of(TRY_TO_CHOOSE.format(before=before))
    assert "spawn" in printed
    assert message in printed


def test_a_machine_with_no_linker_still_gets_a_backend(tmp_path):
    program = """
        import allocator_core as ac
        with ac.open_backend() as backend:
            print(backend.allocate(8).size)
    """
    assert output_of(program, PATH=tmp_path, POCL_CACHE_DIR=tmp_path) == "8"
