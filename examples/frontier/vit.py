"""A transformer in two stages, with a convolutional tokeniser and attention that starts local.

After the tokeniser there is no convolution: tokens meet only in attention and in pooling.
"""

from collections.abc import Sequence

import torch
from layers import Residual, Whiten, halve
from torch import Tensor, nn
from torch.nn import functional

BIAS_GAIN = 4  # the table is stored this much smaller, so it learns this much faster


class Attention(nn.Module):
    """Each head adds a learned bias for every offset between two tokens of a square grid."""

    def __init__(self, width: int, heads: int, side: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        steps = torch.arange(1.0 - side, side)
        distances = torch.cartesian_prod(steps, steps).norm(dim=1)
        slopes = 2 ** torch.linspace(1, -2, heads)  # the first head looks near, and the last far
        self.table = nn.Parameter(-slopes[:, None] * distances / BIAS_GAIN)
        places = torch.cartesian_prod(torch.arange(side), torch.arange(side))
        rows, columns = (places[:, None] - places + side - 1).unbind(-1)
        self.register_buffer("offsets", rows * len(steps) + columns, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        """(batch, tokens, width) in and out."""
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        scores = q @ k.mT * q.shape[-1] ** -0.5 + BIAS_GAIN * self.table[:, self.offsets]
        return self.out((scores.softmax(dim=-1) @ v).transpose(1, 2).flatten(2))


class GatedMLP(nn.Module):
    """SwiGLU (Shazeer, 2020)."""

    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.up, self.down = nn.Linear(width, 2 * hidden), nn.Linear(hidden, width)

    def forward(self, x: Tensor) -> Tensor:
        value, gate = self.up(x).chunk(2, dim=-1)
        return self.down(value * functional.silu(gate))


class Block(nn.Sequential):
    def __init__(self, width: int, heads: int, hidden: int, side: int) -> None:
        super().__init__(
            Residual(nn.LayerNorm(width), Attention(width, heads, side)),
            Residual(nn.LayerNorm(width), GatedMLP(width, hidden)),
        )


class Merge(nn.Module):
    """Widens the tokens, and pools their grid to half its side."""

    def __init__(self, inputs: int, outputs: int, side: int) -> None:
        super().__init__()
        self.side, self.norm, self.widen = side, nn.LayerNorm(inputs), nn.Linear(inputs, outputs)

    def forward(self, x: Tensor) -> Tensor:
        grid = self.widen(self.norm(x)).unflatten(1, (self.side, self.side)).permute(0, 3, 1, 2)
        return functional.max_pool2d(grid, 3, stride=2, padding=1).flatten(2).mT


class ViT(nn.Module):
    """A token stands for 4 by 4 pixels in the first stage, and for 8 by 8 in the second."""

    def __init__(
        self,
        num_classes: int,
        image_size: int = 32,
        stem: int = 40,
        widths: Sequence[int] = (128, 168),
        depths: Sequence[int] = (4, 2),
        hidden: Sequence[int] = (176, 224),
        heads: int = 4,
    ) -> None:
        super().__init__()
        self.tokenise = nn.Sequential(Whiten(), halve(24, stem), halve(stem, widths[0]))
        self.blocks, side = nn.Sequential(), image_size // 4
        for stage, (width, depth, inner) in enumerate(zip(widths, depths, hidden, strict=True)):
            if stage:
                self.blocks.append(Merge(widths[stage - 1], width, side))
                side = (side + 1) // 2
            self.blocks.extend([Block(width, heads, inner, side) for _ in range(depth)])
        self.norm, self.head = nn.LayerNorm(widths[-1]), nn.Linear(widths[-1], num_classes)

    def forward(self, images: Tensor) -> Tensor:
        """(batch, 3, size, size) -> (batch, classes) logits."""
        tokens = self.blocks(self.tokenise(images).flatten(2).mT)
        return self.head(self.norm(tokens).mean(dim=1))
