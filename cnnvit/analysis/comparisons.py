"""What is measured, and differences in it that are corrected together."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import combinations

import numpy as np
import pandas as pd

from cnnvit.analysis.intervals import ALPHA, Interval, Sample, difference, holm, seeds_needed


@dataclass(frozen=True)
class Measure:
    """How a figure is named and written."""

    name: str
    digits: int
    scale: int = 1
    unit: str = ""
    most: float = np.inf  # that one model can have

    @property
    def title(self) -> str:
        name = self.name[0].upper() + self.name[1:]
        return f"{name} ({self.unit.strip()})" if self.unit else name

    @property
    def gap_title(self) -> str:
        return self.title.replace("%", "points")

    def value(self, figure: float) -> str:
        return f"{self.scale * figure:.{self.digits}f}".replace("-", "−") + self.unit

    def gap(self, interval: Interval) -> str:
        """As in "5.34 points (95% interval 4.10 to 6.58)"."""
        low, high = (self.value(x).removesuffix(self.unit) for x in (interval.low, interval.high))
        size = self.value(interval.estimate).replace("%", " points")
        return f"{size} (95% interval {low} to {high})"

    def columns(self, interval: Interval, title: str) -> dict[str, float]:
        """An interval as three cells of a table's row."""
        ends = {title: interval.estimate, "Low": interval.low, "High": interval.high}
        return {column: self.scale * end for column, end in ends.items()}


MEASURES = {
    "top1": Measure("top-1", 2, 100, "%", most=1),
    "clean": Measure("clean top-1", 2, 100, "%", most=1),
    "top5": Measure("top-5", 2, 100, "%", most=1),
    "balanced": Measure("balanced top-1", 2, 100, "%", most=1),
    "passed": Measure("normal images passed", 2, 100, "%", most=1),
    "noise": Measure("noisy top-1", 2, 100, "%", most=1),
    "corruption": Measure("mean corruption top-1", 2, 100, "%", most=1),
    "ece": Measure("ECE", 4, most=1),
    "scaled_ece": Measure("ECE after scaling", 4, most=1),
    "nll": Measure("NLL", 4),
    "brier": Measure("Brier score", 4, most=2),
    "latency_ms": Measure("latency", 2, 1, " ms"),
    "score": Measure("score", 4),
    "latency_part": Measure("latency's part of the score", 4),
    "other_parts": Measure("the score without latency", 4),
    "latency_ratio": Measure("latency", 2),
    "classes_at_zero": Measure("classes never right under noise", 1),
    "best_epoch": Measure("selected epoch", 1),
}
LOWER_IS_BETTER = ("ece", "scaled_ece", "nll", "brier", "latency_ms")
COLUMNS = [
    *("Measure", "Leader", "Rival", "Gap", "Low", "High"),
    *("Holm p", "Verdict", "Seeds to settle"),
]


@dataclass(frozen=True)
class Difference:
    """`interval` is for `leader` minus `rival`."""

    measure: str
    leader: str
    rival: str
    means: tuple[float, float]
    interval: Interval
    holm_p: float
    seeds_needed: int | None
    is_best: bool  # whether the leader also leads all the others
    is_noisy: bool = False  # whether it rests on timings that cannot be trusted

    @property
    def is_tie(self) -> bool:
        return self.holm_p >= ALPHA or self.is_noisy


def differences(samples: Mapping[str, Mapping[str, Sample]]) -> list[Difference]:
    """Every pair of models on each measure, the best against the runner-up first.

    The best is known only afterwards, so Holm's correction counts every pair. In a draw the
    earlier model leads.
    """
    pairs = []
    for measure, by_arch in samples.items():
        sign = 1 if measure in LOWER_IS_BETTER else -1
        ranked = sorted(by_arch, key=lambda arch: round(sign * by_arch[arch].mean, 12))
        pairs += [(measure, a, b, a == ranked[0]) for a, b in combinations(ranked, 2)]
    intervals = [difference(samples[measure][a], samples[measure][b]) for measure, a, b, _ in pairs]
    adjusted = holm([interval.p_value for interval in intervals])
    level = ALPHA / max(1, int((adjusted >= ALPHA).sum()))  # what the first open one has to pass

    found = []
    for (measure, a, b, is_best), interval, p in zip(pairs, intervals, adjusted, strict=True):
        first, second = samples[measure][a], samples[measure][b]
        needed = seeds_needed(first, second, level) if is_best and p >= ALPHA else None
        means = first.mean, second.mean
        found.append(Difference(measure, a, b, means, interval, p, needed, is_best))
    return found


def differences_table(found: list[Difference], label: Callable[[str], str] = str) -> pd.DataFrame:
    """A row for each difference. Gap is the leader's figure minus the rival's."""
    rows = [
        {
            "Measure": MEASURES[each.measure].gap_title,
            "Leader": label(each.leader),
            "Rival": label(each.rival),
            **MEASURES[each.measure].columns(each.interval, "Gap"),
            "Holm p": each.holm_p,
            "Verdict": "tie" if each.is_tie else "holds",
            "Seeds to settle": float(each.seeds_needed or "nan"),
        }
        for each in found
    ]
    return pd.DataFrame(rows, columns=COLUMNS)
