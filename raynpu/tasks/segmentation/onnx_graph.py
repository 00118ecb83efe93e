"""Builds an ONNX graph from operators that Huawei's `atc` compiler and onnxruntime interpret alike.

`atc` ignores `start` and `end` of Shape and `antialias` of Resize, and its Mod of a negative number differs.
"""

from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike
from onnx import TensorProto, helper, numpy_helper


class Graph:
    """A graph that is built node by node around an exported network. Methods take and return tensors' names."""

    def __init__(self, network: onnx.ModelProto) -> None:
        self._network = network
        self.nodes: list[onnx.NodeProto] = []
        self.constants = list(network.graph.initializer)

    def add(self, operator: str, *inputs: ArrayLike, **attributes: Any) -> str:
        """Appends a node and returns its output. An input that is not a name becomes a constant."""
        names = [each if isinstance(each, str) else self._constant(each) for each in inputs]
        self.nodes.append(helper.make_node(operator, names, [output := f"raynpu_{len(self.nodes)}"], **attributes))
        return output

    def network(self, images: str) -> str:
        """Appends a copy of the network's nodes and returns its output. All copies share the weights."""
        prefix = f"view_{len(self.nodes)}/"
        graph = onnx.compose.add_prefix_graph(self._network.graph, prefix)
        shared = {tensor.name: tensor.name.removeprefix(prefix) for tensor in graph.initializer}
        self.nodes.append(helper.make_node("Identity", [images], [graph.input[0].name]))
        for node in graph.node:
            node.input[:] = [shared.get(name, name) for name in node.input]
            # The exporter notes the source files, with their paths on this machine.
            del node.metadata_props[:]
            if node.op_type == "Shape":
                part = self.sizes(node.input[0], **{attribute.name: attribute.i for attribute in node.attribute})
                node = helper.make_node("Identity", [part], node.output)
            self.nodes.append(node)
        return str(graph.output[0].name)

    def sizes(self, values: str, start: int = 0, end: int = np.iinfo(np.int32).max) -> str:
        return self.add("Slice", self.add("Shape", values), [start], [end])

    def height_and_width(self, values: str) -> str:
        return self.sizes(values, 2)

    def padding_to_multiple(self, size: str, multiple: int) -> str:
        rounded_up = self.add("Mul", self.add("Div", self.add("Add", size, multiple - 1), multiple), multiple)
        return self.add("Sub", rounded_up, size)

    def mirrored(self, values: str) -> str:
        return self.add("Slice", values, [-1], [np.iinfo(np.int64).min], [3], [-1])

    def resized(self, values: str, size: str | tuple[int, int]) -> str:
        shape = self.add("Concat", self.sizes(values, 0, 2), size, axis=0)
        return self.add("Resize", values, "", "", shape, mode="linear")

    def antialiased(self, values: str, size: str | tuple[int, int]) -> str:
        """Resizes images as Pillow does, with one matrix product along each axis."""
        old, new = (self.add("Cast", each, to=TensorProto.FLOAT) for each in (self.height_and_width(values), size))
        down, across = (self._filter(self.add("Gather", old, axis), self.add("Gather", new, axis)) for axis in (0, 1))
        return self.add("MatMul", down, self.add("MatMul", values, self.add("Transpose", across, perm=[1, 0])))

    def _filter(self, old: str, new: str) -> str:
        """Returns the resampling matrix, [new, old].

        Each row is a triangle around a new pixel's centre, at least one old pixel wide on each side.
        """
        half = np.float32(0.5)
        one = np.float32(1)
        scale = self.add("Div", old, new)
        centres = self.add("Unsqueeze", self.add("Mul", self.add("Range", half, new, one), scale), [1])
        distances = self.add("Abs", self.add("Sub", self.add("Range", half, old, one), centres))
        weights = self.add("Relu", self.add("Sub", self.add("Max", scale, one), distances))
        return self.add("Div", weights, self.add("ReduceSum", weights, [1]))

    def _constant(self, value: ArrayLike) -> str:
        self.constants.append(numpy_helper.from_array(np.asarray(value), name := f"constant_{len(self.constants)}_"))
        return name
