"""The names and units of what a report measures, and the phrases that every section shares."""

from collections.abc import Iterable
from dataclasses import dataclass

from cnnvit.analysis.intervals import Interval
from cnnvit.records.formats import TimingRecord


@dataclass(frozen=True)
class Measure:
    name: str
    digits: int
    scale: int = 1
    unit: str = ""
    gap_unit: str = ""

    def value(self, figure: float) -> str:
        return f"{self.scale * figure:.{self.digits}f}".replace("-", "−") + self.unit

    def gap(self, interval: Interval) -> str:
        """As in "5.34 points (95% interval 4.10 to 6.58)"."""
        gap, low, high = (
            self.value(end).removesuffix(self.unit)
            for end in (interval.estimate, interval.low, interval.high)
        )
        return f"{gap}{self.gap_unit} (95% interval {low} to {high})"

    @property
    def title(self) -> str:
        name = self.name[0].upper() + self.name[1:]
        return f"{name} ({self.unit.strip()})" if self.unit else name


MEASURES = {
    "clean": Measure("clean top-1", 2, 100, "%", " points"),
    "noise": Measure("noisy top-1", 2, 100, "%", " points"),
    "corruption": Measure("mean corruption top-1", 2, 100, "%", " points"),
    "ece": Measure("ECE", 4),
    "nll": Measure("NLL", 4),
    "brier": Measure("Brier score", 4),
    "latency_ms": Measure("latency", 2, 1, " ms", " ms"),
    "score": Measure("score", 4),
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


def listing(items: Iterable[object]) -> str:
    *most, last = map(str, items)
    return f"{', '.join(most)} and {last}" if most else last


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
