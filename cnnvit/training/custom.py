"""Tries a user's augmentation, loss and optimiser before training, since a wrong one may train to
the end without an error."""

import inspect
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from cnnvit.data.dataset import Split
from cnnvit.errors import Refusal
from cnnvit.metrics import spread
from cnnvit.models.restoring import borrowed, isolated
from cnnvit.training.batches import Augment
from cnnvit.training.loop import Loss
from cnnvit.training.optimisers import optimised

PROBE_IMAGES = 8
TRIES = 8  # an augmentation may choose among several at random
FAILURES = (TypeError, ValueError, RuntimeError, AttributeError, IndexError, AssertionError)
LOSS = "fit: `loss(logits, labels)` must give one number, as nn.CrossEntropyLoss() does."
AUGMENT = (
    "fit: `augment(images)` must keep the batch's shape and its 0-1 scale, so leave out ToTensor, "
    "Resize and Normalize. `augment(images, labels)` must return both, as MixUp(num_classes={}) "
    "does."
)


class Probe(NamedTuple):
    """A few real training images."""

    images: Tensor
    labels: Tensor
    classes: int

    @classmethod
    def of(cls, train: Split, classes: int, device: torch.device) -> "Probe":
        some = train[spread(len(train), PROBE_IMAGES)]
        images = torch.from_numpy(some.images).to(device).permute(0, 3, 1, 2) / 255
        return cls(images, torch.from_numpy(some.labels).to(device), classes)

    def batch(self) -> tuple[Tensor, Tensor]:
        """Copies, as an augmentation may work in place."""
        return self.images.clone(), self.labels.clone()


@isolated()
def takes_labels(augment: Callable[..., Any], probe: Probe) -> bool:
    """Whether it needs two arguments; or takes any number, as torchvision's v2 transforms do, and
    does not get on better with one."""
    try:
        parameters = inspect.signature(getattr(augment, "forward", augment)).parameters.values()
    except ValueError:  # a built-in function may have no signature
        return False
    if any(each.kind is each.VAR_POSITIONAL for each in parameters):
        takes_both = _always_runs(lambda: augment(*probe.batch()))
        return takes_both or not _always_runs(lambda: augment(probe.images.clone()))
    positional = [each for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
    return sum(each.default is each.empty for each in positional) == 2


def _always_runs(call: Callable[[], object]) -> bool:
    try:
        for _ in range(TRIES):
            call()
    except FAILURES:
        return False
    return True


@isolated()
def checked_augment(augment: Callable[..., Any], probe: Probe) -> Augment:
    """As the loop calls it, with images and labels."""

    def images_only(images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        return augment(images), labels

    both = augment if takes_labels(augment, probe) else images_only
    rule, count = AUGMENT.format(probe.classes), len(probe.labels)
    try:
        images, labels = both(*probe.batch())
        fits = images.shape == probe.images.shape and images.min() > -0.75 and images.max() < 1.75
        fits = fits and labels.shape in ((count,), (count, probe.classes))
    except FAILURES as error:
        raise Refusal(f"{rule} Yours fails: {error}") from error
    if not fits:
        raise Refusal(f"{rule} Yours returns something else.")
    return both


@isolated()
def check_loss(loss: Loss, augment: Augment | None, probe: Probe) -> None:
    labels = augment(*probe.batch())[1] if augment else probe.labels
    logits = torch.zeros(len(labels), probe.classes, device=labels.device)
    with borrowed(loss) if isinstance(loss, nn.Module) else nullcontext():
        if isinstance(loss, nn.Module):
            loss.to(logits.device, logits.dtype)
        try:
            value = loss(logits, labels)
        except FAILURES as error:
            mixed = " Mixed labels are (batch, classes) probabilities." if labels.ndim == 2 else ""
            raise Refusal(f"{LOSS}{mixed} Yours fails: {error}") from error
    if not (torch.is_tensor(value) and value.ndim == 0):
        raise Refusal(f"{LOSS} Yours returns something else.")


def check_optimiser(
    optimiser: Optimizer, model: nn.Module, loss: Loss | None, scheduler: LRScheduler | None
) -> None:
    held = set(optimised(optimiser))
    if not any(each.requires_grad and each in held for each in model.parameters()):
        raise Refusal(
            "fit: the optimiser has none of this model's trainable parameters. Make it after the "
            "model, from model.parameters()."
        )
    if isinstance(optimiser, torch.optim.LBFGS):
        raise Refusal("fit: LBFGS needs a closure, which fit does not give. Use another optimiser.")
    if scheduler is None:
        return
    if scheduler.optimizer is not optimiser:
        raise Refusal("fit: the scheduler belongs to another optimiser. Make it from this one.")
    learnt = loss.parameters() if isinstance(loss, nn.Module) else ()
    if any(each.requires_grad and each not in held for each in learnt):
        raise Refusal(
            "fit: the scheduler has no rate for the loss's parameters. Make the optimiser from "
            "[*model.parameters(), *loss.parameters()], and then the scheduler."
        )
