"""Records how the training code behaves, so that a refactor can be told from a change.

A probe is the losses of a few steps of the real loop, in float64 on the CPU, on fixed synthetic
images. In float64 they are the same on every CPU, to far less than any change of recipe moves them.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import nn

from cnnvit.records.formats import Code
from cnnvit.records.provenance import training_fingerprint
from cnnvit.study.recipe import Recipe
from cnnvit.training.device import Machine
from cnnvit.training.loop import fit, seed_epoch, start

EXACT = Machine(torch.device("cpu"), "fp64")


def describe_code(make: Callable[[], nn.Module], recipe: Recipe, classes: int) -> Code:
    return Code(
        fingerprint=training_fingerprint(),
        # 44 steps reach both the warm-up and the decay, and each epoch ends with a partial batch.
        recipe_probe=_probe(partial(_tiny_model, recipe), recipe, classes=4, images=42, epochs=4),
        model_probe=_probe(make, recipe, classes, images=8, epochs=2),
    )


def _tiny_model(recipe: Recipe) -> nn.Module:
    """It keeps positions apart, so crops and flips show, and has each layer with a train mode."""
    hidden = [nn.Conv2d(4, 4, 3, padding=1)] if recipe.optimiser == "muon" else []
    return nn.Sequential(
        *(nn.AdaptiveAvgPool2d(8), nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Tanh(), *hidden),
        *(nn.Flatten(), nn.Dropout(0.1), nn.Linear(144, 4)),
    )


def _probe(
    make: Callable[[], nn.Module], recipe: Recipe, classes: int, images: int, epochs: int
) -> tuple[float, ...]:
    recipe = recipe.model_copy(update={"epochs": epochs, "batch_size": 4})
    seed_epoch(0, 0)
    pixels = torch.randint(256, (images, recipe.image_size, recipe.image_size, 3)).byte()
    labels = torch.arange(images) % classes
    # Initial weights drawn in fp32 differ in their last bit between instruction sets.
    default = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        state = start(make(), recipe, EXACT)
    finally:
        torch.set_default_dtype(default)
    for _ in fit(state, recipe, 0, (pixels, labels), (pixels[:2], labels[:2]), EXACT):
        pass
    return tuple(row[key] for row in state.history for key in ("train_loss", "val_loss"))
