"""Dropout for a CPU, whose masks are cut from random words."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

MASK_LEVELS = 2**16


def dropped_levels(module: nn.Dropout) -> int:
    """How many of a mask's levels drop an element; 0 where masks from words do not apply."""
    return round(module.p * MASK_LEVELS) % MASK_LEVELS


def draw_mask(module: nn.Dropout, like: Tensor) -> Tensor:
    """torch's CPU dropout draws one number an element; this cuts four from each 64-bit word."""
    seed = int(torch.randint(2**62, ()))  # so the mask follows torch's seed
    levels = np.random.SFC64(seed).random_raw((like.numel() + 3) // 4).view(np.uint16)
    keep = torch.from_numpy(levels[: like.numel()] >= dropped_levels(module))
    return keep.view(torch.uint8).view(like.shape).to(like.dtype)


def kept_scale(module: nn.Dropout) -> float:
    """Apart from the mask, because bf16 cannot hold 1 / 0.9."""
    return MASK_LEVELS / (MASK_LEVELS - dropped_levels(module))


def word_dropout(module: nn.Dropout, x: Tensor) -> Tensor:
    if not (module.training and dropped_levels(module)):
        return functional.dropout(x, module.p, module.training)
    return (x * draw_mask(module, x)).mul_(kept_scale(module))
