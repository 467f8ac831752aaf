"""What pretraining gives, where a study also trains the same network from random weights."""

from dataclasses import dataclass

from cnnvit.analysis.evidence import Evidence
from cnnvit.analysis.intervals import ALPHA, Interval, difference_interval, holm
from cnnvit.study.schema import Study


@dataclass(frozen=True)
class Gain:
    """In top-`k` accuracy: `arch`, which is pretrained, minus `twin`."""

    data: str
    arch: str
    twin: str
    k: int
    means: tuple[float, float]
    interval: Interval
    is_tie: bool


def twins(study: Study) -> dict[str, str]:
    """Each pretrained arch, and the one with the same model and arguments but no weights."""
    return {
        arch: twin
        for arch, entry in study.models.items()
        for twin, other in study.models.items()
        if entry.weights and not other.weights
        if (entry.model, entry.args) == (other.model, other.args)
    }


def pretraining_gains(every: list[Evidence]) -> list[Gain]:
    found = []
    for evidence in every:
        for pair in twins(evidence.study).items():
            for k in (k for k in (1, 5) if k < evidence.dataset.classes):
                a, b = (evidence.scores(arch, "rank") <= k for arch in pair)
                means = float(a.mean()), float(b.mean())
                found.append((evidence.dataset.name, *pair, k, means, difference_interval(a, b)))
    adjusted = holm([row[-1].p_value for row in found])
    return [Gain(*row, bool(p >= ALPHA)) for row, p in zip(found, adjusted, strict=True)]
