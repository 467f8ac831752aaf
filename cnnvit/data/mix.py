"""Erasing, CutMix and mixup, a batch at a time. An image's partner is the one before it."""

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from cnnvit.study.recipe import Recipe

ERASED_AREA = (0.02, 1 / 3)


def draw_mixes(count: int, recipe: Recipe) -> Tensor:
    """(count, 9): the box to erase, the box to take from the partner, and how much of it."""
    drawn = torch.zeros(count, 9, dtype=torch.float64)
    size = recipe.image_size
    if recipe.erasing_share:
        chance, area = torch.rand(2, count, dtype=torch.float64)
        area = ERASED_AREA[0] + area * (ERASED_AREA[1] - ERASED_AREA[0])
        drawn[:, :4] = _boxes(area * (chance < recipe.erasing_share), size)
    if recipe.cutmix_share or recipe.mixup_share:
        chance, part = torch.rand(2, count, dtype=torch.float64)
        cut, blend = chance < recipe.cutmix_share, chance >= 1 - recipe.mixup_share
        drawn[:, 4:8] = _boxes(part * cut, size)
        drawn[blend, 4:8] = torch.tensor([0, 0, size, size], dtype=torch.float64)
        drawn[:, 8] = torch.where(blend, part, 1)
    return drawn


def _boxes(area: Tensor, size: int) -> Tensor:
    """(count, 4) top, left, bottom, right: squares about any centre, cut off at the edges."""
    centres = size * torch.rand(len(area), 2, dtype=torch.float64)
    reach = size * area.sqrt()[:, None] / 2
    return torch.cat([centres - reach, centres + reach], dim=1).round().clamp(0, size)


def _inside(boxes: Tensor, size: int) -> Tensor:
    places = torch.arange(size, device=boxes.device)
    within = (boxes[:, :2, None] <= places) & (places < boxes[:, 2:, None])
    return (within[:, 0, :, None] & within[:, 1, None, :])[:, None]


def mix(images: Tensor, labels: Tensor, drawn: Tensor, recipe: Recipe) -> tuple[Tensor, Tensor]:
    """Normalised (batch, 3, size, size) -> the same, and (batch, 3) targets if any are mixed."""
    size = images.shape[-1]
    if recipe.erasing_share:
        images = images * ~_inside(drawn[:, :4], size)
    if not (recipe.cutmix_share or recipe.mixup_share):
        return images, labels
    taken = _inside(drawn[:, 4:8], size) * drawn[:, 8, None, None, None]
    pixels = images.permute(0, 2, 3, 1)
    images = pixels.lerp(pixels.roll(1, 0), taken.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
    return images, torch.stack([labels, labels.roll(1), taken.mean(dim=(1, 2, 3))], dim=1)


def mixed_targets(targets: Tensor, classes: int) -> Tensor:
    """What `mix` gave -> what the cross-entropy takes."""
    if targets.ndim == 1:
        return targets
    own, partner = one_hot(targets[:, :2].long(), classes).to(targets.dtype).unbind(1)
    return own.lerp(partner, targets[:, 2:])
