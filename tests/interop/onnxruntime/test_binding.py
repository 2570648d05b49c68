import os

import ml_dtypes
import numpy as np
import pytest

import allocator_core as ac
from support import Ledger, held, kernel, sealed_memfd, soon

ort = pytest.importorskip("onnxruntime")
from onnx import helper  # noqa: E402

import onnx_models as models  # noqa: E402
from allocator_core.interop.onnxruntime import open_session, run  # noqa: E402

NUMBERS = np.arange(24, dtype=np.float32).reshape(4, 6) - 7


@pytest.fixture
def host(open_backend):
    return open_backend("host")


@pytest.fixture(scope="module")
def negate():
    with ac.open_backend("host") as backend:
        yield open_session(models.negation_and_magnitude(), backend, models.threads(1))


def tensor_of(backend, array, **layout):
    tensor = backend.tensor(ac.TensorInfo(array.shape, array.dtype, **layout))
    tensor.copy_from(array)
    return tensor


def test_dense_tensors_are_used_in_place(backend, negate):
    x, y = tensor_of(backend, NUMBERS), backend.tensor((4, 6), np.float32)
    run(negate, {"x": x}, {"y": y})
    assert np.array_equal(y.numpy(), -NUMBERS)
    assert backend.stats().copied_bytes == 0


@pytest.mark.parametrize("layout", [{"padding": ((1, 2), (3, 4))}, {"strides": (4, 16)}])
def test_other_layouts_go_through_counted_copies(host, negate, layout):
    x, y = tensor_of(host, NUMBERS, **layout), tensor_of(host, NUMBERS, **layout)
    before = host.stats().live_bytes
    run(negate, {"x": x}, {"y": y})
    assert np.array_equal(y.numpy(), -NUMBERS)
    assert (host.stats().copied_bytes, host.stats().live_bytes) == (2 * NUMBERS.nbytes, before)


def test_a_misaligned_tensor_is_copied(host, negate):
    y = ac.Tensor(ac.TensorInfo((4, 6), np.float32), host.allocate(100).subregion(1, 96))
    run(negate, {"x": tensor_of(host, NUMBERS)}, {"y": y})
    assert np.array_equal(y.numpy(), -NUMBERS)
    assert host.stats().copied_bytes == 96


def test_sub_tensors_of_one_parent_leave_the_rest_of_it(backend, negate):
    whole = np.tile(NUMBERS, 4)
    parent = tensor_of(backend, whole)
    x, y, z = (parent.subtensor((4, 6), (0, 6 * i)) for i in range(3))
    run(negate, {"x": x}, {"y": y, "z": z})
    assert np.array_equal(parent.numpy(), np.hstack([NUMBERS, -NUMBERS, abs(NUMBERS), NUMBERS]))


def test_whole_rows_of_a_parent_need_no_copy(host, negate):
    parent = tensor_of(host, NUMBERS)
    x, y = parent.subtensor((2, 6), (0, 0)), parent.subtensor((2, 6), (2, 0))
    run(negate, {"x": x}, {"y": y})
    assert np.array_equal(parent.numpy(), np.vstack([NUMBERS[:2], -NUMBERS[:2]]))
    assert host.stats().copied_bytes == 0


def test_require_zero_copy_forbids_the_copy(open_backend, negate):
    backend = open_backend("host", require_zero_copy=True)
    y = tensor_of(backend, NUMBERS, padding=((1, 1), (1, 1)))
    with pytest.raises(ac.MappingError, match=r"require_zero_copy.*output 'y'"):
        run(negate, {"x": tensor_of(backend, NUMBERS)}, {"y": y})
    assert np.array_equal(y.numpy(), NUMBERS)


def test_it_waits_for_the_device_and_the_device_sees_the_result(opencl):
    session = ort.InferenceSession(models.unary("BitwiseNot", dtype=np.uint32))
    x, y = (tensor_of(opencl, np.zeros(64, np.uint32)) for _ in range(2))
    fill, add = kernel(opencl, "fill"), kernel(opencl, "add")
    with held(opencl.queue) as let_go:
        fill(64, x, 5)
        fill(64, y, 9)
        soon(let_go)
        run(session, {"x": x}, {"y": y})
    add(64, y, x, 1)
    assert x.numpy().tolist() == [2**32 - 5] * 64


def test_tensors_freed_during_the_run_keep_their_memory(open_backend):
    ledger = Ledger()
    backend = open_backend("host", ledger, pool=False)
    x, y = tensor_of(backend, NUMBERS), backend.tensor((4, 6), np.float32)
    seen = []

    class Meddling(ort.InferenceSession):
        def run_with_iobinding(self, binding):
            x.free()
            y.free()
            backend.close()
            super().run_with_iobinding(binding)
            seen.append((len(ledger.live), binding.copy_outputs_to_cpu()[0].copy()))

    run(Meddling(models.unary("Neg")), {"x": x}, {"y": y})
    assert seen[0][0] == 2
    assert np.array_equal(seen[0][1], -NUMBERS)
    assert not ledger.live


def test_read_only_memory_is_an_input_and_no_output(host, negate):
    x = host.tensor((4, 6), np.float32, import_flags=ac.MemorySource.DmaBuf)
    with sealed_memfd(NUMBERS.view(np.uint32)) as descriptor:
        read_only = os.open(f"/proc/self/fd/{descriptor}", os.O_RDONLY)
        x.import_memory(read_only, ac.MemorySource.DmaBuf)
        os.close(read_only)
    y = host.tensor((4, 6), np.float32)
    run(negate, {"x": x}, {"y": y})
    assert np.array_equal(y.numpy(), -NUMBERS)
    assert host.stats().copied_bytes == 0
    with pytest.raises(ac.MappingError, match=r"output 'y'.*read-only"):
        run(negate, {"x": y}, {"y": x})


def test_an_input_may_be_mapped_for_reading_and_an_output_may_not(host, negate):
    x, y = tensor_of(host, NUMBERS), tensor_of(host, NUMBERS)
    with x.map("r"):
        run(negate, {"x": x}, {"y": y})
    with y.map("r"), pytest.raises(ac.MappingError, match="output 'y'"):
        run(negate, {"x": x}, {"y": y})
    with x.map("rw"):  # The failure has left nothing mapped.
        pass


def test_outputs_may_not_overlap(host, negate):
    x, parent = tensor_of(host, NUMBERS), tensor_of(host, np.tile(NUMBERS, 2))
    with pytest.raises(ac.MappingError, match="apart from the other"):
        run(negate, {"x": x}, {"y": x})
    y, z = parent.subtensor((4, 6), (0, 0)), parent.subtensor((4, 6), (0, 5))
    with pytest.raises(ac.MappingError, match="output 'y' and output 'z' overlap"):
        run(negate, {"x": x}, {"y": y, "z": z})


@pytest.mark.parametrize(
    "dtype",
    [*"?bBhHiIlLefd", ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2],
)
def test_every_element_type(host, dtype):
    values = np.array([0, 1, 2]).astype(dtype)
    y = tensor_of(host, np.zeros_like(values))
    session = ort.InferenceSession(models.unary("Identity", [3], dtype), models.threads(1))
    run(session, {"x": tensor_of(host, values)}, {"y": y})
    assert y.numpy().tobytes() == values.tobytes()


@pytest.mark.parametrize("shape", [(), (0, 3)])
def test_scalars_and_empty_tensors(host, negate, shape):
    y = host.tensor(shape, np.float32)
    run(negate, {"x": tensor_of(host, np.full(shape, 2, np.float32))}, {"y": y})
    assert np.array_equal(y.numpy(), np.full(shape, -2))


def test_outputs_that_no_node_computes_are_filled(host):
    x, w, y = (models.value(name, ["n", 6]) for name in "xwy")
    model = models.model([helper.make_node("Neg", ["x"], ["y"])], [x], [y, x, w], w=NUMBERS * 2)
    session = open_session(model, host)
    outputs = {name: tensor_of(host, NUMBERS * 0) for name in "wxy"}
    run(session, {"x": tensor_of(host, NUMBERS)}, outputs)
    for name, factor in ("y", -1), ("x", 1), ("w", 2):
        assert np.array_equal(outputs[name].numpy(), NUMBERS * factor)
    with pytest.raises(ValueError, match=r"output 'x' must have shape \(4, 6\), not \(2, 6\)"):
        run(session, {"x": outputs["y"]}, {"x": host.tensor((2, 6), np.float32)})


@pytest.mark.parametrize("shape", [(2, 6), (6, 4), (24,), (5, 6)])
def test_an_output_of_another_shape_than_the_result_is_refused(host, negate, shape):
    with pytest.raises(ValueError, match=r"output 'y' must have shape \(4, 6\), not"):
        run(negate, {"x": tensor_of(host, NUMBERS)}, {"y": host.tensor(shape, np.float32)})


def test_wrong_arguments_are_named_and_nothing_is_written(host):
    session = open_session(models.unary("Neg", ["n", 6]), host)
    x, y, freed = (tensor_of(host, NUMBERS) for _ in range(3))
    freed.free()
    for inputs, outputs, error, message in [
        ({"image": x}, {"y": y}, ValueError, "no input 'image'. It has 'x'"),
        ({"x": x}, {"z": y}, ValueError, "no output 'z'. It has 'y'"),
        ({}, {"y": y}, ValueError, "input 'x' is missing"),
        ({"x": x}, {}, ValueError, "outputs is empty"),
        ([x], {"y": y}, TypeError, "dict of tensors"),
        ({"x": NUMBERS}, {"y": y}, TypeError, "must be a Tensor, not ndarray"),
        ({"x": host.tensor((4, 6), "i4")}, {"y": y}, TypeError, "must be float32, not int32"),
        ({"x": x}, {"y": host.tensor((4, 6), "f8")}, TypeError, "must be float32, not float64"),
        ({"x": host.tensor((4, 5), "f4")}, {"y": y}, ValueError, r"\('n', 6\), not \(4, 5\)"),
        ({"x": freed}, {"y": y}, ac.RegionFreedError, "freed"),
    ]:
        with pytest.raises(error, match=message):
            run(session, inputs, outputs)
    assert np.array_equal(y.numpy(), NUMBERS)


def test_exhaustion_comes_out_as_it_is(open_backend, host):
    session = open_session(models.filled(), open_backend("host", limit=4096))
    with pytest.raises(ac.OutOfMemoryError, match="limit"):
        run(session, {"x": tensor_of(host, np.array([9999]))}, {"y": host.tensor((), np.float32)})
