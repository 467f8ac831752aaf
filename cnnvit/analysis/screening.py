"""The rules of a screen: who is ruled out, who is dropped, and who goes on as a finalist."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd

from cnnvit.analysis.selection import broken_limits
from cnnvit.metrics import Array, balanced_top1, balancing
from cnnvit.records.formats import Cost
from cnnvit.study.finalists import SCREENED_LIMITS, needs_timing
from cnnvit.study.schema import SMALL_MIB, Selection, Study

FIRST_IMAGES, FIRST_A_CLASS, GROWTH = 160, 8, 2.5
HOPELESS_ERRORS, HOPELESS_GAP = 1.5, 0.02  # behind the leader by both
CONTENDER_GAP = 0.01  # behind the leader: a model further back is not worth the time of tuning
NOTHING_TO_GAIN = 0.99  # a frozen model this good leaves too few mistakes to show a better one
SEED_GAP = 0.005  # about how far a second seed moves a mean
# A model is measured in PyTorch, on this machine. Elsewhere it may be this much faster.
ELSEWHERE = 4
# How much smaller and faster an int8 file is expected to be. The choice goes by the real file.
INT8_SMALLER, INT8_FASTER = 3.6, 2.5


@dataclass(frozen=True)
class Admission:
    """How the models stand to the study's limits."""

    as_it_is: list[str]
    as_int8: list[str]
    ruled_out: dict[str, str]  # with the reason
    small: list[str]  # of those that are within the limits as they are

    @property
    def eligible(self) -> list[str]:
        return [*self.as_it_is, *self.as_int8]

    @property
    def contests(self) -> list[list[str]]:
        """Each of these groups gives a finalist, since an int8 file may turn out to fail."""
        return [group for group in (self.eligible, self.as_it_is, self.small) if group]


def admit(study: Study, costs: Mapping[str, Cost]) -> Admission:
    rule = study.selection
    limits = Selection(**rule.model_dump(include=SCREENED_LIMITS))
    found = Admission([], [], {}, [])
    for arch, cost in costs.items():
        figures = cost.figures
        if rule.runtime == "int8":
            figures["file_mib"] /= 4
        if rule.runtime != "eager" or rule.hardware:
            figures["latency_ms"] /= ELSEWHERE
        broken = broken_limits(figures, limits)
        in_int8 = figures | {"file_mib": figures["file_mib"] / INT8_SMALLER}
        in_int8["latency_ms"] /= INT8_FASTER
        if not broken:
            found.as_it_is.append(arch)
        elif needs_timing(study) or broken_limits(in_int8, limits):  # that has its own runtime
            found.ruled_out[arch] = "; ".join(broken)
        else:
            found.as_int8.append(arch)
        if not broken and figures["file_mib"] <= SMALL_MIB:
            found.small.append(arch)
    return found


def may_teach(study: Study, admission: Admission) -> list[str]:
    """The pretrained models that break a limit. A quick study teaches none."""
    if study.screen and study.screen.quick:
        return []
    return [arch for arch in admission.ruled_out if study.models[arch].weights]


def rounds(images: int, classes: int) -> list[int]:
    """How many images each round of the screen has. The last has them all."""
    counts = [max(FIRST_IMAGES, FIRST_A_CLASS * classes)]
    while 1.5 * counts[-1] < images:
        counts.append(round(GROWTH * counts[-1]))
    return [*counts[:-1], images]


def in_turns(labels: Array) -> Array:
    """The rows in an order in which the classes take turns, so that the first are a fair trial."""
    turn = pd.Series(labels).groupby(labels).cumcount()
    return np.argsort(turn.to_numpy(), kind="stable")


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


def survivors(
    correct: Mapping[str, Array],
    labels: Array,
    contests: list[list[str]],
    finalists: int,
    is_first: bool,
) -> set[str]:
    """After a round, the best few of each contest, less those that are hopeless in it.

    The first round is too small to leave only one, or to tell the best from the next.
    """
    most = 2 * finalists if is_first else finalists
    left: set[str] = set()
    for place, contest in enumerate(contests):
        own = {arch: correct[arch] for arch in contest if arch in correct}
        if not own:
            continue
        behind = hopeless(own, labels, kept=finalists if is_first and place == 0 else 1)
        ranked = sorted(own, key=lambda arch: -balanced_top1(labels, own[arch]))
        left |= set(ranked[: max(2, most)]) - behind.keys()
    return left


def winners(merits: Mapping[str, float], contests: list[list[str]]) -> list[str]:
    """Each contest's best, and of equals the first."""
    fields = ([arch for arch in contest if arch in merits] for contest in contests)
    return list(dict.fromkeys(max(field, key=merits.__getitem__) for field in fields if field))


def worth_tuning(merits: Mapping[str, float], eligible: Collection[str], most: int) -> list[str]:
    """The best model and those close behind it."""
    ranked = sorted((arch for arch in eligible if arch in merits), key=lambda arch: -merits[arch])
    best = merits[ranked[0]]
    if best >= NOTHING_TO_GAIN:
        return []
    return [arch for arch in ranked if best - merits[arch] <= CONTENDER_GAP][:most]


def is_close(means: Mapping[str, float], seeded: set[str], seeds: int) -> bool:
    """Whether another seed could change which fine-tuned model wins.

    One that only draws level with a frozen model is not worth more time.
    """
    best = max(means, key=means.__getitem__)
    rivals = [means[arch] for arch in seeded - {best}]
    return best in seeded and means[best] - max(rivals, default=-1) < SEED_GAP / seeds
