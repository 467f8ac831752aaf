"""Trains and scores any module, by the code that trains and scores a study's runs."""

from collections.abc import Callable
from contextlib import closing

import numpy as np
import pandas as pd
import torch
from torch import nn

from cnnvit import metrics
from cnnvit.api.runs import per_image_frame
from cnnvit.data.dataset import Dataset
from cnnvit.errors import Refusal, calmly, counted
from cnnvit.evaluation.conditions import pieces, spoiled
from cnnvit.evaluation.scorer import exact_logits
from cnnvit.models.budget import check_logits
from cnnvit.models.fitted import TrainingRecord, expected_normalisation
from cnnvit.models.restoring import borrowed, isolated
from cnnvit.study.arguments import checked
from cnnvit.study.recipe import Recipe
from cnnvit.study.schema import Evaluation
from cnnvit.study.values import Seed
from cnnvit.training import loop
from cnnvit.training.device import Machine, choose_machine
from cnnvit.training.examples import examples
from cnnvit.training.fast.layers import keep_freed_memory, place
from cnnvit.training.remembering import image_keys, recall, remember, trained_on

HOOKS = (
    "`loss(logits, labels)` must give one number, as nn.CrossEntropyLoss() does. `augment(images)` "
    "must keep the batch's shape and its 0-1 scale, so leave out ToTensor, Resize and Normalize."
)
MOST_NAMED = 5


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
    """Trains the model, leaves the best epoch's weights in it, and returns a row for each epoch.

    `seed` fixes the order, the augmentation and dropout. The weights start as they are given.
    `loss(logits, labels)` replaces cross-entropy and its correction for uneven classes.
    `augment(images)` follows the recipe's own augmentation, on (batch, 3, size, size) floats from
    0 to 1. `on_epoch` is given the rows so far.

    >>> recipe = cnnvit.load_study("demo", recipe={"epochs": 2}).recipe
    >>> data = cnnvit.load_data("digits", recipe)
    >>> model = cnnvit.build_model("cnn", len(data.classes), widths=[16], depths=[1])
    >>> cnnvit.fit(model, data, recipe, seed=0)["epoch"].tolist()
    [1, 2]
    """
    assert data.name
    machine, train = choose_machine(device), data["train"]
    _check_model(model, data, recipe, len(data.classes))
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise Refusal("The model has no parameter to train. Unfreeze one with requires_grad_().")
    _check_hooks(data, machine.device, loss, augment)

    recall(model)
    normalisation = expected_normalisation(model, recipe)
    recipe = recipe.fed(normalisation)
    if data.name.mirror_changes_label:
        recipe = recipe.model_copy(update={"flip": False})
    record = TrainingRecord(
        classes=tuple(data.classes),
        image_size=recipe.image_size,
        normalisation=recipe.normalisation,
        log_prior=() if loss else metrics.log_prior(train.labels, len(data.classes)),
        data_digest=data.name.digest,
        split_digest=data.split_digest,
        image_keys=np.union1d(trained_on(model), image_keys(train)).tobytes(),
    )

    keep_freed_memory()
    home = next(model.parameters()).device
    refits = loop.needs_refit(model, recipe, len(train), pretrained=normalisation is not None)
    with isolated():
        state = loop.start(model, recipe, machine, refits, loss, augment, record.log_prior)
        steps = loop.fit(
            state, recipe, seed, examples(train), examples(data["validation"]), machine
        )
        try:
            with closing(steps), calmly("The model has its best weights so far."):
                for _, epoch_ended in steps:
                    if epoch_ended and on_epoch:
                        on_epoch(pd.DataFrame(state.history))
        finally:
            if state.best:
                model.load_state_dict(state.best)
            model.to(home, memory_format=torch.contiguous_format)  # type: ignore[call-overload]
            remember(model.eval(), record)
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
    """A row for each image of `data[split]`, scored in fp32. The weights and the mode stay.

    `condition` is "clean", "noise" (σ = 0.15), other noise such as "sigma:0.05", or a corruption
    and its severity, such as "fog:3". A fitted model gets the inputs that it was trained with,
    and its classes are matched to the data's by name.

    >>> recipe = cnnvit.load_study("demo").recipe
    >>> data = cnnvit.load_data("digits", recipe)
    >>> scores = cnnvit.evaluate(cnnvit.build_model("cnn", 10), data, recipe, condition="fog:3")
    >>> list(scores)
    ['label', 'prediction', 'correct', 'confidence', 'rank', 'nll', 'brier']
    """
    assert data.name
    record = recall(model)
    if record and record.image_size != data[split].size:
        raise Refusal(
            f"The model was trained on {record.image_size}-pixel images, and these have "
            f"{data[split].size}. Load them with a recipe whose image_size is {record.image_size}."
        )
    order = _class_order(record, data)
    _check_model(model, data, recipe, len(order))
    if split != "train":
        _check_held_out(model, record, data, split)

    recipe, usual = recipe.fed(expected_normalisation(model, recipe)), Evaluation()
    machine, parts = Machine(choose_machine(device).device, "fp32"), []
    with borrowed(model):
        place(model, machine, recipe.image_size)
        for piece in pieces(data[split]):
            images = spoiled(piece.images, condition, usual.noise_sigma)
            parts.append(exact_logits(model, images, recipe, machine, usual.batch_size))
    logits = np.concatenate(parts)[:, order]
    if not np.isfinite(logits).all():
        raise Refusal(f"The model gives NaN on {condition} images. Train it with a lower lr.")

    prior = getattr(model, "log_prior", ())
    prior = [prior[place] for place in order] if len(prior) else []
    columns = pd.DataFrame(metrics.per_image(logits, data[split].labels, prior))
    scores = per_image_frame(
        columns, data.name, data.split_digest, split, len(columns), data[split].groups
    )
    if record and len(order) > len(data.classes):
        scores.attrs["classes"] = [record.classes[place] for place in order]
    return scores


def _class_order(record: TrainingRecord | None, data: Dataset) -> list[int]:
    """The model's logit for each class of the data, and then its logits for any other classes."""
    if record is None:
        return list(range(len(data.classes)))
    unknown = [name for name in data.classes if name not in record.classes]
    if unknown:
        raise Refusal(
            f"The model was not trained on these classes: {_some(unknown)}. Its own are "
            f"{_some(list(record.classes))}. Rename them, or give load_data exclude=[...]."
        )
    others = [name for name in record.classes if name not in data.classes]
    return [record.classes.index(name) for name in (*data.classes, *others)]


def _check_held_out(
    model: nn.Module, record: TrainingRecord | None, data: Dataset, split: str
) -> None:
    assert data.name
    advice = "Give load_data the split_seed and validation_fraction that the model was trained with"
    if record and not record.image_keys:  # a run's model, opened where its images were not
        is_same_data = record.data_digest == data.name.digest
        is_drawn_from_training = data[split].file == data["train"].file
        if is_same_data and is_drawn_from_training and record.split_digest != data.split_digest:
            raise Refusal(
                "The model was trained on another split of these images, so it has seen some of "
                f"the {split} images. {advice}."
            )

    # A picture that the data itself has on both sides is for the audit to report.
    keys = image_keys(data[split])
    seen = np.isin(keys, np.setdiff1d(trained_on(model), image_keys(data["train"])))
    if seen.any():
        raise Refusal(
            f"The model was trained on {counted(int(seen.sum()), f'{split} image')}, which would "
            f"flatter its score: {_some(data[split][seen].paths)}. {advice}, or remove them."
        )


def _some(names: list[str]) -> str:
    if len(names) <= MOST_NAMED:
        return ", ".join(names)
    return f"{', '.join(names[:MOST_NAMED])} and {len(names) - MOST_NAMED:,} more"


def _check_model(model: nn.Module, data: Dataset, recipe: Recipe, classes: int) -> None:
    size = data["train"].size
    if size != recipe.image_size:
        raise Refusal(
            f"The data has {size}-pixel images, and the recipe asks for {recipe.image_size}. Give "
            "load_data the same recipe."
        )
    with borrowed(model), isolated(), torch.no_grad():
        try:
            check_logits(model.to("cpu", torch.float32), size, classes)
        except Refusal as error:
            raise Refusal(
                f"Build the model for {classes} classes and image_size={size}: {error}"
            ) from error
        outputs = model.eval()(torch.rand(2, 3, size, size))
    if outputs.min() >= 0 and (outputs.sum(dim=1) - 1).abs().max() < 1e-5:
        raise Refusal("The model gives probabilities, and must give logits. Remove its softmax.")


@isolated()
def _check_hooks(
    data: Dataset, device: torch.device, loss: loop.Loss | None, augment: loop.Augment | None
) -> None:
    """On a few real images, since a wrong one may train to the end without an error."""
    some = data["train"][metrics.spread(len(data["train"]), 8)]
    images = torch.from_numpy(some.images).to(device).permute(0, 3, 1, 2) / 255
    labels = torch.from_numpy(some.labels).to(device)
    logits = torch.zeros(len(some), len(data.classes), device=device)
    try:
        changed = augment(images) if augment else images
        value = loss(logits, labels) if loss else logits.sum()
        fits = changed.shape == images.shape and changed.min() > -0.75 and changed.max() < 1.75
    except (TypeError, ValueError, RuntimeError, AttributeError) as error:
        raise Refusal(f"fit: {HOOKS} One of yours fails: {error}") from error
    if not (fits and torch.is_tensor(value) and value.ndim == 0):
        raise Refusal(f"fit: {HOOKS} One of yours returns something else.")
