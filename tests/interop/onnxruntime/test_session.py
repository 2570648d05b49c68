import ctypes
import gc
import queue
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import allocator_core as ac
from support import IS_FREE_THREADED, KIB, MIB, Ledger, eventually, run_python

ort = pytest.importorskip("onnxruntime")
import onnx  # noqa: E402

import onnx_models as models  # noqa: E402
from allocator_core.interop.onnxruntime import api, callbacks, open_session  # noqa: E402
from onnx_models import WEIGHT_BYTES, expected, layers, rows, threads  # noqa: E402

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
PRELUDE = """
        import sys, threading, time, onnxruntime as ort
        from allocator_core.interop.onnxruntime import open_session
        from onnx_models import *
        ort.set_default_logger_severity(4)
"""


@pytest.fixture
def host(open_backend):
    return open_backend("host")


def holds(backend, weight_count):
    return 0 <= backend.stats().live_bytes - weight_count * WEIGHT_BYTES < 16 * KIB


def saved_with_external_data(folder):
    path = folder / "model.onnx"
    model = onnx.load_from_string(layers("Add"))
    onnx.save(model, path, save_as_external_data=True, location="w" * 150)
    return path


@pytest.mark.parametrize("name", ["host", "opencl"])
def test_results_are_the_runtimes_own(open_backend, name):
    session = open_session(layers(), open_backend(name, "aligned_malloc"))
    assert isinstance(session, ort.InferenceSession)
    for count in (3, 700, 0, 1, 700):
        (result,) = session.run(None, rows(count))
        np.testing.assert_array_equal(result, expected(layers(), rows(count)))


def in_ort_format(model, folder):
    options = threads(1)
    options.optimized_model_filepath, options.log_severity_level = str(folder / "saved.ort"), 4
    ort.InferenceSession(model, options)
    return folder / "saved.ort"


def test_repacked_weights_are_on_the_backend_and_the_others_are_not(host):
    session = open_session(layers("MatMul"), host)
    assert holds(host, 2)
    session = open_session(layers("Add"), host)
    assert holds(host, 0)
    del session
    assert host.stats().live_bytes == 0


@pytest.mark.parametrize(
    ("model", "count"),
    [(layers("MatMul"), 2), (layers("Add"), 2), (models.convolution(), 1)],
    ids=["repacked", "as stored", "optimised"],
)
def test_an_ort_file_has_each_weight_on_the_backend_once(host, tmp_path, model, count):
    saved = in_ort_format(model, tmp_path)
    for form in saved, saved.read_bytes():
        session = open_session(form, host)
        assert holds(host, count)
        del session


def test_every_form_of_file_loads(host, tmp_path):
    (tmp_path / "plain é.onnx").write_bytes(layers("Add"))
    saved = str(in_ort_format(layers("Add"), tmp_path))
    for model in tmp_path / "plain é.onnx", saved_with_external_data(tmp_path), saved:
        session = open_session(model, host)
        assert np.array_equal(session.run(None, rows(1))[0], expected(layers("Add"), rows(1)))


def test_equal_constants_that_are_listed_as_inputs_stay_optional(host):
    nodes = [
        onnx.helper.make_node("Mul", ["x", "a"], ["m"]),
        onnx.helper.make_node("Add", ["m", "b"], ["y"]),
    ]
    inputs, two = [models.value(name, [1]) for name in "xab"], np.full(1, 2, np.float32)
    model = onnx.load_from_string(
        models.model(nodes, inputs, [models.value("y", [1])], a=two, b=two)
    )
    model.ir_version = 3
    session = open_session(model.SerializeToString(), host)
    assert session.run(None, {"x": np.ones(1, np.float32)})[0] == 4


def test_a_load_peaks_near_a_plain_one(tmp_path):
    (tmp_path / "model.onnx").write_bytes(layers(count=48))
    peaks = []
    for load in "ort.InferenceSession(path)", "open_session(path, ac.open_backend('host'))":
        status = run_python(f"""{PRELUDE}
        path = {str(tmp_path / "model.onnx")!r}
        session = {load}
        print(open("/proc/self/status").read())
        """)
        peaks.append(int(status.split("VmHWM:")[1].split()[0]))
    assert peaks[1] < 1.15 * peaks[0]


@pytest.mark.guest
def test_a_runtime_without_our_version_of_the_c_api_is_refused(monkeypatch):
    get_api = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_uint32)(lambda version: None)
    for base in 0, ctypes.addressof(get_api):
        monkeypatch.setattr(callbacks, "api_base", lambda base=base: base)
        with pytest.raises(ac.BackendUnavailableError, match="version 9 of its C API"):
            api.Api()


def test_metadata_stays(host):
    model = onnx.load_from_string(layers())
    onnx.helper.set_model_props(model, {"labels": "cat,dog"})
    session = open_session(model.SerializeToString(), host)
    assert session.get_modelmeta().custom_metadata_map == {"labels": "cat,dog"}
    assert session.get_modelmeta().graph_name == "test"
    assert session.get_inputs()[0].shape == ["n", models.WIDTH]


@pytest.mark.guest
def test_options_apply_and_can_be_used_again(host, capfd):
    options = threads(3)
    for _ in range(2):
        assert open_session(layers(), host, options).get_session_options().intra_op_num_threads == 3
    assert (options.optimized_model_filepath, options.enable_mem_pattern) == ("", True)
    plain = ort.InferenceSession(layers(), options)
    plain.run(None, rows(2000))
    assert host.stats().peak_bytes < 4 * MIB
    assert capfd.readouterr() == ("", "")


def test_set_providers_stays_on_the_backend(host):
    session = open_session(layers(), host)
    session.set_providers(["CPUExecutionProvider"])
    assert holds(host, 2)


def test_intermediates_and_results_count_and_go_back_by_themselves(open_backend):
    backend = open_backend("host", cache_seconds=0.02)
    session = open_session(layers(), backend)
    (result,) = session.run(None, rows(4096))
    assert holds(backend, 2 + 8)
    assert backend.stats().peak_bytes >= 18 * MIB
    del result
    eventually(lambda: backend._pool.reserved_bytes < 3 * MIB)


def test_the_tracer_names_the_callers_lines(host):
    with ac.Tracer(host) as tracer:
        session = open_session(layers(), host)
        session.run(None, rows(100))
    trace = tracer.snapshot()
    assert trace.peak_bytes == host.stats().peak_bytes
    assert {site.file for site in trace.sites} == {__file__}


def test_guards_find_nothing_wrong(open_backend):
    backend = open_backend("host", debug=True)
    session = open_session(layers(), backend)
    assert np.array_equal(session.run(None, rows(9))[0], expected(layers(), rows(9)))
    backend.finish()


@pytest.mark.guest
def test_each_backend_has_its_own_sessions(open_backend):
    def load(count):
        backend = open_backend("host")
        return backend, open_session(layers(count=count), backend, threads(1))

    with ThreadPoolExecutor(3) as pool:
        loaded = list(pool.map(load, (1, 2, 3)))
    loaded[0][1].run(None, rows(4096))
    assert all(holds(backend, count) for count, (backend, _) in enumerate(loaded, 1))
    assert [backend.stats().peak_bytes > 8 * MIB for backend, _ in loaded] == [True, False, False]
    loaded[0][0].close()
    later, _session = load(4)
    assert holds(later, 4)


def test_a_session_keeps_its_backend_open():
    session = open_session(layers(), ac.open_backend("host", limit=4 * MIB))
    gc.collect()
    with pytest.raises(ac.OutOfMemoryError):
        session.run(None, rows(4096))


def test_sessions_and_results_outlive_the_backend_and_then_let_the_plugin_go():
    ledger = Ledger()
    with ac.open_backend("host", ledger) as backend:
        session = open_session(layers(), backend)
        (before,) = session.run(None, rows(64))
    with pytest.raises(ac.BackendUnavailableError, match="closed"):
        open_session(layers(), backend)
    (after,) = session.run(None, rows(64))
    del session, backend
    assert ledger.live
    assert np.array_equal(before, expected(layers(), rows(64)))
    before = before.copy()
    assert not ledger.live
    plugin = weakref.ref(ledger)
    del ledger
    gc.collect()
    assert plugin() is None
    assert np.array_equal(before, after)


def test_a_session_without_weights_runs_after_its_pool_has_gone():
    with ac.open_backend("host") as backend:
        session = open_session(models.unary("Neg"), backend)
    assert session.run(None, {"x": np.ones(3, np.float32)})[0].tolist() == [-1] * 3


@pytest.mark.parametrize("parallel", ["0", "1"])
@pytest.mark.parametrize("is_ort", [False, True])
def test_weights_past_the_limit_are_refused(open_backend, tmp_path, is_ort, parallel):
    def model(count):
        return in_ort_format(layers("Add", count), tmp_path) if is_ort else layers(count=count)

    backend, options = open_backend("host", limit=9 * MIB), threads(4)
    options.add_session_config_entry("session.prepack.enable_parallel", parallel)
    with pytest.raises(ac.OutOfMemoryError, match=r"the limit is 9\.0 MiB"):
        open_session(model(9), backend, options)
    assert backend.stats().live_bytes == 0
    session = open_session(model(2), backend, options)
    assert holds(backend, 2)
    del session


def through_run(session, feed, options=None):
    return session.run(None, feed, options)[0]


def through_own_options(session, feed, options=None):
    options = options or ort.RunOptions()
    try:
        return session.run(None, feed, run_options=options)[0]
    finally:
        assert not options.terminate


def through_values(session, feed, options=None):
    values = {"x": ort.OrtValue.ortvalue_from_numpy(feed["x"])}
    return session.run_with_ort_values(None, values, options)[0].numpy()


def through_vectors(session, feed, options=None):
    state = ort.capi.onnxruntime_pybind11_state
    feeds, fetches = state.OrtValueVector(), state.OrtValueVector()
    feeds.push_back(
        state.OrtValue.ortvalue_from_numpy(
            feed["x"], cpu := ort.OrtDevice.make("cpu", 0)._get_c_device()
        )
    )
    session.run_with_ortvaluevector(options, ["x"], feeds, ["y"], fetches, [cpu])
    return fetches[0].numpy().copy()


def through_binding(session, feed, options=None):
    binding = session.io_binding()
    binding.bind_cpu_input("x", feed["x"])
    binding.bind_output("y")
    session.run_with_iobinding(binding, options)
    return binding.copy_outputs_to_cpu()[0]


def through_callback(session, feed, options=None):
    answers = queue.Queue()
    session.run_async(None, feed, lambda out, _, error: answers.put((out, error)), None, options)
    results, error = answers.get(timeout=60)
    if error:
        raise ac.OutOfMemoryError(error)
    return results[0]


each_way_to_run = pytest.mark.parametrize(
    "infer",
    [
        through_run,
        through_own_options,
        through_values,
        through_vectors,
        through_binding,
        through_callback,
    ],
)


@pytest.mark.guest
@each_way_to_run
@pytest.mark.parametrize("arenas", ["cpu:0", "cpu"])
def test_the_option_that_shrinks_the_arena_trims_the_backend(open_backend, infer, arenas, capfd):
    backend, options = open_backend("host", cache_seconds=None), ort.RunOptions()
    options.add_run_config_entry("memory.enable_memory_arena_shrinkage", arenas)
    session, right = open_session(layers(), backend, threads(2)), expected(layers(), rows(2048))
    for _ in range(2):
        assert np.array_equal(infer(session, rows(2048), options), right)
        assert backend.stats().reserved_bytes < backend.stats().peak_reserved_bytes - 3 * MIB
    backend.close()
    assert np.array_equal(infer(session, rows(2048), options), right)
    assert options.get_run_config_entry("memory.enable_memory_arena_shrinkage") == arenas
    assert not capfd.readouterr().err


def shrinking():
    options = ort.RunOptions()
    options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
    return options


def test_a_shrinking_run_can_be_terminated(host):
    node, step = onnx.helper.make_node, models.value("step", [], np.int64)
    going, goes_on = (models.value(name, [], bool) for name in ("going", "goes_on"))
    before, after = models.value("before", [1]), models.value("after", [1])
    nodes = [node("Identity", ["going"], ["goes_on"]), node("Neg", ["before"], ["after"])]
    body = onnx.helper.make_graph(nodes, "body", [step, going, before], [goes_on, after])
    loop = node("Loop", ["steps", "always", "x"], ["y"], body=body)
    ends = [models.value("x", [1])], [models.value("y", [1])]
    endless = models.model([loop], *ends, steps=np.array(1 << 27), always=np.array(True))
    session, options = open_session(endless, host), shrinking()
    threading.Timer(0.05, setattr, (options, "terminate", True)).start()
    with pytest.raises(Exception, match="terminate flag"):
        session.run(None, {"x": np.zeros(1, np.float32)}, options)


@pytest.mark.guest
def test_a_shrinking_run_keeps_its_adapter(host, tmp_path):
    inputs, outputs = [models.value("x", [2]), models.value("w", [2])], [models.value("y", [2])]
    add, ones = onnx.helper.make_node("Add", ["x", "w"], ["y"]), np.ones(2, np.float32)
    session = open_session(models.model([add], inputs, outputs, w=0 * ones), host)
    saved, adapter, options = ort.AdapterFormat(), ort.LoraAdapter(), shrinking()
    saved.set_parameters({"w": ort.OrtValue.ortvalue_from_numpy(ones)})
    saved.export_adapter(str(tmp_path / "w.onnx_adapter"))
    adapter.Load(str(tmp_path / "w.onnx_adapter"))
    options.add_active_adapter(adapter)
    for _ in range(2):
        assert session.run(None, {"x": ones}, options)[0].tolist() == [2, 2]


@each_way_to_run
def test_a_run_past_the_limit_raises_and_the_next_one_works(open_backend, infer):
    backend = open_backend("host", limit=8 * MIB)
    session = open_session(layers(), backend, threads(2))
    with pytest.raises(ac.OutOfMemoryError, match=r"the limit is 8\.0 MiB"):
        infer(session, rows(2048))
    assert np.array_equal(infer(session, rows(5)), expected(layers(), rows(5)))
    assert backend.stats().peak_reserved_bytes <= 8 * MIB


@pytest.mark.guest
def test_a_refused_run_stops_at_once_and_never_touches_a_large_tensor():
    run_python(f"""{PRELUDE}
        import resource
        session = open_session(filled(), ac.open_backend("host", limit=MIB))
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        for count in 1 << 28, 1 << 40, 1 << 60:
            try:
                session.run(None, {{"x": np.array([count])}})
            except ac.OutOfMemoryError as error:
                assert "cannot allocate" in str(error), error
            else:
                raise AssertionError(count)
        assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before < 50_000
    """)


def test_exhaustion_inside_a_parallel_loop_is_an_exception():
    run_python(f"""{PRELUDE}
        gc.freeze()
        model, feed = attention()
        roomy = ac.open_backend("host")
        right = open_session(model, roomy, threads(4)).run(None, feed)[0]
        refused, peak = 0, roomy.stats().peak_bytes
        for limit in range(peak, peak // 3, -96 * KIB):
            session = open_session(model, ac.open_backend("host", limit=limit), threads(4))
            try:
                assert np.array_equal(session.run(None, feed)[0], right)
            except ac.OutOfMemoryError:
                refused += 1
        assert refused > 5
    """)


def test_a_plugins_own_error_is_the_cause(open_backend):
    class Broken(Ledger):
        def allocate(self, size, alignment):
            raise KeyError("no such heap")

    with pytest.raises(ac.PluginError, match="no such heap"):
        open_session(layers(), open_backend("host", Broken()))


def test_ctrl_c_inside_the_plugin_comes_out_of_the_run():
    run_python(f"""{PRELUDE}
        class Interrupted(Ledger):
            def allocate(self, size, alignment):
                if size > 3 * MIB:
                    interrupt()
                return super().allocate(size, alignment)

        session = open_session(layers(), ac.open_backend("host", Interrupted()))
        try:
            session.run(None, rows(2048))
            time.sleep(5)
        except KeyboardInterrupt:
            assert np.array_equal(session.run(None, rows(2))[0], expected(layers(), rows(2)))
        else:
            raise AssertionError
    """)


def test_the_runtimes_threads_allocate_beside_python_threads():
    run_python(f"""{PRELUDE}
        from concurrent.futures import ThreadPoolExecutor
        sys.setswitchinterval(1e-4)
        backend = ac.open_backend("host", Ledger(), pool=False)  # Each call needs the GIL.
        options = threads(4)
        options.add_session_config_entry("session.prepack.enable_parallel", "1")
        options.execution_mode, options.inter_op_num_threads = ort.ExecutionMode.ORT_PARALLEL, 2

        def infer(case):
            session, right = open_session(case[0], backend, options), expected(*case)
            return all(np.array_equal(session.run(None, case[1])[0], right) for _ in range(3))

        with ThreadPoolExecutor(3) as pool:
            cases = [attention(), (layers(count=6), rows(9))] * 2
            results = [pool.submit(infer, case) for case in cases]
            while not all(result.done() for result in results):
                backend.trim()
        assert all(result.result() for result in results)
        assert backend.stats().live_bytes == 0
    """)


@pytest.mark.skipif(IS_FREE_THREADED, reason="there is no GIL to hold")
def test_a_warm_run_needs_no_gil():
    run_python(f"""{PRELUDE}
        import ctypes
        backend = ac.open_backend("host", cache_seconds=None)
        session, feed = open_session(filled(), backend, threads(2)), {{"x": np.array([MIB])}}
        for _ in range(3):
            session.run(None, feed)
        before, done = backend.stats().live_bytes, threading.Event()
        sleep_with_gil, deadline = ctypes.PyDLL(None).usleep, time.monotonic() + 30
        sys.setswitchinterval(1000)
        session.run_async(None, feed, lambda *_: done.set(), None)
        # Until the zeros have come and gone, and only their sum is left.
        while not 0 < backend._pool.figures()["live_bytes"] - before < KIB:
            assert time.monotonic() < deadline and not done.is_set()
            sleep_with_gil(5000)
        assert done.wait(60)
    """)


@pytest.mark.parametrize(
    "start",
    [
        "threading.Thread(target=busy.run, args=(None, rows(2048)), daemon=True).start()",
        "busy.run_async(None, rows(2048), print, None)",
    ],
    ids=["daemon", "async"],
)
def test_exit_with_sessions_results_and_a_run_in_progress(start):
    run_python(f"""{PRELUDE}
        from onnx import helper
        node = helper.make_node
        body = helper.make_graph(
            [node("Identity", ["go"], ["again"]), node("Tanh", ["a"], ["b"])],
            "body",
            [value("i", [], np.int64), value("go", [], bool), value("a", None)],
            [value("again", [], bool), value("b", None)],
        )
        loop = helper.make_node("Loop", ["count", "", "x"], ["y"], body=body)
        endless = model([loop], [value("x", None)], [value("y", None)], count=np.array(1 << 60))
        backend = ac.open_backend("host", pool=False)  # Each call needs the GIL.
        session = open_session(layers(), backend)
        result = session.run(None, rows(9))
        busy = open_session(endless, backend, threads(2))
        before = backend.stats().peak_bytes
        {start}
        eventually(lambda: backend.stats().peak_bytes > before + 2 * MIB)
    """)


@pytest.mark.parametrize("allocator", ["'aligned_malloc'", "Ledger()"])
def test_a_forked_child_has_its_own_memory(allocator):
    run_python(f"""{PRELUDE}
        backend = ac.open_backend("host", {allocator})
        session = open_session(layers(), backend, threads(1))
        (kept,) = session.run(None, rows(64))
        right = kept.copy()
        child = os.fork()
        if not child:
            assert np.array_equal(session.run(None, rows(64))[0], right)
            kept[:] = 0
            del session
            session = open_session(layers("Add"), backend, threads(1))
            assert np.array_equal(session.run(None, rows(1))[0], expected(layers("Add"), rows(1)))
            sys.exit()
        assert os.waitpid(child, 0)[1] == 0
        assert np.array_equal(kept, right)
        assert np.array_equal(session.run(None, rows(64))[0], right)
    """)


def test_wrong_arguments_are_named(host, open_backend, tmp_path):
    with pytest.raises(TypeError, match="path or bytes, not ModelProto"):
        open_session(onnx.load_from_string(layers()), host)
    with pytest.raises(TypeError, match="open_backend"):
        open_session(layers(), "host")
    with pytest.raises(TypeError, match="SessionOptions"):
        open_session(layers(), host, {})
    with pytest.raises(FileNotFoundError):
        open_session(tmp_path / "absent.onnx", host)
    with pytest.raises(Exception, match="INVALID_PROTOBUF"):
        open_session(b"no model", host)
    with pytest.raises(ac.BackendUnavailableError, match="aligned_malloc"):
        open_session(layers(), open_backend("host", "memfd"))


def test_the_package_alone_does_not_import_the_runtime():
    run_python("import sys; ac.open_backend('host'); assert 'onnxruntime' not in sys.modules")
