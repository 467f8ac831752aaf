"""A PyTorch model -> an ONNX file that gives the same logits -> its int8 forms."""

import copy
import io
import logging
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, suppress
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
Traces = dict[str, torch.onnx.ONNXProgram]


class Unconvertible(Exception):
    """Why this model has no such file. It does not stop a study."""


def _is_disk(link: BaseException, outermost: BaseException) -> bool:
    return isinstance(link, OSError) and (link is outermost or link.errno in NO_ROOM)


@contextmanager
def _converting() -> Iterator[None]:
    """The converters print pages of advice, and raise whatever a model's own code leads them to."""
    before = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            yield
    except Exception as error:
        link: BaseException | None = error
        while link:  # they wrap even what is this machine's doing, which must not be stored
            if isinstance(link, KeyboardInterrupt | MemoryError) or _is_disk(link, error):
                raise link from None
            link = link.__cause__ or link.__context__
        cause = error.__cause__ or error
        told = next(iter(str(cause).strip().splitlines()), "")
        raise Unconvertible(f"{type(cause).__name__}: {told[:200]}") from error
    finally:
        logging.disable(before)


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


def to_onnx(model: nn.Module, inputs: Array, traces: Traces | None = None, key: str = "") -> bytes:
    """For any batch size. `model` is on the CPU, in evaluation mode.

    Tracing takes seconds, so `traces` keeps the last one for more weights under the same `key`.
    The file is checked on `inputs`, real images: on noise, a network may leave whole layers idle.
    """
    checked, traces = (inputs[:1], inputs), {} if traces is None else traces
    weights = {**dict(model.named_buffers()), **model.state_dict()}
    with _converting():
        if key not in traces or traces[key].model.graph.initializers.keys() - weights.keys():
            traces.clear()
            traces[key] = _trace(model, inputs)
        program = copy.copy(traces[key])
        program.model = (traced := program.model).clone()
        with suppress(AttributeError):  # so that new nodes are numbered as without the clone
            program.model.graph._name_authority = copy.deepcopy(traced.graph._name_authority)
        program.apply_weights(weights)
        program.optimize()
        proto = program.model_proto
        for part in (proto.graph, *proto.graph.node, *proto.graph.value_info):
            part.ClearField("metadata_props")  # stack traces, with this machine's paths
        content = proto.SerializeToString()
        exported = open_model(content)
        outputs = [exported(images) for images in checked]
    for images, theirs in zip(checked, outputs, strict=True):
        with torch.no_grad():
            ours = model(torch.from_numpy(images)).numpy()
        gap = np.abs(theirs - ours).max() if theirs.shape == ours.shape else np.inf
        if not gap <= TOLERANCE * max(1, np.abs(ours).max()):
            raise Unconvertible(f"its logits differ from PyTorch's by {gap:.2g}")
    return content


class _Batches(quantization.CalibrationDataReader):  # type: ignore[misc]
    def __init__(self, inputs: Array) -> None:
        self.left = iter(np.array_split(inputs, -(-len(inputs) // CALIBRATION_BATCH)))

    def get_next(self) -> dict[str, Array] | None:
        return None if (batch := next(self.left, None)) is None else {"images": batch}


def to_int8(content: bytes, method: str, inputs: Array) -> bytes:
    """`inputs` set the static method's ranges.

    Weights keep to 7 bits: with 8, sums overflow on x86 CPUs without VNNI, and the accuracy that
    was measured here would not hold there.
    """
    with tempfile.TemporaryDirectory() as scratch, _converting():
        plain, small = Path(scratch, "plain.onnx"), Path(scratch, "small.onnx")
        proto = onnx.load_from_string(content)
        proto.graph.ClearField("value_info")  # the quantiser transposes weights, and infers anew
        onnx.save(proto, plain)
        options = {"per_channel": True, "reduce_range": True}
        if method == "static":
            unsigned = quantization.QuantType.QUInt8
            batches = _Batches(inputs)
            quantization.quantize_static(plain, small, batches, activation_type=unsigned, **options)
        else:  # ONNX Runtime's dynamic convolutions are slower than fp32's
            quantization.quantize_dynamic(plain, small, ["MatMul"], **options)
        open_model(small)(inputs[:1])
        return small.read_bytes()
