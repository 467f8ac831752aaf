"""Blocks after which a model, or the process's random state, is as it was before."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.parameter import is_lazy


@contextmanager
def isolated(default_dtype: torch.dtype = torch.float32) -> Iterator[None]:
    """Restores torch's default type, and the generators of torch, NumPy and Python."""
    dtype = torch.get_default_dtype()
    numpy_state = np.random.get_state()  # noqa: NPY002
    python_state = random.getstate()
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    torch.set_default_dtype(default_dtype)
    try:
        with torch.random.fork_rng(devices=gpus, device_type="cuda"):
            yield
    finally:
        torch.set_default_dtype(dtype)
        np.random.set_state(numpy_state)  # noqa: NPY002
        random.setstate(python_state)


@contextmanager
def borrowed(model: nn.Module) -> Iterator[None]:
    """Inside, the model may be moved, converted and run in either mode. Lazy layers stay made.

    A copy would not do. torch cannot copy a model that holds a computed tensor, as under
    weight_norm, and a copy's hooks go on writing to the original.
    """
    was_training = model.training
    modules = [each for each in model.modules() if not isinstance(each, LazyModuleMixin)]
    containers: list[Any] = [vars(module) for module in modules]
    for module in modules:
        containers += [each for each in vars(module).values() if isinstance(each, dict | list)]
    contents = [container.copy() for container in containers]

    weights = [weight for weight in model.parameters() if not is_lazy(weight)]
    gradients = [weight.grad for weight in weights if weight.grad is not None]
    tensors = [(each, each.data, each.requires_grad) for each in (*weights, *gradients)]
    buffers = [(each, each.clone()) for each in model.buffers() if not is_lazy(each)]
    try:
        yield
    finally:
        model.train(was_training)
        for container, content in zip(containers, contents, strict=True):
            container.clear()
            if isinstance(container, dict):
                container.update(content)
            else:
                container.extend(content)
        for tensor, data, requires_grad in tensors:
            tensor.data = data
            if requires_grad != tensor.requires_grad:
                tensor.requires_grad_(requires_grad)
        for buffer, values in buffers:
            if buffer.layout == torch.strided and not torch.equal(buffer, values):
                buffer.data.copy_(values)
