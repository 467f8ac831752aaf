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

from cnnvit.models.logits import LogitsOnly
from cnnvit.models.restoring import borrowed, isolated
from cnnvit.models.vit import Attention, EncoderBlock, ViT
from cnnvit.training.device import Machine
from cnnvit.training.fast.vit import class_token_block, fused_attention, is_stock, lean_attention
from cnnvit.training.fast.wide_norm import NARROW_CHANNELS, wide_batch_norm

Forward = Callable[[Tensor], Tensor]
CONTIGUOUS = "needs_contiguous"  # the attribute that marks a model which fails with channels last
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
    if isinstance(model, LogitsOnly):
        model = model.model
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
        return nn.Conv2d.forward(module, x)
    with torch.autocast("cpu", enabled=False):
        return nn.Conv2d.forward(module, x.float()).to(x.dtype)


def _slow_in_bf16(module: nn.Module) -> TypeGuard[nn.Conv2d]:
    return (
        type(module) is nn.Conv2d
        and module.groups == module.in_channels > 1
        and (module.stride, module.kernel_size) != ((1, 1), (3, 3))
    )


def _linear_module(module: nn.Linear, x: Tensor) -> Tensor:
    return conv_linear(x, module.weight, module.bias)


def _faster(module: nn.Module, machine: Machine, any_layout: bool) -> Forward | None:
    """Exact types only: a subclass may compute something else."""
    if "forward" in vars(module):  # its owner has replaced it
        return None
    if is_stock(module, Attention) and machine.replays and machine.precision == "bf16":
        return partial(fused_attention, module)
    if machine.device.type == "cpu" and _overruns(module):
        return partial(subsampled_conv, module)
    if machine.device.type != "cpu" or machine.compiled:  # a compiler has ways of its own
        return None
    as_conv = any_layout and machine.precision == "fp32" and torch.backends.mkl.is_available()
    if type(module) is nn.Dropout:
        return partial(word_dropout, module)
    if machine.precision == "bf16" and _slow_in_bf16(module):
        return partial(depthwise_in_fp32, module)
    if type(module) is nn.Linear and as_conv:
        return partial(_linear_module, module)
    if is_stock(module, Attention):
        return partial(lean_attention, module, conv_linear if as_conv else functional.linear)
    if any_layout and type(module) is nn.BatchNorm2d and module.num_features < NARROW_CHANNELS:
        return partial(wide_batch_norm, module)
    return None


@contextmanager
def accelerated(model: nn.Module, machine: Machine) -> Iterator[None]:
    swaps = {}
    for module in model.modules():
        forward = _faster(module, machine, any_layout=not _needs_contiguous(model))
        if forward:
            swaps[module] = forward
    swaps |= _class_token_swap(model, machine)
    for module, forward in swaps.items():
        module.forward = forward
    try:
        yield
    finally:
        for module in swaps:
            del module.forward


def place(model: nn.Module, machine: Machine, image_size: int | None = None) -> nn.Module:
    """Moves the model to the device, channels last where that is the faster layout.

    A model that calls `view` may fail in that layout. Given `image_size`, this tries it, and marks
    such a model so that it and its inputs stay contiguous.
    """
    model.to(machine.device, machine.dtype)
    vars(model).pop(CONTIGUOUS, None)
    on_apple = machine.device.type == "mps"
    if image_size and not on_apple and not _runs_channels_last(model, machine, image_size):
        vars(model)[CONTIGUOUS] = True
    stays = on_apple or _needs_contiguous(model)
    layout = torch.contiguous_format if stays else torch.channels_last
    return model.to(memory_format=layout)  # type: ignore[call-overload]


def laid_out(images: Tensor, model: nn.Module) -> Tensor:
    """(batch, 3, size, size) images, in a layout that the model takes."""
    return images.contiguous() if _needs_contiguous(model) else images


def _needs_contiguous(model: nn.Module) -> bool:
    return CONTIGUOUS in vars(model)


def _runs_channels_last(model: nn.Module, machine: Machine, size: int) -> bool:
    images = torch.zeros(2, size, size, 3, device=machine.device, dtype=machine.dtype)
    with borrowed(model), isolated(), accelerated(model, machine), torch.no_grad():
        try:
            model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
            for training in (False, True):
                with machine.autocast():
                    model.train(training)(images.permute(0, 3, 1, 2))
        except RuntimeError:
            return False
    return True


def keep_freed_memory() -> None:
    """Stops glibc from handing freed activations back, which costs page faults on every step.

    This lasts for the process, so only training and evaluation call it, never an import.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        libc = ctypes.CDLL(None)
        libc.mallopt(trim_threshold, 2**30)
        libc.mallopt(mmap_threshold, 2**25)  # the most that glibc allows
