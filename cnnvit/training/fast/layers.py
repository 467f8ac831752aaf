"""Faster ways to compute the same layers. The models know nothing of them.

Each replaces one module's `forward` for the length of a `with` block, so weights and their
names stay as they were. docs/performance.md has what each is worth.
"""

import ctypes
import platform
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TypeGuard

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from cnnvit.models.vit import Attention, EncoderBlock, ViT
from cnnvit.training.device import Machine
from cnnvit.training.fast.vit import class_token_block, fused_attention, is_stock, lean_attention
from cnnvit.training.fast.wide_norm import NARROW_CHANNELS, wide_batch_norm

Forward = Callable[[Tensor], Tensor]
MASK_LEVELS = 2**16
VECTOR_CHANNELS = 16  # with AVX-512; 8 with AVX2


def word_dropout(module: nn.Dropout, x: Tensor) -> Tensor:
    """torch's CPU dropout draws one number an element; this cuts four from each 64-bit word."""
    dropped = round(module.p * MASK_LEVELS)
    if not module.training or not 0 < dropped < MASK_LEVELS:
        return functional.dropout(x, module.p, module.training)
    seed = int(torch.randint(2**62, ()))  # so the mask follows torch's seed
    words = np.random.SFC64(seed).random_raw((x.numel() + 3) // 4)
    keep = torch.from_numpy(words.view(np.uint16)[: x.numel()] >= dropped).view(torch.uint8)
    # Scaling comes second because bf16 cannot hold 1 / 0.9 as a mask value.
    return (x * keep.view(x.shape).to(x.dtype)).mul_(MASK_LEVELS / (MASK_LEVELS - dropped))


def conv_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """A linear layer over tokens, in a row or a grid, as a 1x1 convolution, without copying.

    In fp32 torch gives linear layers to MKL, which is slow on AMD CPUs, and convolutions to oneDNN.
    """
    if x.ndim not in (3, 4):
        return functional.linear(x, weight, bias)
    pixels = (x.unsqueeze(1) if x.ndim == 3 else x).permute(0, 3, 1, 2)
    result = functional.conv2d(pixels, weight[:, :, None, None], bias).permute(0, 2, 3, 1)
    return result.squeeze(1) if x.ndim == 3 else result


def _class_token_swap(model: nn.Module, machine: Machine) -> dict[nn.Module, Forward]:
    if type(model) is not ViT or machine.device.type != "cpu" or machine.compiled:
        return {}
    return {
        last: partial(class_token_block, last)
        for last in model.blocks[-1:]
        if is_stock(last, EncoderBlock)
    }


def subsampled_conv(module: nn.Conv2d, x: Tensor) -> Tensor:
    """A strided 1x1 convolution that skips pixels first.

    With channels last and less than a vector of them, oneDNN's own writes past its buffer, and so
    crashes or gives a wrong gradient (github.com/uxlfoundation/oneDNN/issues/6035).
    """
    kept = x[..., :: module.stride[0], :: module.stride[1]]
    return functional.conv2d(kept, module.weight, module.bias, groups=module.groups)


def _overruns(module: nn.Module) -> TypeGuard[nn.Conv2d]:
    return (
        type(module) is nn.Conv2d
        and module.kernel_size == (1, 1)
        and module.padding in ((0, 0), "valid")
        and module.stride != (1, 1)
        and module.in_channels // module.groups < VECTOR_CHANNELS
    )


def depthwise_in_fp32(module: nn.Conv2d, x: Tensor) -> Tensor:
    """In bf16, oneDNN's gradients of a strided or a 5x5 one take up to a hundred times as long."""
    if not torch.is_grad_enabled():
        return module._conv_forward(x, module.weight, module.bias)
    with torch.autocast("cpu", enabled=False):
        return module._conv_forward(x.float(), module.weight, module.bias).to(x.dtype)


def _slow_in_bf16(module: nn.Module) -> TypeGuard[nn.Conv2d]:
    return (
        type(module) is nn.Conv2d
        and module.groups == module.in_channels > 1
        and (module.stride, module.kernel_size) != ((1, 1), (3, 3))
    )


def _linear_module(module: nn.Linear, x: Tensor) -> Tensor:
    return conv_linear(x, module.weight, module.bias)


def _faster(module: nn.Module, machine: Machine) -> Forward | None:
    """Exact types only: a subclass may compute something else."""
    if is_stock(module, Attention) and machine.replays and machine.precision == "bf16":
        return partial(fused_attention, module)
    if machine.device.type == "cpu" and _overruns(module):
        return partial(subsampled_conv, module)
    if machine.device.type != "cpu" or machine.compiled:  # a compiler has ways of its own
        return None
    as_conv = machine.precision == "fp32" and torch.backends.mkl.is_available()
    if type(module) is nn.Dropout:
        return partial(word_dropout, module)
    if machine.precision == "bf16" and _slow_in_bf16(module):
        return partial(depthwise_in_fp32, module)
    if type(module) is nn.Linear and as_conv:
        return partial(_linear_module, module)
    if is_stock(module, Attention):
        return partial(lean_attention, module, conv_linear if as_conv else functional.linear)
    if type(module) is nn.BatchNorm2d and module.num_features < NARROW_CHANNELS:
        return partial(wide_batch_norm, module)
    return None


@contextmanager
def accelerated(model: nn.Module, machine: Machine) -> Iterator[None]:
    swaps = {module: forward for module in model.modules() if (forward := _faster(module, machine))}
    swaps |= _class_token_swap(model, machine)
    for module, forward in swaps.items():
        module.forward = forward
    try:
        yield
    finally:
        for module in swaps:
            del module.forward


def place(model: nn.Module, machine: Machine) -> nn.Module:
    """Moves the model to the device, channels last where that is the faster layout."""
    model.to(machine.device, machine.dtype)
    layout = torch.contiguous_format if machine.device.type == "mps" else torch.channels_last
    return model.to(memory_format=layout)  # type: ignore[call-overload]


def keep_freed_memory() -> None:
    """Stops glibc from handing freed activations back, which costs page faults on every step.

    This lasts for the process, so only training and evaluation call it, never an import.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        libc = ctypes.CDLL(None)
        libc.mallopt(trim_threshold, 2**30)
        libc.mallopt(mmap_threshold, 2**25)  # the most that glibc allows
