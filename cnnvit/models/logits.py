"""Finds the logits among a model's outputs, where it has more than one."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn


def logits_in(output: Any, classes: int) -> Any:
    """Its `logits`, or a tuple's first (batch, classes) tensor; else the output as it is."""
    if isinstance(output, Mapping):
        return output.get("logits", output)
    if hasattr(output, "logits"):
        return output.logits
    if isinstance(output, tuple | list):
        tensors = [part for part in output if torch.is_tensor(part)]
        fitting = [tensor for tensor in tensors if tensor.shape[1:] == (classes,)]
        return next(iter(fitting or tensors), output)
    return output


class LogitsOnly(nn.Module):
    """Stands in for a model that is the caller's, and must stay as it is."""

    def __init__(self, model: nn.Module, classes: int) -> None:
        super().__init__()
        self.model, self.classes = model, classes

    def forward(self, images: Tensor) -> Any:
        return logits_in(self.model(images), self.classes)


def keep_only_logits(model: nn.Module, classes: int) -> None:
    """For a study's own copy of a model, whose weights must keep their names."""
    if not isinstance(model, torch.jit.ScriptModule):  # which takes no hook
        model.register_forward_hook(partial(_hook, classes))


def _hook(classes: int, model: nn.Module, inputs: Any, output: Any) -> Any:
    return logits_in(output, classes)
