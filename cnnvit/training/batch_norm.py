"""BatchNorm statistics that fit the weights, where the running averages would lag behind them."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

USUAL_MOMENTUM = 0.1
MOST_STALE = 0.01  # the share of a running average that may come from before
REFIT_IMAGES = 512
REFIT_BATCH = 128


def batch_norms(model: nn.Module) -> list[_BatchNorm]:
    return [m for m in model.modules() if isinstance(m, _BatchNorm) and m.track_running_stats]


def frozen_layers(model: nn.Module) -> tuple[nn.Module, ...]:
    """The layers in evaluation mode, within the parts that have weights but none to train."""
    frozen = []
    for part in model.modules():
        trainable = [weight.requires_grad for weight in part.parameters()]
        if trainable and not any(trainable):
            frozen += [layer for layer in part.modules() if not layer.training]
    return tuple(dict.fromkeys(frozen))


def set_training(model: nn.Module, frozen: Iterable[nn.Module]) -> None:
    model.train()
    for layer in frozen:
        layer.training = False


def lags(model: nn.Module, epoch_steps: int, epochs: int, pretrained: bool) -> bool:
    """Whether there are too few steps for the running averages to forget.

    At the usual momentum they follow the weights closely once they have left their first values.
    Slower ones, and those of a pretrained model, whose best epoch may be its first, get one epoch.
    """
    for norm in batch_norms(model):
        momentum = norm.momentum or 0
        has_one_epoch = pretrained or momentum < USUAL_MOMENTUM
        steps = epoch_steps if has_one_epoch else epoch_steps * epochs
        if (1 - momentum) ** steps > MOST_STALE:
            return True
    return False


def shuffled_batches(count: int, most: int | None = None) -> tuple[Tensor, ...]:
    """Rows in batches of equal size. Images are stored by class, which would hide variance."""
    rows = torch.randperm(count, generator=torch.Generator().manual_seed(0))[:most]
    return rows.tensor_split(math.ceil(len(rows) / REFIT_BATCH))


@torch.no_grad()
def refit(model: nn.Module, batches: Iterable[Tensor], frozen: Iterable[nn.Module] = ()) -> None:
    """Sets the statistics to the batches' mean, and leaves the model in evaluation mode.

    The `frozen` layers stay as they are, as do those that the model keeps in evaluation mode.
    """
    set_training(model, frozen)
    momenta = {norm: norm.momentum for norm in batch_norms(model) if norm.training}
    model.eval()
    if not momenta:
        return
    for norm in momenta:
        norm.reset_running_stats()
        norm.train()
        norm.momentum = None  # a plain mean over the batches
    for batch in batches:
        model(batch)
    for norm, momentum in momenta.items():
        norm.eval()
        norm.momentum = momentum
