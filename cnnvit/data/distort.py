"""Random resized crops, colour jitter and noise. The first two compute what torchvision's do."""

import math
from itertools import permutations

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from cnnvit.study.recipe import Jitter, Noise, Recipe, ResizedCrop

ATTEMPTS = 10
CACHED_VALUES = 2**19  # a CPU is fastest on as few images as stay in its cache
ORDERS = tuple(permutations(range(4)))


def draw_distortions(count: int, recipe: Recipe) -> Tensor:
    """(count, 8): top, left, height, width; then brightness, contrast, saturation, hue.

    What the recipe does not ask for draws no random number.
    """
    drawn = torch.zeros(count, 8, dtype=torch.float64)
    if recipe.resized_crop:
        drawn[:, :4] = _draw_boxes(count, recipe.image_size, recipe.resized_crop)
    if recipe.jitter:
        drawn[:, 4:] = _draw_colours(count, recipe.jitter)
    return drawn


def _uniform(shape: tuple[int, ...], low: float, high: float) -> Tensor:
    return torch.empty(shape, dtype=torch.float64).uniform_(low, high)


def _draw_boxes(count: int, size: int, crop: ResizedCrop) -> Tensor:
    """The first of ten boxes that fits, or else the whole image."""
    area = size**2 * _uniform((count, ATTEMPTS), *crop.scale)
    ratio = _uniform((count, ATTEMPTS), *map(math.log, crop.ratio)).exp()
    sides = torch.stack([area / ratio, area * ratio], dim=2).sqrt().round()
    sides = torch.cat([sides, sides.new_full((count, 1, 2), size)], dim=1)
    first = ((sides >= 1) & (sides <= size)).all(dim=2).byte().argmax(dim=1)
    sides = sides[torch.arange(count), first]
    return torch.cat([(_uniform((count, 2), 0, 1) * (size - sides + 1)).floor(), sides], dim=1)


def _draw_colours(count: int, jitter: Jitter) -> Tensor:
    reach = [jitter.brightness, jitter.contrast, jitter.saturation, jitter.hue]
    changes = _uniform((count, 4), -1, 1) * torch.tensor(reach, dtype=torch.float64)
    return changes + torch.tensor([1, 1, 1, 0])


def distort(images: Tensor, drawn: Tensor, recipe: Recipe, step: int) -> Tensor:
    """(batch, size, size, 3) uint8 -> the same shape, 0-1 in `drawn`'s type if anything changes.

    The four colour changes come in an order that follows the step, the same for a whole batch.
    """
    if not (recipe.resized_crop or recipe.jitter):
        return images
    at_once = max(1, CACHED_VALUES // images[0].numel()) if images.is_cpu else len(images)
    result = torch.empty_like(images, dtype=drawn.dtype)
    for part, own, out in zip(*(t.split(at_once) for t in (images, drawn, result)), strict=True):
        x = part.permute(0, 3, 1, 2).contiguous().to(drawn.dtype).div_(255)
        if recipe.resized_crop:
            x = (_stretch_each if x.is_cpu else stretch_all)(x, own[:, :4]).clamp_(0, 1)
        for change in ORDERS[step % len(ORDERS)] if recipe.jitter else ():
            x = COLOUR_CHANGES[change](x, own[:, 4 + change, None, None, None]).clamp_(0, 1)
        out.copy_(x.permute(0, 2, 3, 1))
    return result


def add_random_noise(images: Tensor, noise: Noise) -> Tensor:
    """A batch from 0 to 1, in and out. As in evaluation, values are clipped and not rounded."""
    sigma = images.new_empty(len(images), 1, 1, 1).uniform_(*noise.sigma)
    is_chosen = torch.rand_like(sigma) < noise.share
    return images.addcmul(sigma * is_chosen, torch.randn_like(images)).clamp_(0, 1)


def _stretch_each(images: Tensor, boxes: Tensor) -> Tensor:
    crops = (
        image[None, :, top : top + height, left : left + width]
        for image, (top, left, height, width) in zip(images, boxes.int().tolist(), strict=True)
    )
    return torch.cat(
        [interpolate(c, images.shape[2:], mode="bicubic", antialias=True) for c in crops]
    )


def stretch_all(images: Tensor, boxes: Tensor) -> Tensor:
    """The same by two matrix products, since a GPU would wait for every image's own launch."""
    size = images.shape[-1]
    centres = torch.arange(size, device=images.device, dtype=images.dtype) + 0.5
    first, length = boxes.T[..., None, None].split(2)  # of rows and of columns
    source = centres - first
    far = (centres[:, None] * length / size - source).abs().clamp_(max=2)
    # Keys's cubic, with Pillow's constant of -0.5.
    weights = torch.where(far < 1, (1.5 * far - 2.5) * far**2 + 1, (1 - far) * (far - 2) ** 2 / 2)
    weights *= (source > 0) & (source < length)
    rows, columns = (weights / weights.sum(dim=-1, keepdim=True))[:, :, None]
    return rows @ images @ columns.mT


def _grey(x: Tensor) -> Tensor:
    return 0.2989 * x[:, :1] + 0.587 * x[:, 1:2] + 0.114 * x[:, 2:]


def _contrast(x: Tensor, factor: Tensor) -> Tensor:
    return torch.lerp(_grey(x).mean(dim=(2, 3), keepdim=True), x, factor)


def _saturation(x: Tensor, factor: Tensor) -> Tensor:
    return torch.lerp(_grey(x), x, factor)


def _hue(x: Tensor, turns: Tensor) -> Tensor:
    """Moves each pixel round the colour hexagon; its largest and smallest channel values stay."""
    red, green, blue = x.split(1, dim=1)
    most = x.amax(dim=1, keepdim=True)
    chroma = most - x.amin(dim=1, keepdim=True)
    side = torch.where(green == most, blue - red + 2 * chroma, red - green + 4 * chroma)
    sixths = torch.where(red == most, green - blue, side) / chroma.clamp(min=1e-12) + 6 * turns
    turn = torch.cat([sixths + 11, sixths + 9, sixths + 7], dim=1).div_(6).frac_()
    return most.addcmul(chroma, turn.sub_(1 / 3).abs_().mul_(6).sub_(2).clamp_(-1, 0))


COLOUR_CHANGES = (torch.mul, _contrast, _saturation, _hue)
