"""Trains and scores any module, by the code that trains and scores a study's runs."""

import copy
from collections.abc import Callable

import numpy as np
import pandas as pd
import torch
from torch import nn

from cnnvit import metrics
from cnnvit.api.runs import per_image_frame
from cnnvit.data.dataset import Dataset
from cnnvit.errors import Refusal, calmly
from cnnvit.evaluation.conditions import pieces, spoiled
from cnnvit.evaluation.scorer import exact_logits
from cnnvit.metrics import spread
from cnnvit.models.budget import check_logits
from cnnvit.study.arguments import checked
from cnnvit.study.recipe import Recipe
from cnnvit.study.schema import Evaluation
from cnnvit.study.values import Seed
from cnnvit.training import loop
from cnnvit.training.device import Machine, choose_machine
from cnnvit.training.examples import examples
from cnnvit.training.fast.layers import keep_freed_memory, place

HOOKS = (
    "`loss(logits, labels)` must give one number, as nn.CrossEntropyLoss() does. `augment(images)` "
    "must keep the batch's shape and its 0-1 scale, so leave out ToTensor, Resize and Normalize."
)


def _fed(model: nn.Module, data: Dataset, recipe: Recipe) -> Recipe:
    """The recipe with the model's own mean and deviation, once all three are known to fit."""
    if (size := data["train"].size) != recipe.image_size:
        raise Refusal(
            f"The data has {size}-pixel images, and the recipe asks for {recipe.image_size}. Give "
            "load_data the same recipe."
        )
    trial = copy.deepcopy(model).to("cpu", torch.float32)
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        try:
            check_logits(trial, size, len(data.classes))
        except Refusal as error:
            raise Refusal(
                f"Build the model for {len(data.classes)} classes and image_size={size}: {error}"
            ) from error
        outputs = trial.eval()(torch.rand(2, 3, size, size))
    if outputs.min() >= 0 and (outputs.sum(dim=1) - 1).abs().max() < 1e-5:
        raise Refusal("The model gives probabilities, and must give logits. Remove its softmax.")
    return recipe.fed(getattr(model, "normalisation", None))


def _try_hooks(
    data: Dataset, device: torch.device, loss: loop.Loss | None, augment: loop.Augment | None
) -> None:
    """On a few real images, since a wrong one may train to the end without an error."""
    some = data["train"][spread(len(data["train"]), 8)]
    images = torch.from_numpy(some.images).to(device).permute(0, 3, 1, 2) / 255
    logits = torch.zeros(len(some), len(data.classes), device=device)
    try:
        changed = augment(images) if augment else images
        value = loss(logits, torch.from_numpy(some.labels).to(device)) if loss else logits.sum()
        fits = changed.shape == images.shape and changed.min() > -0.75 and changed.max() < 1.75
    except (TypeError, ValueError, RuntimeError, AttributeError) as error:
        raise Refusal(f"fit: {HOOKS} One of yours fails: {error}") from error
    if not (fits and torch.is_tensor(value) and value.ndim == 0):
        raise Refusal(f"fit: {HOOKS} One of yours returns something else.")


@checked
def fit(
    model: nn.Module,
    data: Dataset,
    recipe: Recipe,
    seed: Seed = 0,
    *,
    loss: loop.Loss | None = None,
    augment: loop.Augment | None = None,
    on_epoch: Callable[[pd.DataFrame], object] | None = None,
    device: str = "auto",
) -> pd.DataFrame:
    """Trains the model, leaves the best epoch's weights in it, and returns a row an epoch.

    It writes no file. `seed` fixes order, augmentation and dropout; the weights start as given.
    `loss(logits, labels)` replaces cross-entropy, and its care for uneven classes.
    `augment(images)` follows the recipe's own augmentation, on (batch, 3, size, size) floats from
    0 to 1. `on_epoch` is given the rows so far.

    >>> recipe = cnnvit.load_study("demo", recipe={"epochs": 2}).recipe
    >>> data = cnnvit.load_data("digits", recipe)
    >>> model = cnnvit.build_model("cnn", len(data.classes), widths=[16], depths=[1])
    >>> cnnvit.fit(model, data, recipe, seed=0)["epoch"].tolist()
    [1, 2]
    """
    recipe, machine = _fed(model, data, recipe), choose_machine(device)
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise Refusal("The model has no parameter to train. Unfreeze one with requires_grad_().")
    with torch.random.fork_rng(devices=[]):
        _try_hooks(data, machine.device, loss, augment)
    keep_freed_memory()
    home, train = next(model.parameters()).device, examples(data["train"])
    with torch.no_grad():  # a lazy layer makes its weights now
        model.float().eval()(torch.zeros(2, 3, recipe.image_size, recipe.image_size, device=home))
    refits = loop.needs_refit(model, recipe, len(train[1]), hasattr(model, "normalisation"))
    prior = () if loss else metrics.log_prior(data["train"].labels, len(data.classes))
    model.log_prior = prior  # type: ignore[assignment]
    state = loop.start(model, recipe, machine, refits, loss, augment, prior)
    steps = loop.fit(state, recipe, seed, train, examples(data["validation"]), machine)
    try:
        with torch.random.fork_rng(devices=[]), calmly("The model has its best weights so far."):
            for _, epoch_ended in steps:
                if epoch_ended and on_epoch:
                    on_epoch(pd.DataFrame(state.history))
    finally:
        steps.close()
        if state.best:
            model.load_state_dict(state.best)
        model.to(home, memory_format=torch.contiguous_format).eval()  # type: ignore[call-overload]
    return pd.DataFrame(state.history)


@checked
def evaluate(
    model: nn.Module,
    data: Dataset,
    recipe: Recipe,
    split: str = "test",
    condition: str = "clean",
    *,
    device: str = "auto",
) -> pd.DataFrame:
    """A row for each image of `data[split]`, scored in fp32. The model is left as it is.

    `condition` is "clean", "noise" (σ = 0.15), other noise such as "sigma:0.05", or a corruption
    and its severity, such as "fog:3".

    >>> recipe = cnnvit.load_study("demo").recipe
    >>> data = cnnvit.load_data("digits", recipe)
    >>> scores = cnnvit.evaluate(cnnvit.build_model("cnn", 10), data, recipe, condition="fog:3")
    >>> list(scores)
    ['label', 'prediction', 'correct', 'confidence', 'rank', 'nll', 'brier']
    """
    recipe, usual = _fed(model, data, recipe), Evaluation()
    machine = Machine(choose_machine(device).device, "fp32")
    placed, logits = place(copy.deepcopy(model), machine), []
    for piece in pieces(data[split]):
        images = spoiled(piece.images, condition, usual.noise_sigma)
        logits.append(exact_logits(placed, images, recipe, machine, usual.batch_size))
    if not np.isfinite(whole := np.concatenate(logits)).all():
        raise Refusal(f"The model gives NaN on {condition} images. Train it with a lower lr.")
    prior = getattr(model, "log_prior", ())
    columns = pd.DataFrame(metrics.per_image(whole, data[split].labels, prior))
    assert data.name
    return per_image_frame(
        columns, data.name, data.split_digest, split, len(columns), data[split].groups
    )
