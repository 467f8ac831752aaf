"""A family of differences between models, corrected together."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import combinations

from cnnvit.analysis.intervals import ALPHA, Interval, Sample, difference, holm, seeds_needed

LOWER_IS_BETTER = ("ece", "scaled_ece", "nll", "brier", "latency_ms")


@dataclass(frozen=True)
class Comparison:
    """`interval` is for `leader` minus `rival`."""

    measure: str
    leader: str
    rival: str
    means: tuple[float, float]
    interval: Interval
    holm_p: float
    seeds_needed: int | None

    @property
    def is_tie(self) -> bool:
        return self.holm_p >= ALPHA


def compare(samples: Iterable[tuple[str, dict[str, Sample]]]) -> list[Comparison]:
    """On each measure, its leader against each other model, closest first.

    The leader is known only afterwards, so Holm's correction counts every pair.
    """
    pairs = []
    for measure, by_arch in samples:
        sign = 1 if measure in LOWER_IS_BETTER else -1
        ranked = sorted(by_arch, key=lambda arch: sign * by_arch[arch].mean)
        pairs += [(measure, by_arch, a, b, a == ranked[0]) for a, b in combinations(ranked, 2)]
    intervals = [difference(by_arch[a], by_arch[b]) for _, by_arch, a, b, _ in pairs]
    adjusted = holm([interval.p_value for interval in intervals])
    level = ALPHA / max(1, int((adjusted >= ALPHA).sum()))  # what the first open one has to pass
    found = []
    for (measure, by_arch, a, b, shown), interval, p in zip(
        pairs, intervals, adjusted, strict=True
    ):
        if shown:
            first, second = by_arch[a], by_arch[b]
            needed = seeds_needed(first, second, level) if p >= ALPHA else None
            found.append(Comparison(measure, a, b, (first.mean, second.mean), interval, p, needed))
    return found
