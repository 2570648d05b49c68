import runpy
from pathlib import Path

import numpy as np

EXAMPLE = runpy.run_path(Path(__file__).parents[1] / "examples" / "grouped_network.py")


def scores_from_numpy():
    random = np.random.default_rng(0)
    values = {}
    for name, (width, reads) in EXAMPLE["LAYERS"].items():
        inputs = [values[read] for read in reads]
        if not inputs:
            values[name] = random.normal(0, 0.2, (EXAMPLE["BATCH"], width))
        elif len(inputs) == 2:
            values[name] = sum(inputs)
        else:
            weights = random.normal(0, 0.2, (inputs[0].shape[1], width))
            values[name] = np.maximum(inputs[0] @ weights, 0)
    return values["output"]


def test_the_network_gives_the_right_scores_on_a_group(opencl):
    scores = EXAMPLE["infer"](opencl, EXAMPLE["grouped_activations"](opencl))
    np.testing.assert_allclose(scores, scores_from_numpy(), atol=1e-3)


def test_the_example_gets_the_same_scores_in_less_memory(capsys):
    EXAMPLE["main"]()
    printed = capsys.readouterr().out
    assert "separate: 107776 bytes" in printed
    assert "grouped: 49152 bytes" in printed
    assert "the same 320 scores" in printed
