"""The two small models that the manual's LiteRT and OpenVINO samples load."""

from importlib.util import find_spec

import numpy as np

SHAPE = [1, 64]


def write_into(folder):
    if find_spec("ai_edge_litert"):
        (folder / "double.tflite").write_bytes(_doubling())
    if find_spec("openvino"):
        (folder / "triple.onnx").write_bytes(_tripling())


def _doubling():
    import flatbuffers
    from ai_edge_litert import schema_py_generated as schema

    multiply = schema.BuiltinOperator.MUL
    graph = schema.SubGraphT(
        tensors=[
            schema.TensorT(shape=SHAPE, name="x"),
            schema.TensorT(shape=SHAPE, name="y"),
            schema.TensorT(shape=[1, 1], name="two", buffer=1),
        ],
        inputs=[0],
        outputs=[1],
        operators=[schema.OperatorT(inputs=[0, 2], outputs=[1])],
    )
    model = schema.ModelT(
        version=3,
        operatorCodes=[schema.OperatorCodeT(deprecatedBuiltinCode=multiply, builtinCode=multiply)],
        subgraphs=[graph],
        buffers=[schema.BufferT(), schema.BufferT(data=np.float32([2]).view(np.uint8))],
    )
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def _tripling():
    from onnx import helper

    from onnx_models import model, value

    product = helper.make_node("Mul", ["x", "three"], ["y"])
    return model([product], [value("x", SHAPE)], [value("y", SHAPE)], three=np.float32([3]))
