"""The ways to make an fp32 file int8, from the boldest to the most careful."""

import math

import numpy as np
import onnx

from cnnvit.deploy.graph import Graph, Node, attributes
from cnnvit.deploy.rounding import EIGHT_BITS, SEVEN_BITS, by_row, equalising, mean_shift, rounded
from cnnvit.deploy.static import Plan, is_spatial, make_static, side
from cnnvit.metrics import Array

# The smallest layers are the most sensitive, and stay in float up to this share of the weights.
SPARED_SHARE = 0.02
EIGHT_BIT_TYPES = (onnx.TensorProto.INT8, onnx.TensorProto.UINT8)
FLOAT_TYPES = (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16, onnx.TensorProto.DOUBLE)
FLOAT = onnx.TensorProto.FLOAT


class Quantiser:
    """Measures an fp32 file on `inputs` once, and then makes an int8 file by any of its `methods`.

    The last layer and its input always stay in float.
    """

    def __init__(self, content: bytes, inputs: Array) -> None:
        graph = Graph(content)
        self.graph = graph
        _split_gemms(graph)
        layers = [node for node in graph.nodes if graph.weight(node) is not None][:-1]
        layers = [node for node in layers if node.op_type != "Gemm"]
        # The number of weights in each layer, which goes by the name of its output.
        self.sizes = {node.output[0]: graph.constants[node.input[1]].size for node in layers}
        self.methods = self._methods(layers)

        axes = {node.input[0]: 1 if node.op_type == "Conv" else -1 for node in layers}
        boldest = Plan(graph, next(iter(self.methods.values())))
        axes |= dict.fromkeys(sorted(boldest.alike), 1)
        self.measured = graph.measure(axes, inputs) if axes else {}

    def _methods(self, layers: list[Node]) -> dict[str, set[str]]:
        """Each method's static convolutions.

        A CNN's first stages lose the most in int8 and gain the least speed, so each method leaves
        one more of them in float.
        """
        graph = self.graph
        sides = {n.output[0]: side(graph, n.input[0]) for n in layers if is_spatial(graph, n)}
        products = [node.output[0] for node in layers if node.op_type == "MatMul"]
        in_products = sum(self.sizes[name] for name in products)
        methods: dict[str, set[str]] = {}
        if 2 * in_products < sum(self.sizes.values()):
            for largest in sorted(set(sides.values()), reverse=True):
                name = f"static from {largest}x{largest}" if methods else "static"
                methods[name] = {output for output, own in sides.items() if own <= largest}
        if products:
            methods["dynamic"] = set()
        methods["weight-only"] = set()
        return methods

    def make(self, method: str) -> bytes:
        graph, static = self.graph.copy(), self.methods[method]
        spared = self._spared()
        for node in graph.take_nodes():
            output = node.output[0]
            if output not in self.sizes or output in static or output in spared:
                graph.nodes.append(node)
            elif node.op_type == "MatMul" and method != "weight-only":
                self._add_dynamic(graph, node)
            else:
                self._add_weight_only(graph, node)
        make_static(graph, static, self.measured)
        return graph.content()

    def _spared(self) -> set[str]:
        names = sorted(self.sizes, key=self.sizes.__getitem__)
        totals = np.cumsum([self.sizes[name] for name in names])
        count = np.searchsorted(totals, SPARED_SHARE * sum(self.sizes.values()))
        return set(names[:count])

    def _add_dynamic(self, graph: Graph, node: Node) -> None:
        """A product of integers, whose input gets its range anew from each image."""
        factors = equalising(self.measured[node.input[0]].reach)
        whole, steps = rounded(graph.constants[node.input[1]].T * factors, SEVEN_BITS)
        divided = graph.add("Mul", node.input[0], graph.constant(1 / factors))
        integers, step, zero = graph.new_name(), graph.new_name(), graph.new_name()
        quantise = onnx.helper.make_node("DynamicQuantizeLinear", [divided], [integers, step, zero])
        graph.nodes.append(quantise)
        product = graph.add("MatMulInteger", integers, graph.constant(whole.T, np.int8), zero)
        floats = graph.add("Cast", product, to=FLOAT)
        output_steps = graph.add("Mul", step, graph.constant(steps))
        graph.add("Mul", floats, output_steps, output=node.output[0])

    def _add_weight_only(self, graph: Graph, node: Node) -> None:
        """A float layer whose weights are stored in 8 bits."""
        weight = graph.constants[node.input[1]]
        if node.op_type == "Conv":
            whole, steps = rounded(weight, EIGHT_BITS)
            shift = mean_shift(weight, whole, steps, self.measured[node.input[0]].mean)
            node.input[2:] = [graph.constant(graph.bias(node) + shift)]
            steps = by_row(steps, weight)
        else:
            whole, steps = rounded(weight.T, EIGHT_BITS)
            whole = whole.T
        # ONNX Runtime does these once, as it loads. It would do a DequantizeLinear for each image.
        floats = graph.add("Cast", graph.constant(whole, np.int8), to=FLOAT)
        node.input[1] = graph.add("Mul", floats, graph.constant(steps))
        graph.nodes.append(node)


def _split_gemms(graph: Graph) -> None:
    """Writes each linear layer but the last as a MatMul and an Add, as a transformer's are."""
    layers = [node for node in graph.nodes if graph.weight(node) is not None]
    inner = {node.output[0] for node in layers[:-1] if node.op_type == "Gemm"}
    for node in graph.take_nodes():
        settings = {"alpha": 1, "beta": 1, "transA": 0, "transB": 0} | attributes(node)
        is_plain = (settings["alpha"], settings["beta"], settings["transA"]) == (1, 1, 0)
        if node.output[0] not in inner or not is_plain:
            graph.nodes.append(node)
            continue
        source, weight, *bias = filter(None, node.input)
        if settings["transB"]:
            weight = graph.constant(graph.constants[weight].T)
        product = graph.add("MatMul", source, weight)
        graph.add("Add" if bias else "Identity", product, *bias, output=node.output[0])


def int8_share(content: bytes) -> float:
    """The share of a file's weights that are stored in 8 bits.

    Vectors do not count: biases stay wide in any int8 file, and quantising adds scales.
    """
    eight_bit = floating = 0
    for tensor in onnx.load_from_string(content).graph.initializer:
        if sum(length > 1 for length in tensor.dims) < 2:
            continue
        if tensor.data_type in EIGHT_BIT_TYPES:
            eight_bit += math.prod(tensor.dims)
        elif tensor.data_type in FLOAT_TYPES:
            floating += math.prod(tensor.dims)
    return eight_bit / max(1, eight_bit + floating)
