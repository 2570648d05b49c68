"""Other libraries take mapped arrays at the same address, and keep their memory alive."""

import gc

import numpy as np
import pytest

import allocator_core as ac
from support import Ledger


def through_arrow(array):
    column = pytest.importorskip("pyarrow").array(array)
    return column.buffers()[1].address, column.to_pylist


def through_dlpack(array):
    taken = np.from_dlpack(array)
    return taken.ctypes.data, taken.tolist


def through_onnx_runtime(array):
    value = pytest.importorskip("onnxruntime").OrtValue.ortvalue_from_numpy(array)
    return value.data_ptr(), lambda: value.numpy().tolist()


@pytest.mark.parametrize("consume", [through_arrow, through_dlpack, through_onnx_runtime])
@pytest.mark.parametrize("source", [ac.MemorySource.Malloc, ac.MemorySource.DmaBuf])
def test_a_consumer_shares_the_memory_and_keeps_it(backend_name, source, consume):
    ledger = Ledger(source)
    with ac.open_backend(backend_name, ledger) as backend:
        tensor = backend.tensor((4,), np.float32)
        with tensor.map() as array:
            address, read = consume(array)
            assert address == tensor.region.address
            array[:] = [1, 2, 3, 4]
    del array, tensor, backend
    gc.collect()
    assert ledger.live
    assert read() == [1, 2, 3, 4]
    del read
    assert not ledger.live


def test_onnx_runtime_infers_from_one_tensor_into_another(backend):
    onnxruntime = pytest.importorskip("onnxruntime")
    from onnxruntime.datasets import get_example

    session = onnxruntime.InferenceSession(get_example("sigmoid.onnx"))
    source, result = (backend.tensor((3, 4, 5), np.float32) for _ in range(2))
    numbers = np.linspace(-3, 3, 60, dtype=np.float32).reshape(3, 4, 5)
    source.copy_from(numbers)
    with source.map("r") as x, result.map("discard") as y:
        binding = session.io_binding()
        values = [onnxruntime.OrtValue.ortvalue_from_numpy(array) for array in (x, y)]
        binding.bind_ortvalue_input("x", values[0])
        binding.bind_ortvalue_output("y", values[1])
        session.run_with_iobinding(binding)
        assert values[0].data_ptr() == source.region.address
        assert binding.get_outputs()[0].data_ptr() == result.region.address
    np.testing.assert_allclose(result.numpy(), 1 / (1 + np.exp(-numbers)), rtol=1e-5)
