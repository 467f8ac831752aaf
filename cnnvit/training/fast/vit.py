"""Faster forms of the ViT's attention and blocks. `accelerated` decides where each is used."""

import math
from collections.abc import Callable
from functools import cache
from typing import TypeGuard, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from cnnvit.models.vit import Attention, EncoderBlock

Part = TypeVar("Part", Attention, EncoderBlock)


def _layout(module: nn.Module) -> list[object]:
    return [*map(type, module.modules()), *dict(module.named_parameters())]


@cache
def _stock_layouts() -> dict[type, list[object]]:
    with torch.device("meta"):  # so that no random number is drawn
        block = EncoderBlock(width=1, heads=1, mlp_width=1, dropout=0)
    return {EncoderBlock: _layout(block), Attention: _layout(block.attention)}


def is_stock(module: nn.Module, kind: type[Part]) -> TypeGuard[Part]:
    """The forms below reach into layers, so none may have been replaced or have lost its bias."""
    return type(module) is kind and _layout(module) == _stock_layouts()[kind]


def lean_attention(module: Attention, linear: Callable[..., Tensor], x: Tensor) -> Tensor:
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
    mixed = (q @ k.transpose(-2, -1)).softmax(dim=-1) @ v
    return module.out(mixed.transpose(1, 2).flatten(2))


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
