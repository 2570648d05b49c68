import json

from installing import COMMAND, install_plugin, offering, output_of, run, without_drivers


def listed(**variables):
    done = run(COMMAND, "list", "--json", **variables)
    assert done.returncode == 0, done.stderr
    survey = json.loads(done.stdout)
    return {section: {e["name"]: e for e in entries} for section, entries in survey.items()}


def test_json_shows_what_works_and_why_the_rest_does_not(tmp_path):
    install_plugin(tmp_path, "noisy", "print('hello')\nimport no_such_module")
    install_plugin(tmp_path, "camera", offering("{'camera': lambda: open('/no/camera')}"))
    survey = listed(PYTHONPATH=tmp_path)

    assert {"host", "opencl"} <= set(survey["allocators"]["memfd"]["backends"])
    assert survey["allocators"]["cl_mem"]["backends"] == ["opencl"]
    assert "/no/camera" in survey["allocators"]["camera"]["error"]
    assert survey["broken_plugins"]["plugin"]["distribution"] == "noisy"
    assert survey["backends"]["opencl"]["error"] is None
    assert None in [device["error"] for device in survey["devices"].values()]


def test_without_a_driver_it_names_the_command(tmp_path):
    survey = listed(**without_drivers(tmp_path))
    assert survey["devices"] == {}
    assert "install-driver" in survey["backends"]["opencl"]["error"]
    assert "opencl" in survey["allocators"]["cl_mem"]["error"]
    assert survey["allocators"]["aligned_malloc"]["error"] is None


def test_tables_show_a_plugins_words_as_they_are(tmp_path):
    install_plugin(tmp_path, "bad", "raise OSError('[/bold] :smile:')")
    done = run(COMMAND, "list", PYTHONPATH=tmp_path, COLUMNS=200)
    assert done.returncode == 0, done.stderr
    assert "aligned_malloc" in done.stdout
    assert "[/bold] :smile:" in done.stdout


def test_command_starts_without_the_heavy_libraries():
    output_of("""
        import sys, allocator_core.cli.commands
        assert not {"pyopencl", "PIL", "rattler"} & set(sys.modules)
    """)
