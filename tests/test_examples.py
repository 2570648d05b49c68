import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

from installing import install_plugin, run

EXAMPLES = Path(__file__).parents[1] / "examples"
NETWORK = runpy.run_path(EXAMPLES / "grouped_network.py")


@pytest.mark.parametrize(
    ("name", "printed"),
    [("fully_connected", "3 gives 3\n"), ("custom_backend", "[ 1  4  9 16] 32 bytes copied\n")],
)
def test_an_example_prints_its_result(name, printed, capsys):
    runpy.run_path(EXAMPLES / f"{name}.py", run_name="__main__")
    assert capsys.readouterr().out == printed


@pytest.mark.parametrize("allocator", ["aligned_malloc", "memfd", "cl_mem"])
def test_a_fully_connected_layer_turns_three_into_three(allocator):
    assert runpy.run_path(EXAMPLES / "fully_connected.py")["infer"](3, allocator) == 3


def test_the_custom_backend_opens_by_name(tmp_path):
    install_plugin(tmp_path, "card-backend", (EXAMPLES / "custom_backend.py").read_text())
    program = "import allocator_core as ac; print(ac.open_backend('card', 'memfd', limit=9))"
    result = run(sys.executable, "-c", program, PYTHONPATH=tmp_path)
    assert result.stdout == "<card backend on 'memfd'>\n"


def scores_from_numpy():
    random = np.random.default_rng(0)
    values = {}
    for name, (width, reads) in NETWORK["LAYERS"].items():
        inputs = [values[read] for read in reads]
        if not inputs:
            values[name] = random.normal(0, 0.2, (NETWORK["BATCH"], width))
        elif len(inputs) == 2:
            values[name] = sum(inputs)
        else:
            weights = random.normal(0, 0.2, (inputs[0].shape[1], width))
            values[name] = np.maximum(inputs[0] @ weights, 0)
    return values["output"]


def test_the_network_gives_the_right_scores_on_a_group(opencl):
    scores = NETWORK["infer"](opencl, NETWORK["grouped_activations"](opencl))
    np.testing.assert_allclose(scores, scores_from_numpy(), atol=1e-3)


def test_the_example_gets_the_same_scores_in_less_memory(capsys):
    NETWORK["main"]()
    printed = capsys.readouterr().out
    assert "separate: 107776 bytes" in printed
    assert "grouped: 49152 bytes" in printed
    assert "the same 320 scores" in printed


def test_the_wrapper_logs_the_calls_to_any_plugin(tmp_path):
    install_plugin(tmp_path, "logged", (EXAMPLES / "wrapper_plugin.py").read_text())
    program = """if True:
        import logging, sys, allocator_core as ac
        logging.getLogger("allocations").addHandler(logging.StreamHandler(sys.stdout))
        logging.getLogger("allocations").setLevel("INFO")
        for inner in ("aligned_malloc", "memfd", "cl_mem"):
            options = {"allocator_options": {"inner": inner}, "pool": False}
            with ac.open_backend("opencl", "logged", **options) as backend:
                backend.allocate(4096)
                assert ac.can_purge(backend.allocator) == ac.can_purge(backend.allocator.inner)
    """
    result = run(sys.executable, "-c", program, PYTHONPATH=tmp_path)
    assert (result.stdout, result.stderr) == ("allocate 4096 bytes\nfree\n" * 3, "")
