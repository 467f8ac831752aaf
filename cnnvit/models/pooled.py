"""A head that reads a model's earlier layers as well as its last.

The last layer has learnt to ignore what ImageNet's classes do not need, such as texture and small
spots. Earlier ones still have those, and the same forward pass gives them.
"""

from typing import Any

import torch
from torch import Tensor, nn

from cnnvit.errors import Refusal

MAPS = 4  # of a model's feature maps are read: a CNN's last stages, or blocks at even steps


def head_of(model: nn.Module, classes: int) -> nn.Linear:
    heads = [m for m in model.modules() if isinstance(m, nn.Linear) and m.out_features == classes]
    if not heads or heads[-1].bias is None:
        raise Refusal("its last layer is no nn.Linear with a bias, so no head can be fitted.")
    return heads[-1]


class Pooled(nn.Module):
    """The head reads a timm model's own features, and then each map's means and maxima."""

    def __init__(self, body: Any, maps: dict[int, int], own_features: int, classes: int) -> None:
        """`maps` has the channels of each map that is read, by its number."""
        super().__init__()
        self.body = body
        self.indices = list(maps)
        self.widths = [own_features, *(width for width in maps.values() for _ in ("mean", "max"))]
        self.head = nn.Linear(sum(self.widths), classes)

    def forward(self, images: Tensor) -> Tensor:
        last, maps = self.body.forward_intermediates(images, self.indices, norm=True)
        parts = [self.body.forward_head(last, pre_logits=True)]
        for each in maps:
            parts += [each.mean(dim=(2, 3)), each.amax(dim=(2, 3))]
        return self.head(torch.cat(parts, dim=1))


def widths_of(model: nn.Module, head: nn.Linear) -> list[int]:
    """How the head's inputs divide: the model's own features come first."""
    return model.widths if isinstance(model, Pooled) else [head.in_features]


@torch.no_grad()
def with_pooling(model: nn.Module, size: int, classes: int) -> nn.Module:
    """The model itself, unless it gives its maps as timm's models do."""
    body: Any = model
    if not hasattr(body, "forward_intermediates"):
        return model
    last, maps = body.eval().forward_intermediates(torch.zeros(1, 3, size, size), norm=True)
    own = body.forward_head(last, pre_logits=True)
    if own.ndim != 2:
        return model.train()
    step = max(1, len(maps) // MAPS)
    read = {index: maps[index].shape[1] for index in range(len(maps))[::-step][:MAPS]}
    head = head_of(model, classes)
    name = next(name for name, layer in model.named_modules() if layer is head)
    model.set_submodule(name, nn.Identity())
    return Pooled(model, dict(sorted(read.items())), own.shape[1], classes).train()
