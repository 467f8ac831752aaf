"""Parameters and multiply-accumulates of any module, by tracing the operators that it runs."""

import copy
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from cnnvit.errors import Refusal


def _product(first: int) -> Callable[[Any, Any], int]:
    """Each output of a matrix product sums over the left operand's last dimension."""
    return lambda args, out: out.numel() * args[first].shape[-1]


def _convolution(args: Any, out: Tensor) -> int:
    images, weight, transposed = args[0], args[1], args[6]
    return (images if transposed else out).numel() * weight[0].numel()


def _attention(args: Any, _: Any) -> int:
    query, key, value = args[:3]
    return query.shape[:-1].numel() * key.shape[-2] * (query.shape[-1] + value.shape[-1])


COUNTED = {
    **dict.fromkeys(("mm", "bmm", "mv", "dot"), _product(0)),
    **dict.fromkeys(("addmm", "baddbmm", "addmv"), _product(1)),
    "convolution": _convolution,
    "_scaled_dot_product_flash_attention_for_cpu": _attention,
}
# Operators that hide matrix products. Counting them as free would be silently wrong.
HIDDEN = re.compile(r"mm(_|$)|conv(?!ert)|attention|transformer|rnn|lstm|gru|^_?(tri)?linear|cdist")


class _Counter(TorchDispatchMode):
    macs = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        out = func(*args, **(kwargs or {}))
        name = func.overloadpacket.__name__
        if name in COUNTED:
            self.macs += COUNTED[name](args, out)
        elif HIDDEN.search(name):
            raise Refusal(f"The MAC counter cannot count the operator {func.overloadpacket}.")
        return out


class _Unfused(TorchFunctionMode):
    """While any such mode is on, torch's transformer layers run as separate operators."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*args, **(kwargs or {}))


def count_macs(model: nn.Module, image_size: int = 32) -> int:
    """MACs of one image's forward pass: convolutions, linear layers and attention products.

    Normalisation, activations, pooling and softmax are left out. `model` is not changed.
    """
    with torch.inference_mode(False):  # inference mode would hand over operators undecomposed
        traced = copy.deepcopy(model).to("cpu", torch.float32).eval()
        with torch.no_grad(), _Unfused(), _Counter() as counter:
            traced(torch.zeros(1, 3, image_size, image_size))
    return int(counter.macs)


def count_params(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())
