"""An ONNX graph as plain lists and arrays, which can be rewritten, run and saved again."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

from cnnvit.metrics import Array

Node = onnx.NodeProto


def attributes(node: Node) -> dict[str, Any]:
    return {each.name: helper.get_attribute_value(each) for each in node.attribute}


def _reads(node: Node) -> Iterator[str]:
    """A node's inputs, and those of its branches."""
    yield from node.input
    for attribute in node.attribute:
        for inner in attribute.g.node:
            yield from _reads(inner)


@dataclass(frozen=True)
class Channels:
    """What a tensor held on some images, with a value for each channel."""

    low: Array
    high: Array
    mean: Array

    @property
    def reach(self) -> Array:
        return np.asarray(np.maximum(self.high, -self.low))


class Graph:
    def __init__(self, content: bytes) -> None:
        model = onnx.load_from_string(content)
        graph = model.graph
        self.nodes: list[Node] = list(graph.node)
        self.constants = {each.name: numpy_helper.to_array(each) for each in graph.initializer}
        # A length that varies, such as the batch's, is 0.
        self.shapes = {
            each.name: tuple(length.dim_value for length in each.type.tensor_type.shape.dim)
            for each in (*graph.input, *graph.value_info, *graph.output)
            if each.type.tensor_type.elem_type == onnx.TensorProto.FLOAT
        }
        self._inputs, self._outputs = list(graph.input), list(graph.output)
        self._versions = {"opset_imports": model.opset_import, "ir_version": model.ir_version}
        self._names = 0

    def copy(self) -> "Graph":
        """One to rewrite. It shares the arrays, which nothing changes in place."""
        other = copy.copy(self)
        other.nodes = copy.deepcopy(self.nodes)
        other.constants = dict(self.constants)
        return other

    def new_name(self) -> str:
        self._names += 1
        return f"q:{self._names}"

    def constant(self, values: Any, dtype: type = np.float32) -> str:
        name = self.new_name()
        self.constants[name] = np.asarray(values, dtype)
        return name

    def add(self, op: str, *inputs: str, output: str = "", **settings: Any) -> str:
        """Appends a node, and returns the name of its output."""
        output = output or self.new_name()
        self.nodes.append(helper.make_node(op, inputs, [output], **settings))
        return output

    def take_nodes(self) -> list[Node]:
        """Empties the graph, so that the caller can add each node, or what replaces it."""
        nodes, self.nodes = self.nodes, []
        return nodes

    def weight(self, node: Node) -> Array | None:
        """The weights of a convolution or a matrix product, if it has any of its own."""
        if node.op_type not in ("Conv", "Gemm", "MatMul"):
            return None
        weight = self.constants.get(node.input[1])
        if weight is None or weight.dtype != np.float32:
            return None
        return weight if node.op_type == "Conv" or weight.ndim == 2 else None

    def bias(self, convolution: Node) -> Array:
        if len(convolution.input) > 2 and convolution.input[2]:
            return self.constants[convolution.input[2]]
        return np.zeros(len(self.constants[convolution.input[1]]), np.float32)

    def content(self, also: Sequence[str] = ()) -> bytes:
        """The file, without what no output needs. `also` names further outputs."""
        outputs = [*self._outputs, *(onnx.ValueInfoProto(name=name) for name in also)]
        needed = {output.name for output in outputs}
        nodes = []
        for node in reversed(self.nodes):
            if needed.intersection(node.output):
                nodes.append(node)
                needed.update(_reads(node))
        constants = [
            numpy_helper.from_array(values, name)
            for name, values in self.constants.items()
            if name in needed
        ]
        graph = helper.make_graph(nodes[::-1], "int8", self._inputs, outputs, constants)
        return helper.make_model(graph, **self._versions).SerializeToString()

    def measure(self, axes: dict[str, int], inputs: Array) -> dict[str, Channels]:
        """Of each of these tensors, whose channels lie along the given axis, over all `inputs`."""
        names = list(axes)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1  # so that the file does not depend on the number of cores
        providers = ["CPUExecutionProvider"]
        session = onnxruntime.InferenceSession(self.content(names), options, providers)
        found: dict[str, list[tuple[Array, Array, Array]]] = {name: [] for name in names}
        for image in inputs:
            tensors = session.run(names, {"images": image[None]})
            for name, values in zip(names, tensors, strict=True):
                rows = np.moveaxis(values, axes[name], 0).reshape(values.shape[axes[name]], -1)
                found[name].append((rows.min(axis=1), rows.max(axis=1), rows.mean(axis=1)))
        measured = {}
        for name, by_image in found.items():
            lows, highs, means = np.stack(by_image, axis=1)
            measured[name] = Channels(lows.min(axis=0), highs.max(axis=0), means.mean(axis=0))
        return measured
