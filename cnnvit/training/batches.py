"""An epoch's batches: shuffled, augmented and normalised on the device."""

from collections.abc import Callable, Iterator

from torch import Tensor, randperm

from cnnvit.data.augment import (
    channel_statistics,
    crop_and_flip,
    draw_views,
    normalise,
    unit_scale,
)
from cnnvit.data.distort import add_random_noise, distort, draw_distortions
from cnnvit.study.recipe import Recipe
from cnnvit.training.device import Machine
from cnnvit.training.examples import Examples
from cnnvit.training.fast.replay import Batch

# (batch, 3, size, size) images from 0 to 1 and their labels, in and out. Labels may come out as
# (batch, classes) probabilities.
Augment = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
PIXELS_TOGETHER = 2**22  # of small batches that a GPU augments at once, to save launches


def epoch_batches(
    train: Examples,
    sizes: list[int],
    recipe: Recipe,
    machine: Machine,
    first_step: int,
    augment: Augment | None = None,
) -> Iterator[Batch]:
    """One epoch's augmented batches. All but noise is drawn at its start, on the CPU."""
    images, labels = train
    count = sum(sizes)
    statistics = channel_statistics(recipe, machine.device, machine.dtype)
    order = randperm(count)
    views = draw_views(count, recipe)
    distortions = draw_distortions(count, recipe).to(machine.dtype)

    # Batches are augmented in groups, unless that would change what is drawn for them.
    together = 1
    if machine.replays and not (recipe.jitter or recipe.noise or augment):
        together = max(1, PIXELS_TOGETHER // (recipe.batch_size * recipe.image_size**2))
    groups = [sizes[first : first + together] for first in range(0, len(sizes), together)]
    totals = [sum(group) for group in groups]
    drawn = [each.to(machine.device).split(totals) for each in (order, views, distortions)]

    parts = zip(groups, *drawn, strict=True)
    for step, (group, rows, view, distortion) in enumerate(parts, first_step):
        x = crop_and_flip(images[rows], view, recipe.crop_padding)
        x = distort(x, distortion, recipe, step)
        if recipe.noise:
            x = add_random_noise(unit_scale(x, machine.dtype), recipe.noise)
        y = labels[rows]
        if augment:
            x, y = augment(unit_scale(x, machine.dtype).permute(0, 3, 1, 2), y)
            x = x.permute(0, 2, 3, 1)
        x = normalise(x, statistics)
        yield from zip(x.split(group), y.split(group), rows.split(group), strict=True)
