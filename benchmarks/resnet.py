"""ResNet-18 (He et al., 2016) as an ONNX model, with random weights and any size of input."""

import numpy as np
from onnx import ModelProto, TensorProto, helper, numpy_helper


class _Graph:
    def __init__(self) -> None:
        self.nodes, self.weights = [], []
        self._random = np.random.default_rng(0)

    def node(self, operator: str, *inputs: str, **attributes: object) -> str:
        output = f"{operator}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, inputs, [output], **attributes))
        return output

    def weight(self, shape: tuple[int, ...], deviation: float) -> str:
        values = self._random.standard_normal(shape, np.float32) * np.float32(deviation)
        self.weights.append(numpy_helper.from_array(values, f"weight_{len(self.weights)}"))
        return self.weights[-1].name

    def convolve(self, x: str, inputs: int, outputs: int, size: int, stride: int) -> str:
        """With its batch normalisation folded in, as exporters leave it."""
        kernel = self.weight((outputs, inputs, size, size), (inputs * size * size) ** -0.5)
        bias = self.weight((outputs,), 0.1)
        return self.node("Conv", x, kernel, bias, strides=[stride] * 2, pads=[size // 2] * 4)

    def block(self, x: str, inputs: int, outputs: int) -> str:
        stride = outputs // inputs
        y = self.node("Relu", self.convolve(x, inputs, outputs, 3, stride))
        y = self.convolve(y, outputs, outputs, 3, 1)
        shortcut = x if stride == 1 else self.convolve(x, inputs, outputs, 1, stride)
        return self.node("Relu", self.node("Add", y, shortcut))


def resnet18() -> ModelProto:
    graph = _Graph()
    x = graph.node("Relu", graph.convolve("images", 3, 64, 7, 2))
    x = graph.node("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for inputs, outputs in (64, 64), (64, 128), (128, 256), (256, 512):
        x = graph.block(graph.block(x, inputs, outputs), outputs, outputs)
    x = graph.node("Flatten", graph.node("GlobalAveragePool", x))
    dense = [x, graph.weight((1000, 512), 512**-0.5), graph.weight((1000,), 0.1)]
    graph.nodes.append(helper.make_node("Gemm", dense, ["scores"], transB=1))
    images = helper.make_tensor_value_info("images", TensorProto.FLOAT, ["n", 3, "h", "w"])
    scores = helper.make_tensor_value_info("scores", TensorProto.FLOAT, ["n", 1000])
    return helper.make_model(
        helper.make_graph(graph.nodes, "ResNet-18", [images], [scores], graph.weights),
        ir_version=9,
        opset_imports=[helper.make_opsetid("", 19)],
    )
