"""Static quantisation: convolutions that read and write 8-bit maps, whose ranges are measured.

ONNX Runtime has one range for a whole map, but the channels of an efficient CNN differ a
hundredfold. So each channel is stored divided by a factor of its own. A convolution takes the
factors into its weights, a few operations carry them along, and any other gets the real values.
"""

from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np

from cnnvit.deploy.graph import Channels, Graph, Node, attributes
from cnnvit.deploy.rounding import (
    EIGHT_BITS,
    SEVEN_BITS,
    TINY,
    by_column,
    by_row,
    equalising,
    mean_shift,
    rounded,
)
from cnnvit.metrics import Array

GATES = ("Sigmoid", "HardSigmoid")
LARGEST_BIAS = 2**30  # in steps: it is stored in 32 bits, and the products are added to it


class Grid(NamedTuple):
    """The 256 values that a map can hold."""

    step: float
    zero: int


GATE_GRID = Grid(1 / 255, 0)


def side(graph: Graph, name: str) -> int:
    """The height of a (batch, channels, height, width) tensor, and 0 for any other."""
    shape = graph.shapes.get(name, ())
    is_map = len(shape) == 4 and all(shape[1:]) and name not in graph.constants
    return shape[2] if is_map else 0


def is_spatial(graph: Graph, node: Node) -> bool:
    """A convolution of a single pixel stays in float: no pooling averages its errors out."""
    return node.op_type == "Conv" and side(graph, node.input[0]) > 1


def _rectifies(graph: Graph, node: Node) -> bool:
    """ReLU or ReLU6. A map's range does the same, if it ends where the activation's output does."""
    if node.op_type == "Clip" and len(node.input) > 1:
        return bool(graph.constants.get(node.input[1]) == 0)
    return bool(node.op_type == "Relu")


class Plan:
    """Which nodes run on integers, if these convolutions do."""

    def __init__(self, graph: Graph, convolutions: set[str]) -> None:
        """A node goes by the name of its output."""
        self.convolutions = convolutions
        self.rectified = {node.output[0] for node in graph.nodes if _rectifies(graph, node)}
        self.makers = {node.output[0]: node for node in graph.nodes}
        self.readers: dict[str, list[Node]] = defaultdict(list)
        for node in graph.nodes:
            for name in node.input:
                self.readers[name].append(node)

        self.integer: set[str] = set()
        self.alike: dict[str, set[str]] = {}  # the maps that must have the same factors
        for node in graph.nodes:
            output = node.output[0]
            carried = self._carried(graph, node)
            if output in convolutions:
                self.integer.add(output)
                self._join([node.input[0]])
                self._join([output])
            elif self.integer.intersection(carried):
                self.integer.add(output)
                self._join([*carried, output])

    def _carried(self, graph: Graph, node: Node) -> list[str]:
        """The inputs whose factors, if they are all the same, are the output's too."""
        shape = graph.shapes.get(node.output[0])
        if not side(graph, node.output[0]) or len(node.output) > 1:
            return []
        if node.output[0] in self.rectified or node.op_type in ("MaxPool", "HardSwish"):
            return [node.input[0]]
        if node.op_type == "Add":
            is_residual = all(side(graph, x) and graph.shapes[x] == shape for x in node.input)
            return list(node.input) if is_residual else []
        if node.op_type == "Mul" and graph.shapes.get(node.input[0]) == shape:
            gate = self.makers.get(node.input[1])
            if gate and gate.op_type in GATES and side(graph, gate.output[0]) == 1:
                return [node.input[0]]
        return []

    def _join(self, names: list[str]) -> None:
        joined = set(names).union(*(self.alike.get(name, ()) for name in names))
        self.alike.update(dict.fromkeys(joined, joined))

    def is_bounded(self, name: str) -> bool:
        """ReLU6 clips every channel at one value, so they must all have one factor."""
        rectified = self.alike[name] & self.rectified
        return any(self.makers[each].op_type == "Clip" for each in rectified)

    def after_rectifier(self, name: str) -> str:
        """What a tensor becomes, if a rectifier is all that reads it. Otherwise, itself."""
        outputs = [node.output[0] for node in self.readers[name]]
        return outputs[0] if len(outputs) == 1 and outputs[0] in self.rectified else name

    def floor(self, name: str) -> float:
        """Below this, all that reads the tensor gives zero or nearly so."""
        readers = self.readers[name]
        operations = [node.op_type for node in readers]
        if operations == ["HardSwish"]:
            return -3
        if operations == ["Sigmoid", "Mul"] and readers[0].output[0] in readers[1].input:  # SiLU
            return -7
        return -np.inf


class _Writer:
    """Adds a graph's nodes again, in order. A tensor may exist as integers, as floats, or both."""

    def __init__(self, graph: Graph, plan: Plan, measured: dict[str, Channels]) -> None:
        self.graph = graph
        self.plan = plan
        self.measured = measured
        self.integers: dict[str, str] = {}
        self.floats: dict[str, str] = {}
        self.factors: dict[str, Array] = {}
        self.grids: dict[str, Grid] = {}

        ranges = {name: self._range(name) for name in plan.alike}
        for name, alike in plan.alike.items():
            reach = np.max([np.abs(ranges[each]) for each in alike], axis=(0, 1))
            self.factors[name] = np.ones_like(reach) if plan.is_bounded(name) else equalising(reach)
            low, high = ranges[name] / self.factors[name]
            step = max(float(high.max() - low.min()) / 255, TINY)
            self.grids[name] = Grid(step, zero=round(-low.min() / step))

    def _range(self, name: str) -> Array:
        """(2, channels): the lowest and the highest value that matter. Zero is always within."""
        channels = self.measured[self.plan.after_rectifier(name)]
        return np.stack([channels.low.clip(self.plan.floor(name), 0), channels.high.clip(0, None)])

    def _constants(self, grid: Grid) -> tuple[str, str]:
        return self.graph.constant(grid.step), self.graph.constant(grid.zero, np.uint8)

    def _quantise(self, floats: str, grid: Grid) -> str:
        return self.graph.add("QuantizeLinear", floats, *self._constants(grid))

    def _dequantise(self, integers: str, grid: Grid) -> str:
        return self.graph.add("DequantizeLinear", integers, *self._constants(grid))

    def _as_integers(self, name: str) -> str:
        if name not in self.integers:
            inverse = self.graph.constant(1 / self.factors[name][:, None, None])
            divided = self.graph.add("Mul", name, inverse)
            self.integers[name] = self._quantise(divided, self.grids[name])
        return self.integers[name]

    def _divided(self, name: str) -> str:
        """As floats that still lack the factors. ONNX Runtime fuses this with what follows."""
        return self._dequantise(self._as_integers(name), self.grids[name])

    def _as_floats(self, name: str) -> str:
        if name not in self.plan.integer:
            return name
        if name not in self.floats:
            factors = self.graph.constant(self.factors[name][:, None, None])
            self.floats[name] = self.graph.add("Mul", self._divided(name), factors)
        return self.floats[name]

    def write(self, node: Node) -> None:
        output = node.output[0]
        if output in self.plan.convolutions:
            self._write_convolution(node)
        elif output in self.plan.integer:
            self._write_carrier(node)
        else:
            node.input[:] = [self._as_floats(name) for name in node.input]
            self.graph.nodes.append(node)

    def _write_convolution(self, node: Node) -> None:
        source, output = node.input[0], node.output[0]
        kernel = self.graph.constants[node.input[1]]
        kernel = kernel * by_column(self.factors[source], kernel)
        kernel = kernel / by_row(self.factors[output], kernel)
        bias = self.graph.bias(node) / self.factors[output]
        grid = self.grids[output]
        self.integers[output] = self._convolve(source, kernel, bias, grid, attributes(node))

    def _convolve(
        self, source: str, kernel: Array, bias: Array, grid: Grid, settings: dict[str, Any]
    ) -> str:
        graph, input_step = self.graph, self.grids[source].step
        is_depthwise = kernel.shape[:2] == (settings.get("group"), 1)  # its sums cannot overflow
        least_step = np.abs(bias) / input_step / LARGEST_BIAS + TINY
        whole, steps = rounded(kernel, EIGHT_BITS if is_depthwise else SEVEN_BITS, least_step)
        means = self.measured[source].mean / self.factors[source]
        bias = bias + mean_shift(kernel, whole, steps, means)
        return graph.add(
            "QLinearConv",
            self._as_integers(source),
            *self._constants(self.grids[source]),
            graph.constant(whole, np.int8),
            graph.constant(steps),
            graph.constant(0, np.int8),
            *self._constants(grid),
            graph.constant(np.round(bias / steps / input_step), np.int32),
            **settings,
        )

    def _write_carrier(self, node: Node) -> None:
        source, output = node.input[0], node.output[0]
        if output in self.plan.rectified and self.grids[source] == self.grids[output]:
            self.integers[output] = self.integers[source]
            return
        if node.op_type == "MaxPool":  # ONNX Runtime pools integers only on one grid
            self.grids[output] = self.grids[source]

        if node.op_type in ("HardSwish", "Mul"):
            result = self.graph.add("Mul", self._divided(source), self._gate(node))
        else:
            inputs = [self._divided(x) if x in self.grids else x for x in node.input]
            result = self.graph.add(node.op_type, *inputs, **attributes(node))
        self.integers[output] = self._quantise(result, self.grids[output])

    def _gate(self, node: Node) -> str:
        """What multiplies the node's first input."""
        if node.op_type == "Mul":
            return self._dequantise(self._quantise(node.input[1], GATE_GRID), GATE_GRID)
        # HardSwish's gate is x / 6 + 1 / 2. The grid clips it, and the kernel undoes the factors.
        factors = self.factors[node.input[0]]
        kernel = factors.reshape(-1, 1, 1, 1) / 6
        bias = np.full_like(factors, 0.5)
        gate = self._convolve(node.input[0], kernel, bias, GATE_GRID, {"group": len(factors)})
        return self._dequantise(gate, GATE_GRID)


def make_static(graph: Graph, convolutions: set[str], measured: dict[str, Channels]) -> None:
    """`measured` has every map in the plan."""
    writer = _Writer(graph, Plan(graph, convolutions), measured)
    for node in graph.take_nodes():
        writer.write(node)
