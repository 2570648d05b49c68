import pytest

import arm_nn


def test_fully_connected_layer_turns_3_into_3(opencl):
    arm_nn.check_fully_connected(opencl)


def test_relu_in_place_leaves_zeros_in_the_callers_memory(opencl):
    arm_nn.check_relu(opencl)


@pytest.mark.parametrize("order", [("imported", "copied"), ("copied", "imported")], ids="-".join)
def test_convolution_is_the_same_imported_or_copied(opencl, order):
    arm_nn.check_convolution(opencl, order)
