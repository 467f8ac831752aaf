"""Records how the training code behaves, so that a refactor can be told from a change.

A probe is the losses of a few steps of the real loop, in float64 on the CPU, on fixed synthetic
images. In float64 they are the same on every CPU, to far less than any change of recipe moves them.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import nn

from cnnvit.models.budget import build_arch
from cnnvit.models.pretrained import trained_with
from cnnvit.records.formats import Code
from cnnvit.records.provenance import disagreements, training_fingerprint
from cnnvit.study.identity import Job
from cnnvit.study.recipe import Recipe
from cnnvit.training.device import Machine
from cnnvit.training.loop import fit, needs_refit, seed_epoch, start

EXACT = Machine(torch.device("cpu"), "fp64")
OUTPUT_TOLERANCE = 1e-3  # of an image's largest logit; in fp32, CPUs differ by about 1e-6
NUDGE = 1e-4  # of a pixel: about a thousand roundings
UNFAIR = (
    "it was trained with a head that started too large, or with BatchNorm statistics that lag "
    "behind its weights, which ranks it too low"
)


def fed_recipe(job: Job) -> Recipe:
    """The job's recipe, with the mean and deviation that its model is fed."""
    entry = job.study.models[job.arch]
    if not (job.spec.self_normalised and entry.weights):
        return job.spec.recipe
    return job.spec.recipe.fed(trained_with(entry.model, entry.weights))


def describe_job(job: Job, train_images: int, fair: bool = True) -> Code:
    """Unless `fair`, as before 0.4.0: with the maker's own head, and running statistics."""
    make = partial(build_arch, job.study, job.arch, job.dataset.classes, fair=fair)
    recipe = job.spec.recipe

    def refits(model: nn.Module) -> bool:
        return fair and needs_refit(model, recipe, train_images, bool(job.spec.weights))

    probe = partial(_probe, make, refits, fed_recipe(job), job.dataset.classes, images=8, epochs=2)
    # A funnel's models are large, and its runs short. Their stored logits show a changed network.
    losses = () if job.spec.head else probe()
    if (
        losses and job.spec.source and probe() != losses
    ):  # it draws numbers that torch's seed does not fix
        losses = ()
    return Code(
        fingerprint=training_fingerprint(),
        # 44 steps reach both the warm-up and the decay, and each epoch ends with a partial batch.
        recipe_probe=_probe(partial(_tiny_model, recipe), lambda _: False, recipe, 4, 42, epochs=4),
        model_probe=losses,
    )


def changes(job: Job, train_images: int, then: Code, today: Code) -> list[str]:
    """How today's code behaves otherwise than that which made a run of this job."""
    found = disagreements(then, today, same_model=True)
    if found and not disagreements(then, describe_job(job, train_images, fair=False), True):
        return [UNFAIR]
    return found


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
    excess = (now - then).abs().amax(dim=1) - OUTPUT_TOLERANCE * then.abs().amax(dim=1).clamp(min=1)
    if (excess > 0).any():
        excess -= (torch.tensor(outputs(model, size, NUDGE)) - now).abs().amax(dim=1)
    return bool((excess <= 0).all())


def _tiny_model(recipe: Recipe) -> nn.Module:
    """It keeps positions apart, so crops and flips show, and has each layer with a train mode."""
    hidden = [nn.Conv2d(4, 4, 3, padding=1)] if recipe.optimiser == "muon" else []
    return nn.Sequential(
        *(nn.AdaptiveAvgPool2d(8), nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Tanh(), *hidden),
        *(nn.Flatten(), nn.Dropout(0.1), nn.Linear(144, 4)),
    )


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
    default = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        state = start(model := make(), recipe, EXACT, refits(model))
    finally:
        torch.set_default_dtype(default)
    for _ in fit(state, recipe, 0, (pixels, labels), (pixels[:2], labels[:2]), EXACT):
        pass
    return tuple(row[key] for row in state.history for key in ("train_loss", "val_loss"))
