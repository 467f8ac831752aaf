"""The vision transformer: 955,236 parameters and 67,614,976 MACs at its defaults (100 classes)."""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from cnnvit.models.cnn import conv_norm


@torch.no_grad()
def truncated_normal_(weight: Tensor, std: float = 0.02) -> None:
    """Normal, cut at two standard deviations. By the inverse CDF, so every torch draws alike."""
    edge = math.erf(2 / math.sqrt(2))
    weight.uniform_(-edge, edge).erfinv_().mul_(std * math.sqrt(2))


class Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        if width % heads:
            raise ValueError(f"width {width} must be a multiple of heads {heads}")
        self.heads = heads
        self.query = nn.Linear(width, width)
        self.key = nn.Linear(width, width)
        self.value = nn.Linear(width, width)
        self.out = nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        """softmax(q k' / sqrt(d)) v for each head; (batch, tokens, width) in and out."""
        q, k, v = (
            project(x).unflatten(-1, (self.heads, -1)).transpose(1, 2)
            for project in (self.query, self.key, self.value)
        )
        weights = (q @ k.transpose(-2, -1) / math.sqrt(q.shape[-1])).softmax(dim=-1)
        mixed: Tensor = self.out((weights @ v).transpose(1, 2).flatten(2))
        return mixed


class EncoderBlock(nn.Module):
    def __init__(self, width: int, heads: int, mlp_width: int, dropout: float) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(width)
        self.attention = Attention(width, heads)
        self.attention_dropout = nn.Dropout(dropout)
        self.mlp_norm = nn.LayerNorm(width)
        self.mlp = nn.Sequential(
            nn.Linear(width, mlp_width), nn.GELU(), nn.Linear(mlp_width, width)
        )
        self.mlp_dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention_dropout(self.attention(self.attention_norm(x)))
        x = x + self.mlp_dropout(self.mlp(self.mlp_norm(x)))
        return x


class ViT(nn.Module):
    """Patches and a class token, learned positions, pre-norm blocks, a head on the class token.

    `stem` lists the widths of 3x3 convolutions that come first. As in the CNN, each but the first
    halves the image, and a token still stands for `patch` by `patch` pixels.
    """

    def __init__(
        self,
        num_classes: int,
        image_size: int = 32,
        patch: int = 4,
        width: int = 128,
        depth: int = 7,
        heads: int = 4,
        mlp_width: int = 256,
        dropout: float = 0.1,
        stem: Sequence[int] = (),
    ) -> None:
        super().__init__()
        if image_size % patch:
            raise ValueError(f"image size {image_size} must be a multiple of patch {patch}")
        shrunk = 2 ** len(stem[1:])
        if patch % shrunk:
            raise ValueError(f"patch {patch} must be a multiple of {shrunk}, the stem's stride")
        channels = (3, *stem)
        self.embed = nn.Conv2d(channels[-1], width, patch // shrunk, stride=patch // shrunk)
        self.class_token = nn.Parameter(torch.empty(1, 1, width))
        self.positions = nn.Parameter(torch.empty(1, 1 + (image_size // patch) ** 2, width))
        self.blocks = nn.Sequential(
            *(EncoderBlock(width, heads, mlp_width, dropout) for _ in range(depth))
        )
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, num_classes)
        for name, parameter in self.named_parameters():
            if parameter.ndim > 1:
                truncated_normal_(parameter)
            elif name.endswith("bias"):
                nn.init.zeros_(parameter)
        self.stem = nn.Sequential()
        for place, (inputs, outputs) in enumerate(pairwise(channels)):
            self.stem.extend([*conv_norm(inputs, outputs, 3, 2 if place else 1), nn.ReLU()])

    def forward(self, images: Tensor) -> Tensor:
        """(batch, 3, size, size) -> (batch, classes) logits."""
        patches = self.embed(self.stem(images)).flatten(2).transpose(1, 2)
        x = torch.cat([self.class_token.expand(patches.shape[0], -1, -1), patches], dim=1)
        x = self.blocks(x + self.positions)
        logits: Tensor = self.head(self.norm(x[:, 0]))
        return logits
