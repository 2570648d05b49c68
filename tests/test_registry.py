import shutil
import sys

import pytest

import allocator_core as ac
from allocator_core import entry_points
from allocator_core.registry import build_allocator, find_factory
from installing import install_plugin, offering, output_of


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Install plugins on this process's path, for the length of a test."""
    monkeypatch.syspath_prepend(tmp_path)

    def install(distribution, source):
        return install_plugin(tmp_path, distribution, source)

    yield install
    monkeypatch.undo()
    for module in tmp_path.glob("*.py"):
        sys.modules.pop(module.stem, None)
    ac.list_plugins()


def errors_of(distribution):
    return [
        record.error
        for record in ac.list_plugins()
        if record.distribution == distribution and record.error
    ]


def test_samples_are_listed_with_their_distribution():
    listed = {(r.name, r.kind, r.distribution, r.error) for r in ac.list_plugins()}
    for name in ("aligned_malloc", "memfd", "cl_mem"):
        assert (name, "allocator", "allocator-core", None) in listed
    assert errors_of("allocator-core") == []


def test_import_loads_no_pluggy_and_listing_loads_no_opencl():
    output_of("""
        import sys, allocator_core as ac
        assert "pluggy" not in sys.modules
        import pluggy
        before = set(sys.modules)
        assert ac.load_allocator("aligned_malloc")
        # A listing may load it: from Python 3.11.9 on, `importlib.invalidate_caches` does.
        assert "importlib.metadata" not in set(sys.modules) - before
        assert ac.list_plugins()
        assert "pyopencl" not in sys.modules
    """)


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("import no_such_module", "No module named 'no_such_module'"),
        ("def (", "SyntaxError"),
        ("raise SystemExit(3)", "SystemExit: 3"),
        ("", "has no hook"),
        ("def allocator_core_allocators(): return {}", "lacks the @allocator_core.hookimpl"),
        ("@ac.hookimpl\ndef allocator_core_alocators(): ...", "unknown hook allocator_core_aloc"),
        ("@ac.hookimpl\ndef allocator_core_allocators(extra): ...", "extra"),
        (offering("1 / 0"), "ZeroDivisionError"),
        (offering("__import__('sys').exit()"), "SystemExit"),
        (offering("None"), "returned NoneType"),
        (offering("[Pages]"), "returned list"),
        (offering("{'x': Pages()}"), "a class or a function, not Pages"),
        (offering("{7: Pages}"), "7 is no valid name"),
        (offering("{'a:b': Pages}"), "no valid name"),
    ],
)
def test_broken_plugin_fails_alone_and_says_why(install, source, reason):
    install("bad-plugin", source)
    install("good-plugin", offering("{'good': Pages}"))

    (error,) = errors_of("bad-plugin")
    assert reason in error
    assert type(ac.load_allocator("good")).__name__ == "Pages"
    with pytest.raises(ac.PluginError, match="of bad-plugin is broken"):
        ac.load_allocator("x")


def test_malformed_metadata_fails_alone(install):
    (install("bad-plugin", "") / "entry_points.txt").write_text("[allocator_core]\nnonsense\n")
    assert "metadata" in errors_of("bad-plugin")[0]
    assert ac.load_allocator("memfd")


def test_metadata_that_is_not_text_hides_no_other_plugin(install):
    (install("bad-plugin", "") / "entry_points.txt").write_bytes(b"[console_scripts]\n\xff = a")
    install("good-plugin", offering("{'good': Pages}"))
    assert ac.load_allocator("good")


def test_misspelt_hook_spares_the_plugins_other_hook(install):
    typo = "@ac.hookimpl\ndef allocator_core_backend(): ..."
    install("half-right", offering("{'fine': Pages}") + typo)
    assert len(errors_of("half-right")) == 1
    assert ac.load_allocator("fine")


def test_built_in_name_survives_a_rival(install):
    install("a-rival", offering("{'memfd': Pages}"))
    assert "a-rival:memfd" in errors_of("a-rival")[0]
    assert errors_of("allocator-core") == []
    assert type(ac.load_allocator("memfd")).__name__ == "MemfdAllocator"
    assert type(ac.load_allocator("A_Rival:memfd")).__name__ == "Pages"


def test_name_claimed_twice_needs_its_distribution(install):
    install("twin-a", offering("{'twin': Pages}"))
    install("twin-b", offering("{'twin': Pages}"))
    assert errors_of("twin-a") == errors_of("twin-b") != []
    with pytest.raises(ac.PluginError, match="twin-a and twin-b"):
        ac.load_allocator("twin")
    assert type(ac.load_allocator("twin-b:twin")).__module__ == "twin_b"


def test_unknown_name_lists_the_known_ones():
    with pytest.raises(ac.PluginError, match=r"'memfb'.*aligned_malloc.*memfd"):
        ac.load_allocator("memfb")
    with pytest.raises(ac.PluginError, match=r"'memfd'.*host.*opencl"):
        find_factory("backend", "memfd")


def test_plugin_installed_later_is_found_and_hooks_run_once(install):
    ac.load_allocator("memfd")
    install("late", "calls = []" + offering("calls.append(1) or {'late': Pages}"))
    ac.load_allocator("late")
    ac.load_allocator("late")
    assert sys.modules["late"].calls == [1]


def test_context_goes_only_to_factories_that_name_it(install):
    maker = "def make(**seen):\n    made = Pages()\n    made.seen = seen\n    return made"
    answer = "{'plain': make, 'optional': lambda context=None: make(context=context)}"
    install("makers", maker + offering(answer))
    assert build_allocator("plain", {"name": 1}, "context").seen == {"name": 1}
    assert build_allocator("optional", {}, "context").seen == {"context": "context"}
    assert ac.load_allocator("optional").seen == {"context": None}
    with pytest.raises(ac.BackendUnavailableError, match="needs the opencl backend"):
        ac.load_allocator("cl_mem")


@pytest.mark.parametrize(
    "factory",
    [
        "lambda inner: ac.load_allocator(inner)",
        "lambda inner, context=None: ac.load_allocator(inner, context=context)",
        "lambda inner: ac.load_allocator('wrapper', inner=inner[1:]) if inner[0] == '+' "
        "else ac.load_allocator(inner)",
    ],
    ids=["bare", "with context", "twice"],
)
def test_one_line_wraps_any_plugin(install, open_backend, factory):
    install("wrapper", offering(f"{{'wrapper': {factory}}}"))
    prefix = "+" if "+" in factory else ""
    for inner in ("aligned_malloc", "memfd", "cl_mem"):
        backend = open_backend("opencl", "wrapper", allocator_options={"inner": prefix + inner})
        assert inner in type(backend.allocator).__module__
        assert backend.allocate(100).size == 100
    with pytest.raises(ac.BackendUnavailableError, match="needs the opencl backend"):
        open_backend("host", "wrapper", allocator_options={"inner": prefix + "cl_mem"})
    with pytest.raises(ac.BackendUnavailableError):
        ac.load_allocator("cl_mem")


def test_each_built_in_allocator_has_an_entry_point_of_its_name():
    own = [r for r in ac.list_plugins() if r.distribution == "allocator-core"]
    entries = {e.name for e in entry_points.declared() if e.distribution == "allocator-core"}
    assert {r.name if r.kind == "allocator" else "backends" for r in own} == entries


def test_a_built_in_name_imports_no_other_plugin(tmp_path):
    install_plugin(tmp_path, "slow", "print('imported')")
    program = "import allocator_core as ac; print(ac.open_backend('host', 'memfd').name)"
    assert output_of(program, PYTHONPATH=tmp_path) == "host"


def test_a_plugin_in_a_zip_file_is_found(tmp_path):
    (site := tmp_path / "site").mkdir()
    install_plugin(site, "zipped", offering("{'zipped': Pages}"))
    archive = shutil.make_archive(tmp_path / "plugins", "zip", site)
    program = "import allocator_core as ac; print(ac.load_allocator('zipped').__module__)"
    assert output_of(program, PYTHONPATH=archive) == "zipped"


def test_entry_points_are_read_as_tools_write_them(install):
    hooks = "class Hooks:\n    allocator_core_allocators = staticmethod(ac.hookimpl(lambda: TABLE))"
    info = install("dotted-name", "TABLE = {'dotted': Pages}\n" + hooks)
    lines = ["[console_scripts]", "a = b:c", "", "[allocator_core]", "# a comment"]
    lines += ["my plugin=dotted_name : Hooks [extra]", "[allocator_core.other]", "d = e"]
    (info / "entry_points.txt").write_text("\r\n".join(lines))
    assert errors_of("dotted-name") == []
    assert ac.load_allocator("Dotted.Name:dotted")


def test_unknown_option_lists_the_known_ones():
    with pytest.raises(TypeError, match=r"'aligned_malloc'.*'huge'.*huge_pages"):
        ac.load_allocator("aligned_malloc", huge=True)


@pytest.mark.parametrize(
    ("factory", "reason"),
    [
        ("object", "returned object, not an ICustomAllocator"),
        ("ac.ICustomAllocator", "abstract"),
        ("lambda: open('/no/such/device')", "FileNotFoundError"),
    ],
)
def test_faulty_factory_raises_plugin_error(install, factory, reason):
    install("faulty-factory", offering(f"{{'faulty': {factory}}}"))
    with pytest.raises(ac.PluginError, match=reason):
        ac.load_allocator("faulty")
