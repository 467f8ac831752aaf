"""Converts a PyTorch model to an ONNX file that gives the same logits."""

import copy
import io
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr

import numpy as np
import torch
from torch import nn

from cnnvit.deploy.script import open_model
from cnnvit.errors import NO_ROOM
from cnnvit.metrics import Array

TOLERANCE = 1e-3  # of the largest logit; a faithful file is within about 1e-6
TRACED_BATCH = 2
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
def converting() -> Iterator[None]:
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
    with converting():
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
