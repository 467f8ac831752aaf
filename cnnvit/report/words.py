"""The names and units of what a report measures, and the phrases that every section shares."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from cnnvit import metrics
from cnnvit.analysis.intervals import Interval
from cnnvit.metrics import Array
from cnnvit.records.formats import TimingRecord
from cnnvit.study.recipe import Recipe


@dataclass(frozen=True)
class Measure:
    name: str
    digits: int
    scale: int = 1
    unit: str = ""
    gap_unit: str = ""

    def value(self, figure: float) -> str:
        return f"{self.scale * figure:.{self.digits}f}".replace("-", "−") + self.unit

    def _ends(self, interval: Interval) -> list[str]:
        ends = interval.estimate, interval.low, interval.high
        return [self.value(end).removesuffix(self.unit) for end in ends]

    def gap(self, interval: Interval) -> str:
        """As in "5.34 points (95% interval 4.10 to 6.58)"."""
        gap, low, high = self._ends(interval)
        return f"{gap}{self.gap_unit} (95% interval {low} to {high})"

    def span(self, interval: Interval) -> str:
        """For a table: "5.34 (4.10 to 6.58)"."""
        return "{} ({} to {})".format(*self._ends(interval))

    @property
    def title(self) -> str:
        name = self.name[0].upper() + self.name[1:]
        return f"{name} ({self.unit.strip()})" if self.unit else name


MEASURES = {
    "clean": Measure("clean top-1", 2, 100, "%", " points"),
    "balanced": Measure("balanced top-1", 2, 100, "%", " points"),
    "noise": Measure("noisy top-1", 2, 100, "%", " points"),
    "corruption": Measure("mean corruption top-1", 2, 100, "%", " points"),
    "ece": Measure("ECE", 4),
    "scaled_ece": Measure("ECE after scaling", 4),
    "nll": Measure("NLL", 4),
    "brier": Measure("Brier score", 4),
    "latency_ms": Measure("latency", 2, 1, " ms", " ms"),
    "score": Measure("score", 4),
    "latency_part": Measure("latency's part of the score", 4),
    "other_parts": Measure("the score without latency", 4),
    "latency_ratio": Measure("latency", 2),
    "classes_at_zero": Measure("classes never right under noise", 1),
    "best_epoch": Measure("selected epoch", 1),
}
CRITERIA = {
    "clean": "clean accuracy",
    "noise": "noisy accuracy",
    "corruption": "corruption accuracy",
    "calibration": "calibration",
    "latency": "latency",
    "params": "size",
}
RUNTIMES = {
    "eager": "eager PyTorch",
    "cuda-graph": "a CUDA graph",
    "onnx": "ONNX Runtime fp32",
    "int8": "ONNX Runtime int8",
}
MIB_A_PARAMETER = 4 / 2**20
CONDITIONS = {"clean": "Clean", "noise": "Noisy"}


def where(timing: TimingRecord) -> str:
    return f"in {RUNTIMES[timing.runtime]} on {timing.hardware}"


def against_guessing(labels: Array) -> str:
    """For uneven classes, where top-1 alone misleads; empty for even ones."""
    if not (share := metrics.majority_share(labels)):
        return ""
    return (
        f"The classes are uneven: always naming the largest gets {share:.2%} in top-1 (the "
        f"majority baseline), and {metrics.guessing(labels):.2%} in balanced top-1, which counts "
        "every class alike."
    )


def listing(items: Iterable[object]) -> str:
    *most, last = map(str, items)
    return f"{', '.join(most)} and {last}" if most else last


def settings(recipe: Recipe, **which: Any) -> str:
    """As in "lr 0.003, flip True". `which` is pydantic's `include` or `exclude`."""
    keys = recipe.model_dump(mode="json", exclude_none=True, **which)
    return ", ".join(f"{key} {value}".replace("'", "") for key, value in keys.items())


def duration(seconds: float) -> str:
    for unit, length in (("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.1f} {unit}"
    return f"{seconds:.0f} seconds"
