import importlib.util

import pytest

from installing import output_of


def test_the_adapters_work_under_gevents_patches():
    for needed in ("gevent", "onnxruntime", "torch"):
        if importlib.util.find_spec(needed) is None:
            pytest.skip(f"needs {needed}")
    shapes = output_of("""
        from gevent import monkey
        monkey.patch_all()
        import importlib, pkgutil, numpy as np, onnxruntime.datasets, torch, allocator_core as ac
        from allocator_core import interop
        for module in pkgutil.iter_modules(interop.__path__, "allocator_core.interop."):
            try:
                importlib.import_module(module.name)
            except ModuleNotFoundError as error:  # Its library isn't installed.
                assert not (error.name or "").startswith("allocator_core")
        model = onnxruntime.datasets.get_example("sigmoid.onnx")
        session = interop.onnxruntime.open_session(model, ac.open_backend("host"))
        print(session.run(None, {"x": np.zeros((3, 4, 5), "f")})[0].shape)
        loader = interop.torch.DataLoader(torch.ones(8, 128, 128), 8, num_workers=1, timeout=60)
        print(*(tuple(batch.shape) for batch in loader))
    """)
    assert shapes.splitlines() == ["(3, 4, 5)", "(8, 128, 128)"]


def test_ctrl_c_waits_for_a_step_under_gevents_patches():
    if importlib.util.find_spec("gevent") is None:
        pytest.skip("needs gevent")
    printed = output_of("""
        from gevent import monkey
        monkey.patch_all()
        import signal
        from allocator_core.system.interrupts import uninterrupted
        signal.signal(signal.SIGINT, lambda *_: print("handler"))
        with uninterrupted:
            signal.raise_signal(signal.SIGINT)
            print("step")
    """)
    assert printed.split() == ["step", "handler"]
