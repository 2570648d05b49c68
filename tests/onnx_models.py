"""Small ONNX models, as the bytes of their files."""

import numpy as np
import onnxruntime
from onnx import helper, numpy_helper

WIDTH = 512
WEIGHT_BYTES = 4 * WIDTH * WIDTH


def value(name, shape, dtype=np.float32):
    element = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    return helper.make_tensor_value_info(name, element, shape)


def model(nodes, inputs, outputs, **weights):
    initializers = [numpy_helper.from_array(array, name) for name, array in weights.items()]
    graph = helper.make_graph(nodes, "test", inputs, outputs, initializers)
    opsets = [helper.make_opsetid("", 19), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, ir_version=9, opset_imports=opsets).SerializeToString()


def unary(operator, shape=None, dtype=np.float32):
    nodes = [helper.make_node(operator, ["x"], ["y"])]
    return model(nodes, [value("x", shape, dtype)], [value("y", shape, dtype)])


def negation_and_magnitude():
    nodes = [helper.make_node("Neg", ["x"], ["y"]), helper.make_node("Abs", ["x"], ["z"])]
    return model(nodes, [value("x", None)], [value("y", None), value("z", None)])


def layers(operator="MatMul", count=2):
    """Each has a square weight and a tanh. The runtime repacks MatMul's weights, and not Add's."""
    random, nodes, weights = np.random.default_rng(0), [], {}
    names = ["x", *(f"t{i}" for i in range(1, count)), "y"]
    for i in range(count):
        weights[f"w{i}"] = random.standard_normal((WIDTH, WIDTH), np.float32) / 20
        nodes.append(helper.make_node(operator, [names[i], f"w{i}"], [f"s{i}"]))
        nodes.append(helper.make_node("Tanh", [f"s{i}"], [names[i + 1]]))
    return model(nodes, [value("x", ["n", WIDTH])], [value("y", [None, WIDTH])], **weights)


def convolution():
    """Its weight is replaced by the optimiser, where the processor has a blocked layout."""
    weight = np.random.default_rng(0).standard_normal((WIDTH, WIDTH, 1, 1), np.float32)
    shape = [1, WIDTH, 2, 2]
    nodes = [helper.make_node("Conv", ["x", "w"], ["y"])]
    return model(nodes, [value("x", shape)], [value("y", shape)], w=weight)


def filled():
    """Zeros of the shape `x`, and then their sum."""
    nodes = [
        helper.make_node("ConstantOfShape", ["x"], ["zeros"]),
        helper.make_node("ReduceSum", ["zeros"], ["y"], keepdims=0),
    ]
    return model(nodes, [value("x", [1], np.int64)], [value("y", [])])


def attention():
    """The model and its inputs. In float16, this kernel allocates inside a parallel loop."""
    node = helper.make_node(
        "GroupQueryAttention",
        ["x", "x", "x", "", "", "last", "length"],
        ["y", "keys", "values"],
        domain="com.microsoft",
        num_heads=8,
        kv_num_heads=8,
    )
    feed = {
        "x": np.ones((1, 64, 2048), np.float16),
        "last": np.array([63], np.int32),
        "length": np.array([64], np.int32),
    }
    inputs = [value(name, array.shape, array.dtype) for name, array in feed.items()]
    return model([node], inputs, [value(name, None, np.float16) for name in node.output]), feed


def rows(count):
    return {"x": np.random.default_rng(count).standard_normal((count, WIDTH), np.float32)}


def expected(source, feed):
    return onnxruntime.InferenceSession(source, threads(1)).run(None, feed)[0]


def threads(count):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = count
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return options
