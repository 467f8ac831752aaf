"""BatchNorm statistics that fit the weights, where the running averages would lag behind them."""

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


def lags(model: nn.Module, epoch_steps: int, epochs: int, pretrained: bool) -> bool:
    """Whether there are too few steps for the running averages to forget.

    At the usual momentum they follow the weights closely once they have left their first values.
    Slower ones, and those of a pretrained model, whose best epoch may be its first, get one epoch.
    """
    momenta = {norm.momentum or 0 for norm in batch_norms(model)}
    return any(
        (1 - m) ** (epoch_steps * (1 if pretrained or m < USUAL_MOMENTUM else epochs)) > MOST_STALE
        for m in momenta
    )


def shuffled_batches(count: int, most: int | None = None) -> tuple[Tensor, ...]:
    """Rows in batches of equal size. Images are stored by class, which would hide variance."""
    rows = torch.randperm(count, generator=torch.Generator().manual_seed(0))[:most]
    return rows.tensor_split(-(-len(rows) // REFIT_BATCH))


@torch.no_grad()
def refit(model: nn.Module, batches: Iterable[Tensor]) -> None:
    """Sets the statistics to the batches' mean, and leaves the model in evaluation mode.

    A layer that the model keeps frozen while it trains stays as it is.
    """
    momenta = {norm: norm.momentum for norm in batch_norms(model.train()) if norm.training}
    model.eval()
    for norm in momenta:
        norm.reset_running_stats()
        norm.train().momentum = None
    for batch in batches:
        model(batch)
    for norm, momentum in momenta.items():
        norm.eval().momentum = momentum
