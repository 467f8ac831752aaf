"""Crops, flips and normalisation, a batch at a time, on whichever device holds the images."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from cnnvit.study.recipe import Recipe


def draw_views(count: int, recipe: Recipe) -> Tensor:
    """(count, 3): each image's crop top, crop left, and 1 if it is mirrored."""
    corners = torch.randint(2 * recipe.crop_padding + 1, (count, 2))
    return torch.cat([corners, torch.randint(2 if recipe.flip else 1, (count, 1))], dim=1)


def crop_and_flip(images: Tensor, views: Tensor, padding: int) -> Tensor:
    """(batch, size, size, 3) -> the same, padded with black, cropped and mirrored in one gather."""
    if not padding:  # a gather of large images is slow
        return torch.where(views[:, 2, None, None, None] == 1, images.flip(2), images)
    count, size = images.shape[:2]
    steps = torch.arange(size, device=images.device)
    top, left, mirrored = views.T[..., None]
    rows = top + steps
    columns = left + torch.where(mirrored == 1, size - 1 - steps, steps)
    padded = pad(images, (0, 0, padding, padding, padding, padding))
    image = torch.arange(count, device=images.device)
    return padded[image[:, None, None], rows[:, :, None], columns[:, None, :]]


def channel_statistics(recipe: Recipe, device: torch.device, dtype: torch.dtype) -> Tensor:
    """(2, 3): the mean and the standard deviation. Made once, so that no step uploads them."""
    return torch.tensor([recipe.mean, recipe.std], device=device, dtype=dtype)


def unit_scale(images: Tensor, dtype: torch.dtype) -> Tensor:
    """Images that are uint8 or from 0 to 1 -> images from 0 to 1."""
    if images.dtype == torch.uint8:
        return images.to(dtype) / 255
    return images.to(dtype)


def normalise(images: Tensor, statistics: Tensor) -> Tensor:
    """(batch, size, size, 3), uint8 or 0-1 -> (batch, 3, size, size), channels last in memory."""
    mean, std = statistics
    pixels = unit_scale(images, statistics.dtype)
    batch = ((pixels - mean) / std).permute(0, 3, 1, 2)
    # Apple GPUs get BatchNorm's gradients wrong in that layout (pytorch/pytorch#175189).
    return batch.contiguous() if batch.is_mps else batch
