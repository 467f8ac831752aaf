"""The rules of a screen: who is ruled out, who is dropped, and who goes on as a finalist."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from cnnvit.analysis.selection import broken_limits
from cnnvit.metrics import Array, balancing
from cnnvit.records.formats import Cost
from cnnvit.study.finalists import SCREENED_LIMITS
from cnnvit.study.schema import Selection, Study

FIRST_IMAGES, FIRST_A_CLASS, GROWTH = 160, 8, 3
HOPELESS_ERRORS, HOPELESS_GAP = 1.5, 0.02  # behind the leader by both
CONTENDER_GAP = 0.01  # behind the leader: a model further back is not worth the time of tuning
MUCH_CHEAPER = 1.5
SEED_GAP = 0.005  # about how far a second seed moves a mean
# A model is measured in PyTorch, on this machine. Elsewhere it may be this much faster.
ELSEWHERE = 4


def ruled_out(study: Study, costs: Mapping[str, Cost]) -> dict[str, str]:
    """The models that are sure to break a limit, and how."""
    rule = study.selection
    limits = Selection(**rule.model_dump(include=SCREENED_LIMITS))
    found = {}
    for arch, cost in costs.items():
        figures = cost.figures
        if rule.runtime == "int8":
            figures["file_mib"] /= 4
        if rule.runtime != "eager" or rule.hardware:
            figures["latency_ms"] /= ELSEWHERE
        broken = broken_limits(figures, limits)
        if broken:
            found[arch] = "; ".join(broken)
    return found


def rounds(images: int, classes: int) -> list[int]:
    """How many images each round of the screen has. The last has them all."""
    counts = [max(FIRST_IMAGES, FIRST_A_CLASS * classes)]
    while 1.5 * counts[-1] < images:
        counts.append(GROWTH * counts[-1])
    return [*counts[:-1], images]


def can_be_scored(labels: Array, families: Array) -> Array:
    """A class of one image, or of one family, is never taught when it is held out."""
    taught = pd.Series(families).groupby(labels).transform("nunique").to_numpy() > 1
    return taught if taught.any() else ~taught


def hopeless(correct: Mapping[str, Array], labels: Array, kept: int) -> dict[str, float]:
    """Those to drop after a round, with their gaps to the leader. The best `kept` stay."""
    scores = {arch: own * balancing(labels) for arch, own in correct.items()}
    leader, *others = sorted(scores, key=lambda arch: -scores[arch].mean())
    gaps = {arch: scores[leader] - scores[arch] for arch in others[kept - 1 :]}
    return {
        arch: float(gap.mean())
        for arch, gap in gaps.items()
        if gap.mean() > max(HOPELESS_GAP, HOPELESS_ERRORS * gap.std() / np.sqrt(len(gap)))
    }


def pick_finalists(
    correct: Mapping[str, Array], labels: Array, costs: Mapping[str, Cost], most: int
) -> tuple[list[str], list[str]]:
    """From the last round: the models to keep frozen, and up to `most` to fine-tune.

    Beside the best, the fastest of the much cheaper ones that keep up with it is kept frozen.
    """
    accuracy = {arch: np.mean(own * balancing(labels)) for arch, own in correct.items()}
    ranked = sorted(accuracy, key=lambda arch: -accuracy[arch])
    best, behind = ranked[0], hopeless(correct, labels, kept=1)

    def is_much_cheaper(arch: str) -> bool:
        own, leader = costs[arch].figures, costs[best].figures
        return any(MUCH_CHEAPER * own[cost] <= leader[cost] for cost in own)

    cheap = [arch for arch in ranked if arch not in behind and is_much_cheaper(arch)]
    cheap.sort(key=lambda arch: costs[arch].latency_ms)
    near = [arch for arch in ranked if accuracy[best] - accuracy[arch] <= CONTENDER_GAP]
    return [best, *cheap[:1]], near[:most]


def is_close(means: Mapping[str, float], seeded: set[str], seeds: int) -> bool:
    """Whether another seed could change which of these has the highest mean."""
    best = max(means, key=means.__getitem__)
    rivals = [means[arch] for arch in means if arch != best and seeded & {arch, best}]
    return means[best] - max(rivals, default=-1) < SEED_GAP / seeds
