"""Trains and scores any module, by the code that trains and scores a study's runs."""

from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from itertools import chain
from typing import Annotated, Any

import numpy as np
import pandas as pd
import torch
from pydantic import BeforeValidator
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from cnnvit import metrics
from cnnvit.api.runs import per_image_frame
from cnnvit.data.dataset import Dataset, Split
from cnnvit.errors import Refusal, calmly
from cnnvit.evaluation.conditions import pieces, spoiled
from cnnvit.evaluation.matching import check_all_unseen, check_held_out, class_order
from cnnvit.evaluation.scorer import exact_logits
from cnnvit.models.budget import check_logits
from cnnvit.models.fitted import TrainingRecord, expected_normalisation
from cnnvit.models.logits import LogitsOnly
from cnnvit.models.restoring import borrowed, isolated
from cnnvit.study.arguments import checked
from cnnvit.study.fingerprint import digest
from cnnvit.study.recipe import Recipe
from cnnvit.study.schema import Evaluation
from cnnvit.study.values import Seed
from cnnvit.training import custom, loop, optimisers
from cnnvit.training.device import Machine, choose_machine
from cnnvit.training.examples import examples
from cnnvit.training.fast.layers import keep_freed_memory, place
from cnnvit.training.remembering import image_keys, recall, remember, trained_on
from cnnvit.training.schedulers import Interval, Stepper, stepper


def _loaded(data: Any) -> Dataset:
    if not isinstance(data, Dataset):
        raise ValueError("give it to cnnvit.load_data first")
    return data


Loaded = Annotated[Dataset, BeforeValidator(_loaded)]


@checked
def fit(
    model: nn.Module,
    data: Loaded,
    recipe: Recipe,
    seed: Seed = 0,
    *,
    loss: loop.Loss | None = None,
    augment: Callable[..., Any] | None = None,
    optimiser: Optimizer | None = None,
    scheduler: LRScheduler | None = None,
    scheduler_interval: Interval | None = None,
    on_epoch: Callable[[pd.DataFrame], object] | None = None,
    device: str = "auto",
) -> pd.DataFrame:
    """Trains the model, leaves the best epoch's weights in it, and returns a row for each epoch.

    `seed` fixes the order, the augmentation and dropout. The weights start as they are given.
    `loss(logits, labels)` replaces cross-entropy and its correction for uneven classes.
    `augment(images)` follows the recipe's own augmentation, on (batch, 3, size, size) floats from
    0 to 1; one that mixes labels, such as torchvision's MixUp, is given them too. `optimiser` and
    `scheduler` replace the recipe's. `scheduler_interval` is "step" or "epoch", for a scheduler
    that does not show which it counts. `on_epoch` is given the rows so far.

    >>> recipe = cnnvit.load_study("demo", recipe={"epochs": 2}).recipe
    >>> data = cnnvit.load_data("digits", recipe)
    >>> model = cnnvit.build_model("cnn", len(data.classes), widths=[16], depths=[1])
    >>> cnnvit.fit(model, data, recipe, seed=0)["epoch"].tolist()
    [1, 2]
    """
    train = data["train"].in_stored_order()  # so the order in which it was given plays no part
    network = _checked_model(model, data, recipe, len(data.classes))
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise Refusal("The model has no parameter to train. Unfreeze one with requires_grad_().")
    if scheduler and not optimiser:
        optimiser = scheduler.optimizer
    machine = choose_machine(device)
    probe = custom.Probe.of(train, len(data.classes), machine.device)
    own_augment = custom.checked_augment(augment, probe) if augment else None
    if loss is not None:
        custom.check_loss(loss, own_augment, probe)
    if optimiser:
        custom.check_optimiser(optimiser, model, loss, scheduler)
    if optimiser or (augment and custom.takes_labels(augment, probe)):
        machine = replace(machine, plain_steps=True)
    epoch_steps = len(loop.batch_sizes(len(train), recipe.batch_size))
    schedule = stepper(scheduler, scheduler_interval, recipe.epochs, epoch_steps)

    recall(model)
    normalisation = expected_normalisation(model, recipe)
    recipe = recipe.fed(normalisation)
    if data.name.mirror_changes_label:
        recipe = recipe.model_copy(update={"flip": False})
    record = TrainingRecord(
        classes=tuple(data.classes),
        image_size=recipe.image_size,
        normalisation=recipe.normalisation,
        log_prior=() if loss is not None else metrics.log_prior(train.labels, len(data.classes)),
        data_digest=data.name.digest,
        split_digest=data.split_digest,
        image_keys=np.union1d(trained_on(model), image_keys(train)).tobytes(),
    )

    keep_freed_memory()
    refits = loop.needs_refit(model, recipe, len(train), pretrained=normalisation is not None)
    with isolated(), _returned(model, loss, optimiser, keeps_rates=scheduler is None):
        state = loop.start(
            network,
            recipe,
            machine,
            refits,
            loss,
            own_augment,
            record.log_prior,
            optimiser=optimiser,
        )
        if scheduler:
            state = replace(state, rate_factors=())
        validation = examples(data["validation"].in_stored_order())
        steps = loop.fit(state, recipe, seed, examples(train), validation, machine)
        try:
            _train(state, steps, schedule, on_epoch)
        finally:
            remember(model.eval(), record)
    return pd.DataFrame(state.history)


def _train(
    state: loop.State,
    steps: Generator[tuple[int, bool], None, None],
    schedule: Stepper,
    on_epoch: Callable[[pd.DataFrame], object] | None,
) -> None:
    """However it ends, the model and the loss are left with the best epoch's weights."""
    learnt = []
    if isinstance(state.loss, nn.Module):
        learnt = [each for each in state.loss.parameters() if each.requires_grad]
    best = []
    try:
        with closing(steps), calmly("The model has its best weights so far."):
            for _, epoch_ended in steps:
                schedule(state.history[-1] if epoch_ended else None)
                if epoch_ended and state.best_epoch == len(state.history):
                    best = [(parameter, parameter.detach().clone()) for parameter in learnt]
                if epoch_ended and on_epoch:
                    on_epoch(pd.DataFrame(state.history))
    finally:
        if state.best:
            state.model.load_state_dict(state.best)
        for parameter, values in best:
            parameter.detach().copy_(values)


@contextmanager
def _returned(
    model: nn.Module, loss: loop.Loss | None, optimiser: Optimizer | None, keeps_rates: bool
) -> Iterator[None]:
    """Afterwards all is back on the model's device, ready for another `fit` or another loop."""
    home = next(model.parameters()).device
    rates = optimisers.rates(optimiser) if optimiser else ()
    try:
        yield
    finally:
        model.zero_grad()
        model.to(home, memory_format=torch.contiguous_format)  # type: ignore[call-overload]
        if isinstance(loss, nn.Module):
            loss.to(home)
        if optimiser:
            optimisers.align_state(optimiser)
        if optimiser and keeps_rates:  # the recipe's schedule ended near 0
            added = len(optimiser.param_groups) - len(rates)  # for the loss's parameters
            optimisers.set_rates(optimiser, [*rates, *[optimiser.defaults["lr"]] * added])


@checked
def evaluate(
    model: nn.Module,
    data: Loaded,
    recipe: Recipe,
    split: str = "test",
    condition: str = "clean",
    *,
    device: str = "auto",
) -> pd.DataFrame:
    """A row for each image of `data[split]`, scored in fp32. The weights and the mode stay.

    `split="all"` scores every image of data that the model was not trained on, and adds its `path`.
    `condition` is "clean", "noise" (σ = 0.15), other noise such as "sigma:0.05", or a corruption
    and its severity, such as "fog:3". A fitted model gets the inputs that it was trained with,
    and its classes are matched to the data's by name.

    >>> recipe = cnnvit.load_study("demo").recipe
    >>> data = cnnvit.load_data("digits", recipe)
    >>> scores = cnnvit.evaluate(cnnvit.build_model("cnn", 10), data, recipe, condition="fog:3")
    >>> list(scores)
    ['label', 'prediction', 'correct', 'confidence', 'rank', 'nll', 'brier']
    """
    scored = data.given_splits() if split == "all" else [data[split]]
    record = recall(model)
    if record and record.image_size != scored[0].size:
        raise Refusal(
            f"The model was trained on {record.image_size}-pixel images, and these have "
            f"{scored[0].size}. Load them with a recipe whose image_size is {record.image_size}."
        )
    order = class_order(record, data)
    network = _checked_model(model, data, recipe, len(order))
    if split == "all":
        check_all_unseen(model, record, data, scored)
    elif split != "train":
        check_held_out(model, record, data, split)

    recipe, usual = recipe.fed(expected_normalisation(model, recipe)), Evaluation()
    machine, parts = Machine(choose_machine(device).device, "fp32"), []
    with borrowed(model):
        place(network, machine, recipe.image_size)
        for piece in chain.from_iterable(map(pieces, scored)):
            images = spoiled(piece.images, condition, usual.noise_sigma)
            parts.append(exact_logits(network, images, recipe, machine, usual.batch_size))
    logits = np.concatenate(parts)[:, order]
    if not np.isfinite(logits).all():
        raise Refusal(f"The model gives NaN on {condition} images. Train it with a lower lr.")

    prior = getattr(model, "log_prior", ())
    prior = [prior[place] for place in order] if len(prior) else []
    labels = np.concatenate([part.labels for part in scored])
    scores = _marked(pd.DataFrame(metrics.per_image(logits, labels, prior)), data, split, scored)
    if record and len(order) > len(data.classes):
        scores.attrs["classes"] = [record.classes[place] for place in order]
    return scores


def _marked(columns: pd.DataFrame, data: Dataset, split: str, scored: list[Split]) -> pd.DataFrame:
    """The frame of scores, with what tells `compare` which images they are of."""
    groups = None
    if scored[0].is_grouped:
        groups = np.concatenate([part.families[part.rows] for part in scored])
    split_digest = "" if split == "all" else data.split_digest
    scores = per_image_frame(columns, data.name, split_digest, split, len(columns), groups)
    if any((np.diff(part.rows) < 0).any() for part in scored):  # they are not in stored order
        scores.attrs["images"] += digest([part.rows.tolist() for part in scored])[:16]
    if split == "all":
        scores["path"] = [path for part in scored for path in part.paths]
    return scores


def _checked_model(model: nn.Module, data: Dataset, recipe: Recipe, classes: int) -> nn.Module:
    """The model as the loop calls it: with nothing but logits for an output."""
    size = data["test"].size
    if size != recipe.image_size:
        raise Refusal(
            f"The data has {size}-pixel images, and the recipe asks for {recipe.image_size}. Give "
            "load_data the same recipe."
        )
    network = LogitsOnly(model, classes)
    with borrowed(model), isolated(), torch.no_grad():
        try:
            check_logits(network.to("cpu", torch.float32), size, classes)
        except Refusal as error:
            raise Refusal(
                f"Build the model for {classes} classes and image_size={size}: {error}"
            ) from error
        outputs = network.eval()(torch.rand(2, 3, size, size))
    if outputs.min() >= 0 and (outputs.sum(dim=1) - 1).abs().max() < 1e-5:
        raise Refusal("The model gives probabilities, and must give logits. Remove its softmax.")
    return network
