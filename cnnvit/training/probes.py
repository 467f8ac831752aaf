"""Records how the training code behaves, so that a refactor can be told from a change.

A probe is the losses of a few steps of the real loop, in float64 on the CPU, on fixed synthetic
images. In float64 they are the same on every CPU, to far less than any change of recipe moves them.
"""

from collections.abc import Callable
from functools import partial
from itertools import product

import numpy as np
import torch
from torch import nn

from cnnvit.metrics import log_prior
from cnnvit.models.budget import build_arch
from cnnvit.models.pretrained import trained_with
from cnnvit.models.restoring import isolated
from cnnvit.records.formats import Code
from cnnvit.records.provenance import training_fingerprint
from cnnvit.study.fingerprint import digest
from cnnvit.study.identity import Job
from cnnvit.study.recipe import Recipe, best_epoch
from cnnvit.training.device import Machine
from cnnvit.training.loop import fit, needs_refit, seed_epoch, start

EXACT = Machine(torch.device("cpu"), "fp64")
OUTPUT_TOLERANCE = 1e-3  # of an image's largest logit; in fp32, CPUs differ by about 1e-6
NUDGE = 1e-4  # of a pixel: about a thousand roundings


def fed_recipe(job: Job) -> Recipe:
    """The job's recipe, with the mean and standard deviation that its model expects."""
    entry = job.study.models[job.arch]
    if not (job.spec.self_normalised and entry.weights):
        return job.spec.recipe
    return job.spec.recipe.fed(trained_with(entry.model, entry.weights))


def describe_job(job: Job, train_images: int) -> Code:
    recipe = job.spec.recipe
    # 44 steps reach both the warm-up and the decay, and each epoch ends with a partial batch.
    trainer = _probe(partial(_tiny_model, recipe), lambda _: False, recipe, 4, images=42, epochs=4)
    return Code(
        fingerprint=training_fingerprint(),
        recipe_probe=trainer,
        model_probe=_model_probe(job, train_images),
        selection_probe=selection_probe(),
    )


def _model_probe(job: Job, train_images: int) -> tuple[float, ...]:
    if job.spec.head:  # such models are large, and their stored logits show a changed network
        return ()

    def refits(model: nn.Module) -> bool:
        return needs_refit(model, job.spec.recipe, train_images, bool(job.spec.weights))

    make = partial(build_arch, job.study, job.arch, job.dataset.classes)
    probe = partial(_probe, make, refits, fed_recipe(job), job.dataset.classes, images=8, epochs=2)
    losses = probe()
    if job.spec.source and probe() != losses:  # it draws from a generator that no seed reaches
        return ()
    return losses


def selection_probe() -> str:
    """A digest of what losses on even classes cannot show: the class prior, the scores that rank
    epochs, and the epoch that is kept. Nothing in it is random, or depends on a study."""
    priors = [
        log_prior(np.repeat([0, 1, 2], counts), classes=4)
        for counts in ([2, 2, 1], [15, 10, 10], [16, 10, 10], [90, 9, 1])
    ]

    recipe = Recipe(
        epochs=3, image_size=8, crop_padding=0, flip=False, lr=0.01, tie_break="macro_f1"
    )
    pixels = (torch.arange(12 * 8 * 8 * 3) ** 2 % 251).byte().view(12, 8, 8, 3)
    labels = torch.tensor([0] * 7 + [1] * 3 + [2] * 2)
    with isolated():
        model = nn.Sequential(nn.Flatten(), nn.Linear(8 * 8 * 3, 3))
        for parameter in model.parameters():
            nn.init.zeros_(parameter)
        state = start(model, recipe, EXACT, log_prior=log_prior(labels.numpy(), classes=3))
        list(fit(state, recipe, 0, (pixels, labels), (pixels, labels.roll(1)), EXACT))
    ranking = ["val_top1", "val_balanced_top1", "val_macro_f1", "val_balanced_loss"]
    keys = ["train_loss", "val_loss", *ranking]
    scores = [[row.get(key, -1) for key in keys] for row in state.history]

    # Every history of two epochs in which each score is low or high, and then one that is longer.
    kept = []
    for names in (keys[:3], [*keys[:3], "val_macro_f1"], keys):
        values = product([0.5, 0.5001], repeat=len(names))
        rows = [dict(zip(names, row, strict=True)) for row in values]
        kept += [best_epoch(history) for history in product(rows, repeat=2)]
        kept.append(best_epoch(rows))

    rounded = [[f"{value:.5f}" for value in line] for line in (*priors, *scores)]
    return digest([rounded, kept])[:16]


@isolated()
@torch.no_grad()
def outputs(model: nn.Module, size: int, nudge: float = 0) -> tuple[tuple[float, ...], ...]:
    """A few logits of a trained model on the CPU, for fixed patterns from faint to harsh.

    They show what a few steps from small weights cannot, such as ReLU6 in place of ReLU.
    """
    pattern = (torch.arange(9 * size**2) ** 2 % 251 / 125 - 1).view(3, 3, size, size)
    pattern *= 1 + nudge * torch.arange(pattern.numel()).view_as(pattern).cos()
    seed_epoch(0, 0)
    logits = model.eval()(pattern * torch.tensor([0.5, 2, 16]).view(3, 1, 1, 1))
    return tuple(map(tuple, logits[:, :8].nan_to_num().tolist()))


def same_outputs(model: nn.Module, size: int, recorded: tuple[tuple[float, ...], ...]) -> bool:
    """On the harsh pattern, a network such as EfficientNet magnifies rounding a thousandfold. So a
    logit may also move as far as a slight change of the pattern moves it."""
    now, then = torch.tensor(outputs(model, size)), torch.tensor(recorded)
    if now.shape != then.shape:
        return False
    allowed = OUTPUT_TOLERANCE * then.abs().amax(dim=1).clamp(min=1)
    excess = (now - then).abs().amax(dim=1) - allowed
    if (excess > 0).any():
        excess -= (torch.tensor(outputs(model, size, NUDGE)) - now).abs().amax(dim=1)
    return bool((excess <= 0).all())


def _tiny_model(recipe: Recipe) -> nn.Module:
    """It keeps positions apart, so crops and flips show, and has each layer with a train mode."""
    hidden = [nn.Conv2d(4, 4, 3, padding=1)] if recipe.optimiser == "muon" else []
    return nn.Sequential(
        nn.AdaptiveAvgPool2d(8),
        nn.Conv2d(3, 4, 3),
        nn.BatchNorm2d(4),
        nn.Tanh(),
        *hidden,
        nn.Flatten(),
        nn.Dropout(0.1),
        nn.Linear(144, 4),
    )


@isolated()
def _probe(
    make: Callable[[], nn.Module],
    refits: Callable[[nn.Module], bool],
    recipe: Recipe,
    classes: int,
    images: int,
    epochs: int,
) -> tuple[float, ...]:
    recipe = recipe.model_copy(update={"epochs": epochs, "batch_size": 4})
    seed_epoch(0, 0)
    pixels = torch.randint(256, (images, recipe.image_size, recipe.image_size, 3)).byte()
    labels = torch.arange(images) % classes
    # Initial weights drawn in fp32 differ in their last bit between instruction sets.
    with isolated(default_dtype=torch.float64):
        model = make()
        state = start(model, recipe, EXACT, refits(model))
    list(fit(state, recipe, 0, (pixels, labels), (pixels[:2], labels[:2]), EXACT))
    return tuple(row[key] for row in state.history for key in ("train_loss", "val_loss"))
