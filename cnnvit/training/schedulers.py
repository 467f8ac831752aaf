"""Steps a user's learning rate scheduler, from outside the loop."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal

from torch.optim.lr_scheduler import CyclicLR, LambdaLR, LRScheduler, OneCycleLR, ReduceLROnPlateau

from cnnvit.errors import Refusal

Interval = Literal["step", "epoch"]
# It is called after every step, with the epoch's row of the history if the step ended one.
Stepper = Callable[[Mapping[str, float] | None], None]
# The arguments in which torch's schedulers count their own steps.
SPANS = ("T_max", "T_0", "total_steps", "total_iters", "step_size", "milestones")
NEARLY = 0.25  # of the run's steps: a warm-up, or a count that includes validation images


def stepper(
    scheduler: LRScheduler | None, interval: Interval | None, epochs: int, epoch_steps: int
) -> Stepper:
    if scheduler is None:
        if interval:
            raise Refusal("fit: scheduler_interval needs a scheduler.")
        return lambda row: None
    if isinstance(scheduler, ReduceLROnPlateau) and interval == "step":
        raise Refusal("fit: ReduceLROnPlateau follows validation, so its interval is 'epoch'.")
    interval = interval or _evident_interval(scheduler, epochs, epochs * epoch_steps)
    needed = epochs * epoch_steps if interval == "step" else epochs
    if isinstance(scheduler, OneCycleLR) and scheduler.last_epoch + needed > scheduler.total_steps:
        raise Refusal(f"fit: the OneCycleLR would end too soon. Give it total_steps={needed}.")

    def advance(row: Mapping[str, float] | None) -> None:
        if isinstance(scheduler, ReduceLROnPlateau):
            if row:
                scheduler.step(row["val_loss" if scheduler.mode == "min" else "val_top1"])
        elif row or interval == "step":
            scheduler.step()

    return advance


def _evident_interval(scheduler: LRScheduler, epochs: int, steps: int) -> Interval:
    """By the epoch, as torch documents most of them, unless the scheduler shows otherwise."""
    span = max(_spans(scheduler.state_dict()), default=0)
    if 0 < span <= epochs:
        return "epoch"
    if isinstance(scheduler, OneCycleLR | CyclicLR) or abs(span - steps) <= NEARLY * steps:
        return "step"
    if not span and not _barely_begins(scheduler, epochs, steps):
        return "epoch"
    doubt = f"counts to {span:,}" if span else "would barely begin if it counted epochs"
    raise Refusal(
        f"fit: the scheduler {doubt}, and the run has {epochs:,} epochs and {steps:,} steps. Say "
        "which it counts, with scheduler_interval='step' or scheduler_interval='epoch'."
    )


def _barely_begins(scheduler: LRScheduler, epochs: int, steps: int) -> bool:
    """Whether, by the epoch, a function's warm-up would not get halfway, or its decay a tenth."""
    if not isinstance(scheduler, LambdaLR):
        return False
    factor = scheduler.lr_lambdas[0]
    factors = [factor(epoch) for epoch in range(epochs + 1)]
    is_flat = min(factors) > 0.9 * max(factors)
    return max(factors) < 0.5 or (is_flat and factor(steps) != factor(0))


def _spans(state: Any, is_span: bool = False) -> Iterator[int]:
    """Those in a scheduler's state, which includes the schedulers that it is made of."""
    if is_span and isinstance(state, int | float):
        yield int(state)
    elif isinstance(state, Mapping) and not is_span:
        for key, value in state.items():
            yield from _spans(value, str(key).lstrip("_") in SPANS)
    elif isinstance(state, list | Mapping):
        for value in state:
            yield from _spans(value, is_span)
