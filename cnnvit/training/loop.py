"""The training loop. It writes no file and never sees test data.

The learning rate is a function of the step, and order, augmentation and dropout are functions of
(seed, epoch). So a run that goes on from the end of an epoch is the same run.
"""

import math
import random
import time
from collections.abc import Callable, Generator, Iterable
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.optim import Optimizer

from cnnvit.data.augment import channel_statistics, normalise
from cnnvit.errors import Refusal
from cnnvit.metrics import balanced_top1, balancing, is_uneven, macro_f1
from cnnvit.study.recipe import Recipe, best_epoch
from cnnvit.training import optimisers
from cnnvit.training.batch_norm import (
    REFIT_IMAGES,
    frozen_layers,
    lags,
    refit,
    set_training,
    shuffled_batches,
)
from cnnvit.training.batches import Augment, epoch_batches
from cnnvit.training.device import Machine, repeatable
from cnnvit.training.examples import Examples, Images
from cnnvit.training.fast.layers import accelerated, laid_out, place
from cnnvit.training.fast.replay import Step, replayed

Loss = Callable[..., Tensor]  # logits and labels -> one number
VALIDATION_BATCHES = 4  # at once, where launches would otherwise cost more than the work


@dataclass(frozen=True)
class State:
    """All that a run has to remember. `fit` updates its parts in place."""

    model: nn.Module
    optimiser: Optimizer
    scaler: torch.amp.GradScaler
    history: list[dict[str, float]] = field(default_factory=list)
    best: dict[str, Tensor] = field(default_factory=dict)
    # Each parameter group's rate over the recipe's; none if the caller sets the rates.
    rate_factors: tuple[float, ...] = (1.0,)
    refits: bool = False  # whether BatchNorm's statistics are measured anew before each validation
    loss: Loss | None = None  # in place of cross-entropy
    loss_takes_rows: bool = False
    augment: Augment | None = None  # after the recipe's own
    log_prior: tuple[float, ...] = ()  # of uneven classes; the losses see logits with this added
    frozen: tuple[nn.Module, ...] = ()  # layers that stay in evaluation mode

    @property
    def best_epoch(self) -> int:
        return best_epoch(self.history)

    @property
    def modules(self) -> nn.ModuleList:
        """All that a step may change, besides the optimiser."""
        both = (self.model, self.loss)
        return nn.ModuleList(each for each in both if isinstance(each, nn.Module))


def seed_epoch(seed: int, epoch: int) -> None:
    """Seeds every generator that a model may draw from. Epoch 0 draws the initial weights."""
    for_torch, for_numpy, for_python = np.random.SeedSequence([seed, epoch]).generate_state(3)
    torch.manual_seed(int(for_torch))
    np.random.seed(for_numpy)  # noqa: NPY002
    random.seed(int(for_python))


def needs_refit(model: nn.Module, recipe: Recipe, train_images: int, pretrained: bool) -> bool:
    return lags(model, len(batch_sizes(train_images, recipe.batch_size)), recipe.epochs, pretrained)


def start(
    model: nn.Module,
    recipe: Recipe,
    machine: Machine,
    refits: bool = False,
    loss: Loss | None = None,
    augment: Augment | None = None,
    log_prior: tuple[float, ...] = (),
    *,
    optimiser: Optimizer | None = None,
    loss_takes_rows: bool = False,
) -> State:
    """Moves the model, and a loss that is a module, to the device. Both are trained.

    Each group of a given `optimiser` follows the recipe's schedule, with its own rate as the peak.
    With `loss_takes_rows`, the loss is also given each image's row in the training examples.
    """
    frozen = frozen_layers(model)
    place(model, machine, recipe.image_size)
    optimiser = optimiser or optimisers.recipe_optimiser(model, recipe, machine)
    if isinstance(loss, nn.Module):
        loss.to(machine.device, machine.dtype)
        optimisers.add_missing(optimiser, loss.parameters())
    optimiser.zero_grad()  # it would apply a left-over gradient, even to a frozen weight
    rate_factors = tuple(rate / recipe.lr for rate in optimisers.rates(optimiser))
    if machine.replays:
        optimisers.make_capturable(optimiser, machine.device)
    optimisers.align_state(optimiser)
    return State(
        model,
        optimiser,
        torch.amp.GradScaler(machine.device.type, enabled=machine.precision == "fp16"),
        rate_factors=rate_factors,
        refits=refits,
        loss=loss,
        loss_takes_rows=loss_takes_rows,
        augment=augment,
        log_prior=log_prior,
        frozen=frozen,
    )


def batch_sizes(count: int, batch_size: int) -> list[int]:
    """The last partial batch is kept. A single image would break BatchNorm, so it is merged."""
    sizes = [min(batch_size, count - first) for first in range(0, count, batch_size)]
    if len(sizes) > 1 and sizes[-1] == 1:
        return [*sizes[:-2], sizes[-2] + 1]
    return sizes


def learning_rate(step: int, steps: int, recipe: Recipe) -> float:
    """For step 0 to steps - 1: a linear rise to `lr`, then half a cosine or a line to 0."""
    warmup = round(recipe.warmup_fraction * steps)
    if step < warmup:
        return recipe.lr * (step + 1) / warmup
    if recipe.decay == "linear":
        return recipe.lr * (steps - step) / (steps - warmup)
    return recipe.lr * (1 + math.cos(math.pi * (step - warmup) / (steps - warmup))) / 2


def _set_rates(state: State, scheduled: float) -> float:
    """Returns the first group's rate."""
    if not state.rate_factors:
        return optimisers.rates(state.optimiser)[0]
    rates = [scheduled * factor for factor in state.rate_factors]
    optimisers.set_rates(state.optimiser, rates)
    return rates[0]


def _updater(state: State, recipe: Recipe, machine: Machine) -> Step:
    model, optimiser, scaler = state.model, state.optimiser, state.scaler
    compiled = torch.compile(model, dynamic=False) if machine.compiled else model
    loss_of = state.loss or partial(cross_entropy, label_smoothing=recipe.label_smoothing)
    prior = torch.tensor(state.log_prior or 0, dtype=machine.dtype, device=machine.device)
    clipped = optimisers.optimised(optimiser)

    def update(images: Tensor, labels: Tensor, rows: Tensor) -> Tensor:
        forward = compiled if len(images) == recipe.batch_size else model  # one compilation
        with machine.autocast():
            logits = forward(laid_out(images, model))
            if state.log_prior:  # the model need not learn what the classes' frequencies explain
                logits = logits + prior
            if state.loss_takes_rows:
                loss = loss_of(logits, labels, rows)
            else:
                loss = loss_of(logits, labels)
        scaler.scale(loss).backward()
        scaler.unscale_(optimiser)
        nn.utils.clip_grad_norm_(clipped, recipe.clip_norm)
        scaler.step(optimiser)
        scaler.update()
        optimiser.zero_grad()
        return loss.detach()

    return update


def validated(
    state: State, logits: Tensor, labels: Tensor, recipe: Recipe
) -> tuple[dict[str, float], dict[str, float]]:
    """An epoch's loss and top-1, and what else ranks it. A rare class has few images, so the loss
    settles ties."""
    true, predicted = labels.numpy(), logits.argmax(1).numpy()
    merits = {}
    loss = cross_entropy(logits + logits.new_tensor(state.log_prior or 0), labels).item()
    if recipe.tie_break == "macro_f1":
        merits["val_macro_f1"] = macro_f1(true, predicted)
    if is_uneven(true):
        losses = cross_entropy(logits, labels, reduction="none").numpy()
        merits["val_balanced_top1"] = round(balanced_top1(true, predicted == true), 12)
        merits["val_balanced_loss"] = float(np.mean(losses * balancing(true)))
    return {"val_loss": loss, "val_top1": float(np.mean(predicted == true))}, merits


def end_epoch(state: State, row: dict[str, float]) -> None:
    state.history.append(row)
    if state.best_epoch == len(state.history):
        for name, value in state.model.state_dict().items():
            state.best[name] = value.cpu().clone(memory_format=torch.contiguous_format)


def fit(
    state: State,
    recipe: Recipe,
    seed: int,
    train: Examples,
    validation: Examples,
    machine: Machine,
) -> Generator[tuple[int, bool], None, None]:
    """Trains the epochs that are left. Yields the steps done, and whether an epoch just ended.

    Replayed steps leave a GPU no idle time to share, so an epoch of them waits for its turn.
    """
    model, count = state.model, len(train[1])
    set_training(model, state.frozen)
    train = train[0].to(machine.device), train[1].to(machine.device)
    sizes = batch_sizes(count, recipe.batch_size)
    steps = recipe.epochs * len(sizes)
    step = len(state.history) * len(sizes)
    update = _updater(state, recipe, machine)
    replay = None

    with accelerated(model, machine), repeatable(recipe.deterministic):
        if machine.replays and optimisers.is_capturable(state.optimiser):
            batches = list(
                epoch_batches(train, sorted(set(sizes), reverse=True), recipe, machine, 0)
            )
            replay = replayed(update, batches, state.modules, state.optimiser)
        while len(state.history) < recipe.last_epoch(state.best_epoch):
            epoch = len(state.history) + 1
            with machine.turn() if replay else nullcontext():
                started = time.perf_counter()
                seed_epoch(seed, epoch)
                loss_sum = torch.zeros((), device=machine.device, dtype=machine.dtype)
                set_training(model, state.frozen)
                for batch in epoch_batches(train, sizes, recipe, machine, step, state.augment):
                    lr = _set_rates(state, learning_rate(step, steps, recipe))
                    loss_sum += (replay or update)(*batch) * len(batch[0])
                    step += 1
                    if step % len(sizes):
                        yield step, False
                train_loss = loss_sum.item() / count  # the epoch's one wait for the device
                seconds = time.perf_counter() - started

            if state.refits:
                sample = shuffled_batches(count, REFIT_IMAGES)
                fit_statistics(model, train[0], sample, recipe, machine, state.frozen)
            at_once = recipe.batch_size * (VALIDATION_BATCHES if replay else 1)
            logits = predict(model, validation[0], recipe, machine, at_once)
            scores, merits = validated(state, logits, validation[1], recipe)
            if not math.isfinite(train_loss + scores["val_loss"]):
                raise Refusal(
                    f"The loss stopped being a number in epoch {epoch}, so the run is not "
                    "complete. Lower recipe.lr, or try again with CNNVIT_PRECISION=fp32."
                )
            row = {"epoch": epoch, "train_loss": train_loss, **scores}
            end_epoch(state, row | {"lr": lr, "train_seconds": seconds} | merits)
            yield step, True


def fit_statistics(
    model: nn.Module,
    images: Images,
    batches: Iterable[Tensor],
    recipe: Recipe,
    machine: Machine,
    frozen: Iterable[nn.Module] = (),
) -> None:
    """Gives BatchNorm the statistics of these rows of `images`, as evaluation would see them."""
    statistics = channel_statistics(recipe, machine.device, machine.dtype)
    inputs = (normalise(images[rows].to(machine.device), statistics) for rows in batches)
    with machine.autocast():
        refit(model, (laid_out(batch, model) for batch in inputs), frozen)


@torch.no_grad()
def predict(
    model: nn.Module, images: Images, recipe: Recipe, machine: Machine, batch_size: int
) -> Tensor:
    """(count, size, size, 3) images, uint8 or 0-1 -> (count, classes) logits on the CPU."""
    model.eval()
    statistics = channel_statistics(recipe, machine.device, machine.dtype)
    logits = []
    with machine.autocast():
        for batch in images.split(batch_size):
            inputs = normalise(batch.to(machine.device), statistics)
            logits.append(model(laid_out(inputs, model)))
    return torch.cat(logits).to("cpu", machine.dtype)
