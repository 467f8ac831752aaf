"""Faster ways to compute the same layers. The models know nothing of them.

Each replaces one module's `forward` for the length of a `with` block, so weights and their
names stay as they were. docs/performance.md has what each is worth.
"""

import ctypes
import math
import platform
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TypeGuard, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from cnnvit.models.vit import Attention, EncoderBlock, ViT
from cnnvit.training.device import Machine
from cnnvit.training.replay import may_replay
from cnnvit.training.wide_norm import NARROW_CHANNELS, wide_batch_norm

Forward = Callable[[Tensor], Tensor]
MASK_LEVELS = 2**16
VECTOR_CHANNELS = 16  # with AVX-512; 8 with AVX2


def _dropped(module: nn.Dropout) -> int:
    """How many of a mask's levels drop an element; 0 where masks from words do not apply."""
    return round(module.p * MASK_LEVELS) % MASK_LEVELS


def _mask(module: nn.Dropout, like: Tensor) -> Tensor:
    """torch's CPU dropout draws one number an element; this cuts four from each 64-bit word."""
    seed = int(torch.randint(2**62, ()))  # so the mask follows torch's seed
    words = np.random.SFC64(seed).random_raw((like.numel() + 3) // 4)
    keep = torch.from_numpy(words.view(np.uint16)[: like.numel()] >= _dropped(module))
    return keep.view(torch.uint8).view(like.shape).to(like.dtype)


def _scale(module: nn.Dropout) -> float:
    """Apart from the mask, because bf16 cannot hold 1 / 0.9."""
    return MASK_LEVELS / (MASK_LEVELS - _dropped(module))


def word_dropout(module: nn.Dropout, x: Tensor) -> Tensor:
    if not (module.training and _dropped(module)):
        return functional.dropout(x, module.p, module.training)
    return (x * _mask(module, x)).mul_(_scale(module))


def conv_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """A linear layer over (batch, tokens, width) as a 1x1 convolution, without copying.

    In fp32 torch gives linear layers to MKL, which is slow on AMD CPUs, and convolutions to oneDNN.
    """
    if x.ndim != 3:
        return functional.linear(x, weight, bias)
    pixels = x.unsqueeze(1).permute(0, 3, 1, 2)
    return functional.conv2d(pixels, weight[:, :, None, None], bias).permute(0, 2, 3, 1).squeeze(1)


def _mixed(module: Attention, linear: Callable[..., Tensor], x: Tensor) -> Tensor:
    """Casts the input once, not three times, and folds 1 / sqrt(d) into the query's weights."""
    if torch.is_autocast_enabled("cpu"):
        x = x.to(torch.get_autocast_dtype("cpu"))
    scale = 1 / math.sqrt(x.shape[-1] // module.heads)
    q, k, v = (
        linear(x, weight, bias).unflatten(-1, (module.heads, -1)).transpose(1, 2).contiguous()
        for weight, bias in (
            (module.query.weight * scale, module.query.bias * scale),
            (module.key.weight, module.key.bias),
            (module.value.weight, module.value.bias),
        )
    )
    return ((q @ k.transpose(-2, -1)).softmax(dim=-1) @ v).transpose(1, 2).flatten(2)


def lean_attention(module: Attention, linear: Callable[..., Tensor], x: Tensor) -> Tensor:
    return module.out(_mixed(module, linear, x))


def _add_branch(x: Tensor, dropout: nn.Dropout, last: nn.Linear, hidden: Tensor) -> Tensor:
    """x + dropout(last(hidden)), with the scale in the weights and the rest in place."""
    scale = _scale(dropout)
    y = functional.linear(hidden.flatten(0, 1), last.weight * scale, last.bias * scale)
    return y.mul_(_mask(dropout, y)).to(x.dtype).add_(x.flatten(0, 1)).view_as(x)


def lean_block(block: EncoderBlock, dtype: torch.dtype, x: Tensor) -> Tensor:
    """A block with dropout, in fewer passes over memory. Norms read `dtype`; sums keep x's."""
    if not (block.attention_dropout.training and block.mlp_dropout.training):
        return EncoderBlock.forward(block, x)
    mixed = _mixed(block.attention, functional.linear, block.attention_norm(x.to(dtype)))
    x = _add_branch(x, block.attention_dropout, block.attention.out, mixed)
    first, activation, last = block.mlp
    hidden = activation(first(block.mlp_norm(x.to(dtype))))
    return _add_branch(x, block.mlp_dropout, cast(nn.Linear, last), hidden)


def fused_attention(module: Attention, x: Tensor) -> Tensor:
    """For a GPU: one product for query, key and value, and one kernel for the attention."""
    layers = module.query, module.key, module.value
    weight, bias = (
        torch.cat([getattr(each, name) for each in layers]) for name in ("weight", "bias")
    )
    packed = functional.linear(x, weight, bias).unflatten(-1, (3, module.heads, -1))
    q, k, v = (part.transpose(1, 2) for part in packed.unbind(2))
    return module.out(functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))


def _first_of(tokens: int, dropout: nn.Dropout, x: Tensor) -> Tensor:
    """Dropout on the first token, with the mask that it would get among all: the same run."""
    if not (dropout.training and dropout.p):
        return x
    return dropout(x.expand(-1, tokens, -1))[:, :1]


def class_token_block(block: EncoderBlock, x: Tensor) -> Tensor:
    """A ViT's last block for the one token that its head reads: (batch, 1, width) out."""
    attention, normed = block.attention, block.attention_norm(x)
    q, k, v = (
        tokens.unflatten(-1, (attention.heads, -1)).transpose(1, 2)
        for tokens in (
            attention.query(normed[:, :1]),
            attention.key(normed),
            attention.value(normed),
        )
    )
    weights = (q @ k.transpose(-2, -1) / math.sqrt(q.shape[-1])).softmax(dim=-1)
    mixed, tokens = attention.out((weights @ v).transpose(1, 2).flatten(2)), x.shape[1]
    x = x[:, :1] + _first_of(tokens, block.attention_dropout, mixed)
    return x + _first_of(tokens, block.mlp_dropout, block.mlp(block.mlp_norm(x)))


def _is_stock(block: nn.Module) -> TypeGuard[EncoderBlock]:
    """Whether every layer is of the type that the block was built with."""
    with torch.device("meta"):
        stock = EncoderBlock(1, 1, 1, 0)
    return list(map(type, block.modules())) == list(map(type, stock.modules()))


def _block_swaps(model: nn.Module, machine: Machine) -> dict[nn.Module, Forward]:
    if type(model) is not ViT or machine.device.type != "cpu" or machine.compiled:
        return {}
    swaps: dict[nn.Module, Forward] = {}
    for block in filter(_is_stock, model.blocks):
        masked = _dropped(block.attention_dropout) and _dropped(block.mlp_dropout)
        if block is model.blocks[-1]:
            swaps[block] = partial(class_token_block, block)
        elif masked and machine.precision == "bf16":
            swaps[block] = partial(lean_block, block, torch.bfloat16)
    return swaps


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


def _linear_module(module: nn.Linear, x: Tensor) -> Tensor:
    return conv_linear(x, module.weight, module.bias)


def _faster(module: nn.Module, machine: Machine) -> Forward | None:
    """Exact types only: a subclass may compute something else."""
    if type(module) is Attention and may_replay(machine) and machine.precision == "bf16":
        return partial(fused_attention, module)
    if machine.device.type == "cpu" and _overruns(module):
        return partial(subsampled_conv, module)
    if machine.device.type != "cpu" or machine.compiled:  # a compiler has ways of its own
        return None
    as_conv = machine.precision == "fp32" and torch.backends.mkl.is_available()
    if type(module) is nn.Dropout:
        return partial(word_dropout, module)
    if type(module) is nn.Linear and as_conv:
        return partial(_linear_module, module)
    if type(module) is Attention:
        return partial(lean_attention, module, conv_linear if as_conv else functional.linear)
    if type(module) is nn.BatchNorm2d and module.num_features < NARROW_CHANNELS:
        return partial(wide_batch_norm, module)
    return None


@contextmanager
def accelerated(model: nn.Module, machine: Machine) -> Iterator[None]:
    swaps = {module: forward for module in model.modules() if (forward := _faster(module, machine))}
    swaps |= _block_swaps(model, machine)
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
    if machine.device.type != "mps":
        model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    return model


def keep_freed_memory() -> None:
    """Stops glibc from handing freed activations back, which costs page faults on every step.

    This lasts for the process, so only training and evaluation call it, never an import.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        libc = ctypes.CDLL(None)
        libc.mallopt(trim_threshold, 2**30)
        libc.mallopt(mmap_threshold, 2**25)  # the most that glibc allows
