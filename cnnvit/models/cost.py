"""Parameters and multiply-accumulates of any module, by tracing the operators that it runs."""

import re
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode, flop_registry, sdpa_flop_count

from cnnvit.errors import Refusal
from cnnvit.models.restoring import borrowed
from cnnvit.study.arguments import checked
from cnnvit.study.values import Count

aten = torch.ops.aten
# What torch's counter lacks, in FLOPs from the operands' shapes.
FORMULAS = {
    aten._scaled_dot_product_flash_attention_for_cpu: lambda q, k, v, *_, **__: sdpa_flop_count(
        q, k, v
    ),
    aten.mv: lambda matrix, *_, **__: 2 * matrix.numel(),
    aten.dot: lambda vector, *_, **__: 2 * vector.numel(),
    aten.addmv: lambda bias, matrix, *_, **__: 2 * matrix.numel(),
}
# Operators that hide matrix products. Counting them as free would be silently wrong.
HIDDEN = re.compile(r"mm(_|$)|conv(?!ert)|attention|transformer|rnn|lstm|gru|^_?(tri)?linear|cdist")


class _Guard(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operator = func.overloadpacket
        if HIDDEN.search(operator.__name__) and operator not in flop_registry | FORMULAS:
            raise Refusal(f"The MAC counter cannot count the operator {operator}.")
        return func(*args, **(kwargs or {}))


class _Unfused(TorchFunctionMode):
    """While any such mode is on, torch's transformer layers run as separate operators."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*args, **(kwargs or {}))


@checked
def count_macs(model: nn.Module, image_size: Count = 32) -> int:
    """MACs of one image's forward pass: convolutions, linear layers and attention products.

    Normalisation, activations, pooling and softmax are left out. `model` is not changed.

    >>> cnnvit.count_macs(cnnvit.build_model("cnn", num_classes=100), image_size=32)
    67922688
    """
    # Inference mode would hand over operators undecomposed.
    with borrowed(model), torch.inference_mode(False):
        model.to("cpu", torch.float32).eval()
        model.requires_grad_(False)  # or the counter would hook into a backward pass
        counter = FlopCounterMode(display=False, custom_mapping=FORMULAS)
        with torch.no_grad(), _Unfused(), _Guard(), counter:
            model(torch.zeros(1, 3, image_size, image_size, dtype=torch.float32))
    return int(counter.get_total_flops()) // 2


@checked
def count_params(model: nn.Module) -> int:
    """The numbers in its parameters, frozen ones too. Buffers do not count.

    >>> cnnvit.count_params(cnnvit.build_model("cnn", num_classes=100))
    959452
    """
    return sum(parameter.numel() for parameter in model.parameters())
