"""The budget matcher: arguments that give a model another's parameters and MACs."""

import inspect
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
from pydantic import BeforeValidator
from torch import nn

from cnnvit.errors import Refusal, nearest
from cnnvit.models.budget import check_logits
from cnnvit.models.build import ModelName, build_unloaded, find_maker
from cnnvit.models.cost import count_macs, count_params
from cnnvit.models.search import Costs, Point, gap, search
from cnnvit.study.arguments import checked
from cnnvit.study.values import Count, Fraction

SECONDS = 40.0
TOLERANCE = 0.01
Target = nn.Module | tuple[float | None, float | None]  # or parameters and MACs


def _words(value: Any) -> Any:
    """From text such as "width depth" or "[width, depth]"."""
    return re.findall(r"\w+", value) if isinstance(value, str) else value


Names = Annotated[Sequence[str], BeforeValidator(_words)]


@dataclass(frozen=True)
class Match:
    """`gap` is the larger of the shares by which parameters and MACs miss."""

    args: dict[str, Any]
    params: int
    macs: int
    gap: float
    matched: bool
    arch: str = "the model"

    def __repr__(self) -> str:
        """It ends with the line for a study file."""
        costs = f"{self.params:,} parameters and {self.macs:,} MACs, a gap of {self.gap:.2%}"
        if self.matched:
            told = f"Matched: {costs}. In the study file, give {self.arch}"
        else:
            advice = "Free more arguments, or raise budget.tolerance."
            told = f"No match. {advice} The nearest has {costs}"
        entries = (f"{name}: {json.dumps(value)}" for name, value in self.args.items())
        return f"{told}:\n  args: {{{', '.join(entries)}}}"


@checked
def match_budget(
    model: ModelName,
    free: Names,
    target: Target | list[Target],
    num_classes: Count,
    *,
    image_size: Count = 32,
    args: dict[str, Any] | None = None,
    tolerance: Fraction = TOLERANCE,
) -> Match:
    """Changes the `free` arguments of `model`, each a whole number or a list of them.

    They start from `args` or else from their defaults. `target` is a module, or (parameters,
    MACs) where one may be None, or a list of such to be matched all at once.

    >>> match = cnnvit.match_budget("vit", "mlp_width", (1_200_000, None), num_classes=10)
    >>> match.matched, list(match.args)
    (True, ['mlp_width'])
    """
    given = args or {}
    first = {name: _starting_value(model, name, given, image_size) for name in free}
    if not first:
        raise Refusal("Name the arguments that may change, such as width and depth.")
    targets = np.array(
        [
            _costs(one, image_size) if isinstance(one, nn.Module) else one
            for one in (target if isinstance(target, list) else [target])
        ],
        dtype=float,
    )
    if targets.shape[1:] != (2,) or np.isnan(targets).all() or (targets <= 0).any():
        raise Refusal("The target must be a model, or positive (parameters, MACs).")

    def arguments(point: Point) -> dict[str, Any]:
        numbers = iter(point)
        return given | {
            name: next(numbers) if isinstance(value, int) else [next(numbers) for _ in value]
            for name, value in first.items()
        }

    def measure(point: Point) -> Costs | None:
        try:
            built = build_unloaded(model, num_classes, image_size, arguments(point))
            return _costs(built, image_size)
        except (RuntimeError, AssertionError, ValueError):
            return None

    start = tuple(np.hstack(list(first.values())).tolist())
    unchanged = build_unloaded(model, num_classes, image_size, arguments(start))
    check_logits(unchanged, image_size, num_classes)
    count_macs(unchanged, image_size)  # so that an operator that cannot be counted is named
    point, costs = search(measure, start, targets, tolerance, SECONDS)
    return Match(arguments(point), *costs, gap(costs, targets), gap(costs, targets) <= tolerance)


def _costs(model: nn.Module, image_size: int) -> Costs:
    return count_params(model), count_macs(model, image_size)


def _starting_value(model: str, name: str, given: dict[str, Any], size: int) -> int | list[int]:
    accepted = inspect.signature(find_maker(model, size)).parameters
    defaults = {key: p.default for key, p in accepted.items() if p.default is not p.empty}
    known = {k: v for k, v in (defaults | given).items() if k not in ("num_classes", "image_size")}
    if name not in known:
        hint = f"{nearest(name, known)} " if known else ""
        raise Refusal(f"{model} has no value for {name!r}. {hint}A first value can go in args.")
    values = known[name] if isinstance(known[name], list | tuple) else [known[name]]
    if not (values and all(type(value) is int and value > 0 for value in values)):
        raise Refusal(f"{name} is {known[name]!r}: only positive whole numbers can be matched.")
    return known[name] if isinstance(known[name], int) else list(values)
