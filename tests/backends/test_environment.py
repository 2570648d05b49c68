"""ALLOCATOR_CORE_ALLOCATOR and its options."""

import json

import pytest

import allocator_core as ac
from allocator_core.backends.host import HostBackend
from installing import COMMAND, install_plugin, offering, output_of, run
from support import Ledger

NAME, OPTIONS = "ALLOCATOR_CORE_ALLOCATOR", "ALLOCATOR_CORE_ALLOCATOR_OPTIONS"


def test_it_serves_each_backend_that_names_none(monkeypatch, open_backend, backend_name):
    monkeypatch.setenv(NAME, "memfd")
    backend = open_backend(backend_name)
    assert (backend.allocator_name, backend.allocate(1).source) == ("memfd", ac.MemorySource.DmaBuf)


def test_it_serves_a_backend_that_is_built_directly(monkeypatch):
    monkeypatch.setenv(NAME, "memfd")
    assert HostBackend().allocator_name == "memfd"


def test_a_named_allocator_ignores_both(monkeypatch, open_backend):
    monkeypatch.setenv(NAME, "nonesuch")
    monkeypatch.setenv(OPTIONS, "nonsense")
    assert open_backend("host", "memfd").allocator_name == "memfd"
    assert open_backend("host", Ledger()).allocator_name == "Ledger"


def test_empty_values_are_no_values(monkeypatch, open_backend):
    monkeypatch.setenv(NAME, "")
    monkeypatch.setenv(OPTIONS, " ")
    assert open_backend("host").allocator_name == "aligned_malloc"


def test_the_programs_options_win(monkeypatch, open_backend):
    monkeypatch.setenv(NAME, "memfd")
    monkeypatch.setenv(OPTIONS, '{"protected": true}')
    assert open_backend("opencl", protected_mode=True).allocate(1).protected
    assert not open_backend("host", allocator_options={"protected": False}).allocate(1).protected


def test_options_alone_go_to_the_default(monkeypatch):
    monkeypatch.setenv(OPTIONS, '{"huge": false}')
    with pytest.raises(TypeError, match=f"'aligned_malloc'.*huge_pages.*sets {OPTIONS}"):
        ac.open_backend("host")


def test_auto_takes_a_backend_that_suits_it(monkeypatch, open_backend):
    monkeypatch.setenv(NAME, "cl_mem")
    assert open_backend("auto").name == "opencl"
    with pytest.raises(ac.BackendUnavailableError, match=f"needs the opencl backend.*{NAME}"):
        ac.open_backend("host")


def test_auto_passes_over_a_backend_that_would_stage_it():
    program = "import allocator_core as ac; print(ac.open_backend(require_zero_copy=True))"
    printed = output_of(program, PYOPENCL_CTX="no such platform", **{NAME: "memfd"})
    assert printed == "<host backend on 'memfd'>"


@pytest.mark.parametrize(
    ("variable", "value", "error"),
    [(NAME, "memfb", ac.PluginError), (OPTIONS, "a=1", ValueError), (OPTIONS, "[1]", ValueError)],
)
def test_a_mistake_names_its_variable(monkeypatch, variable, value, error):
    monkeypatch.setenv(variable, value)
    with pytest.raises(error, match=variable):
        ac.open_backend()


def test_a_plugin_may_open_a_backend_of_its_own(tmp_path):
    factory = "lambda: print(ac.open_backend('host').allocator_name) or Pages()"
    install_plugin(tmp_path, "nested", offering(f"{{'nested': {factory}}}"))
    program = "import allocator_core as ac; print(ac.open_backend('host').allocator_name)"
    assert output_of(program, PYTHONPATH=tmp_path, **{NAME: "nested"}) == "aligned_malloc\nnested"


def test_the_packages_own_backends_ignore_it():
    broken = {NAME: "nonesuch", OPTIONS: "nonsense"}
    program = """
        import pickle, allocator_core as ac
        tensor = ac.open_backend("host", "memfd").tensor(4, "uint8")
        print(pickle.loads(pickle.dumps(tensor)).shape)
    """
    assert output_of(program, **broken) == "(4,)"
    survey = json.loads(run(COMMAND, "list", "--json", **broken).stdout)
    assert {"name": "host", "distribution": "allocator-core", "error": None} in survey["backends"]
    assert run(COMMAND, "demo", "--backend", "host", **broken).returncode == 0
