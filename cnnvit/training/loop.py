"""The training loop. It touches no file and never sees test data.

The learning rate is a function of the step, and order, augmentation and dropout are functions of
(seed, epoch). So a run that goes on from the end of an epoch is the same run.
"""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from cnnvit.data.augment import channel_statistics, crop_and_flip, draw_views, normalise
from cnnvit.data.distort import distort, draw_distortions
from cnnvit.errors import Refusal
from cnnvit.metrics import macro_f1
from cnnvit.study.schema import Recipe
from cnnvit.training.device import Machine, repeatable
from cnnvit.training.examples import Examples, Images
from cnnvit.training.fast import accelerated, place


@dataclass(frozen=True)
class State:
    """All that a run has to remember. `fit` updates its parts in place."""

    model: nn.Module
    optimiser: torch.optim.Optimizer
    scaler: torch.amp.GradScaler
    history: list[dict[str, float]] = field(default_factory=list)
    best: dict[str, Tensor] = field(default_factory=dict)

    @property
    def best_epoch(self) -> int:
        """By validation top-1, then macro F1 if recorded, then the earliest; 0 at the start."""
        scores = [(row["val_top1"], row.get("val_macro_f1", 0)) for row in self.history]
        return 1 + scores.index(max(scores)) if scores else 0


def seed_epoch(seed: int, epoch: int) -> None:
    """Epoch 0 draws the initial weights."""
    torch.manual_seed(int(np.random.SeedSequence([seed, epoch]).generate_state(1)[0]))


def start(model: nn.Module, recipe: Recipe, machine: Machine) -> State:
    optimiser = torch.optim.AdamW(
        place(model, machine).parameters(),
        lr=recipe.lr,
        weight_decay=recipe.weight_decay,
        fused=machine.device.type != "mps",
    )
    scaler = torch.amp.GradScaler(machine.device.type, enabled=machine.precision == "fp16")
    return State(model, optimiser, scaler)


def batch_sizes(count: int, batch_size: int) -> list[int]:
    """The last partial batch is kept. A single image would break BatchNorm, so it is merged."""
    sizes = [min(batch_size, count - first) for first in range(0, count, batch_size)]
    return [*sizes[:-2], sizes[-2] + 1] if len(sizes) > 1 and sizes[-1] == 1 else sizes


def learning_rate(step: int, steps: int, recipe: Recipe) -> float:
    """For step 0 to steps - 1: a linear rise to `lr`, then half a cosine down to 0."""
    warmup = round(recipe.warmup_fraction * steps)
    if step < warmup:
        return recipe.lr * (step + 1) / warmup
    return recipe.lr * (1 + math.cos(math.pi * (step - warmup) / (steps - warmup))) / 2


def fit(
    state: State, recipe: Recipe, seed: int, train: Examples, validation: Examples, machine: Machine
) -> Iterator[tuple[int, bool]]:
    """Trains the epochs that are left. Yields the steps done, and whether an epoch just ended."""
    model, optimiser, scaler, device = state.model, state.optimiser, state.scaler, machine.device
    images, labels = train[0].to(device), train[1].to(device)
    statistics = channel_statistics(recipe, device, machine.dtype)
    sizes = batch_sizes(len(labels), recipe.batch_size)
    steps, step = recipe.epochs * len(sizes), len(state.history) * len(sizes)
    forward = torch.compile(model, mode="reduce-overhead") if machine.compiled else model

    with accelerated(model, machine), repeatable(recipe.deterministic):
        while (epoch := len(state.history) + 1) <= recipe.last_epoch(state.best_epoch):
            started = time.perf_counter()
            seed_epoch(seed, epoch)
            order = torch.randperm(len(labels)).to(device)
            views = draw_views(len(labels), recipe).to(device)
            distortions = draw_distortions(len(labels), recipe).to(machine.dtype).to(device)
            loss_sum = torch.zeros((), device=device, dtype=machine.dtype)
            model.train()
            batches = (drawn.split(sizes) for drawn in (order, views, distortions))
            for batch, view, distortion in zip(*batches, strict=True):
                optimiser.param_groups[0]["lr"] = lr = learning_rate(step, steps, recipe)
                x = crop_and_flip(images[batch], view, recipe.crop_padding)
                x, y = normalise(distort(x, distortion, recipe, step), statistics), labels[batch]
                with machine.autocast():
                    loss = cross_entropy(forward(x), y, label_smoothing=recipe.label_smoothing)
                scaler.scale(loss).backward()
                scaler.unscale_(optimiser)
                nn.utils.clip_grad_norm_(model.parameters(), recipe.clip_norm)
                scaler.step(optimiser)
                scaler.update()
                optimiser.zero_grad()
                loss_sum += loss.detach() * len(batch)
                step += 1
                if step % len(sizes):
                    yield step, False
            train_loss = loss_sum.item() / len(labels)  # the epoch's one wait for the device
            seconds = time.perf_counter() - started

            logits = predict(model, validation[0], recipe, machine, recipe.batch_size)
            val_loss = cross_entropy(logits, validation[1]).item()
            if not math.isfinite(train_loss + val_loss):
                raise Refusal(
                    f"The loss stopped being a number in epoch {epoch}, so the run is not "
                    "complete. Lower recipe.lr, or try again with CNNVIT_PRECISION=fp32."
                )
            state.history.append(
                {
                    "epoch": epoch,
                    "train_loss": train_loss,
                    "val_loss": val_loss,
                    "val_top1": (logits.argmax(1) == validation[1]).sum().item() / len(logits),
                    "lr": lr,
                    "train_seconds": seconds,
                }
            )
            if recipe.tie_break == "macro_f1":
                score = macro_f1(validation[1].numpy(), logits.argmax(1).numpy())
                state.history[-1]["val_macro_f1"] = score
            if state.best_epoch == epoch:
                for name, value in model.state_dict().items():
                    state.best[name] = value.cpu().clone(memory_format=torch.contiguous_format)
            yield step, True


@torch.no_grad()
def predict(
    model: nn.Module, images: Images, recipe: Recipe, machine: Machine, batch_size: int
) -> Tensor:
    """(count, size, size, 3) images, uint8 or 0-1 -> (count, classes) logits on the CPU."""
    model.eval()
    statistics = channel_statistics(recipe, machine.device, machine.dtype)
    with machine.autocast():
        logits = [
            model(normalise(batch.to(machine.device), statistics))
            for batch in images.split(batch_size)
        ]
    return torch.cat(logits).to("cpu", machine.dtype)
