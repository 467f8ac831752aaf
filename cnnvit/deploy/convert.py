"""Converts a PyTorch model to an ONNX file that gives the same logits, and that file to int8."""

import copy
import io
import logging
import math
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from pathlib import Path

import numpy as np
import onnx
import torch
from onnxruntime import quantization
from torch import nn

from cnnvit.deploy.script import open_model
from cnnvit.errors import NO_ROOM
from cnnvit.metrics import Array

METHODS = ("static", "dynamic")
TOLERANCE = 1e-3  # of the largest logit; a faithful file is within about 1e-6
TRACED_BATCH = 2
CALIBRATION_BATCH = 8
EIGHT_BIT_TYPES = (onnx.TensorProto.INT8, onnx.TensorProto.UINT8)
FLOAT_TYPES = (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16, onnx.TensorProto.DOUBLE)
Traces = dict[str, torch.onnx.ONNXProgram]


class Unconvertible(Exception):
    """Why this model has no such file. It does not stop a study."""


def _outside_cause(error: Exception) -> BaseException | None:
    """The converters wrap even a full disk or Ctrl-C, which are no failure of the model's."""
    if isinstance(error, OSError):
        return error
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, KeyboardInterrupt | MemoryError):
            return cause
        if isinstance(cause, OSError) and cause.errno in NO_ROOM:
            return cause
        cause = cause.__cause__ or cause.__context__
    return None


@contextmanager
def _converting() -> Iterator[None]:
    """The converters print pages of advice, and raise whatever a model's own code leads them to."""
    level_before = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            yield
    except Exception as error:
        outside = _outside_cause(error)
        if outside is not None:
            raise outside from None
        cause = error.__cause__ or error
        first_line = str(cause).strip().partition("\n")[0]
        raise Unconvertible(f"{type(cause).__name__}: {first_line[:200]}") from error
    finally:
        logging.disable(level_before)


def _trace(model: nn.Module, inputs: Array) -> torch.onnx.ONNXProgram:
    program = torch.onnx.export(
        model,
        (torch.from_numpy(inputs[:TRACED_BATCH]),),
        input_names=["images"],
        output_names=["logits"],
        dynamic_shapes=({0: torch.export.Dim("batch")},),
        dynamo=True,
        verbose=False,
        optimize=False,  # that would fold the weights into each other
    )
    assert program is not None
    return program


def _serialise(trace: torch.onnx.ONNXProgram, weights: dict[str, torch.Tensor]) -> bytes:
    """The traced graph with these weights. The trace itself stays as it was."""
    program = copy.copy(trace)
    program.model = trace.model.clone()
    program.apply_weights(weights)
    program.optimize()
    proto = program.model_proto
    for part in (proto.graph, *proto.graph.node, *proto.graph.value_info):
        part.ClearField("metadata_props")  # stack traces, with this machine's paths
    return proto.SerializeToString()


def to_onnx(model: nn.Module, inputs: Array, traces: Traces | None = None, key: str = "") -> bytes:
    """For any batch size. `model` is on the CPU, in evaluation mode.

    Tracing takes seconds, so `traces` keeps the last one for more weights under the same `key`.
    The file is checked on `inputs`, real images: on noise, a network may leave whole layers idle.
    """
    if traces is None:
        traces = {}
    weights = {**dict(model.named_buffers()), **model.state_dict()}
    with _converting():
        # A trace that holds other tensors than the weights would carry another seed's values.
        reusable = key in traces and traces[key].model.graph.initializers.keys() <= weights.keys()
        if not reusable:
            traces.clear()
            traces[key] = _trace(model, inputs)
        content = _serialise(traces[key], weights)
        exported = open_model(content, torch.get_num_threads())
        checks = [(images, exported(images)) for images in (inputs[:1], inputs)]
    for images, found in checks:
        with torch.no_grad():
            expected = model(torch.from_numpy(images)).numpy()
        gap = np.abs(found - expected).max() if found.shape == expected.shape else np.inf
        if not gap <= TOLERANCE * max(1, np.abs(expected).max()):  # NaN fails too
            raise Unconvertible(f"its logits differ from PyTorch's by {gap:.2g}")
    return content


class _Batches(quantization.CalibrationDataReader):  # type: ignore[misc]
    def __init__(self, inputs: Array) -> None:
        batches = np.array_split(inputs, math.ceil(len(inputs) / CALIBRATION_BATCH))
        self.feeds = ({"images": batch} for batch in batches)

    def get_next(self) -> dict[str, Array] | None:
        return next(self.feeds, None)


def to_int8(content: bytes, method: str, inputs: Array) -> bytes:
    """`inputs` set the static method's ranges.

    Weights keep to 7 bits: with 8, sums overflow on x86 CPUs without VNNI, and the accuracy that
    was measured here would not hold there.
    """
    with tempfile.TemporaryDirectory() as scratch, _converting():
        fp32_file = Path(scratch, "fp32.onnx")
        int8_file = Path(scratch, "int8.onnx")
        proto = onnx.load_from_string(content)
        proto.graph.ClearField("value_info")  # the quantiser transposes weights, and infers anew
        onnx.save(proto, fp32_file)
        options = {"per_channel": True, "reduce_range": True}
        if method == "static":
            unsigned = quantization.QuantType.QUInt8
            quantization.quantize_static(
                fp32_file, int8_file, _Batches(inputs), activation_type=unsigned, **options
            )
        else:  # ONNX Runtime's dynamic convolutions are slower than fp32's
            quantization.quantize_dynamic(fp32_file, int8_file, ["MatMul"], **options)
        open_model(int8_file, threads=1)(inputs[:1])
        return int8_file.read_bytes()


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
