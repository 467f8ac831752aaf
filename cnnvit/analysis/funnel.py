"""The rules of a funnel: who is dropped, who is fine-tuned, and how all are then compared."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from cnnvit.analysis.intervals import Sample, balanced_sample
from cnnvit.analysis.verdict import SAME_COST, by_accuracy
from cnnvit.metrics import Array, balancing, guessing
from cnnvit.records.formats import Screening

FIRST_IMAGES, FIRST_A_CLASS, GROWTH = 160, 8, 3
HOPELESS_ERRORS, HOPELESS_GAP = 1.5, 0.02  # behind the leader by both
CONTENDER_GAP = 0.01  # behind the leader: a model further back is not worth the time of tuning
MUCH_CHEAPER = 1.5
SEED_GAP = 0.005  # about how far a second seed moves a mean
POOLED = 10  # a class's gain is drawn to the overall one as if by this many images


def rounds(images: int, classes: int) -> list[int]:
    """How many images each round of the screen has. The last has them all."""
    counts = [max(FIRST_IMAGES, FIRST_A_CLASS * classes)]
    while 1.5 * counts[-1] < images:
        counts.append(GROWTH * counts[-1])
    return [*counts[:-1], images]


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


def sample(screening: Screening, arch: str, held: Array | None = None) -> Sample:
    """Balanced accuracy over the training and validation images, by cross-validation.

    `held` is (seeds, validation images), the correctness of runs that began with this model. What
    they gain there over the frozen model is added. That pairs like with like, where one small
    validation split alone would rank the models by luck.
    """
    own, labels = screening.models[arch], np.array(screening.labels)
    cells = np.array([list(own.correct)], float)
    if held is not None:
        last, sizes = labels[-held.shape[1] :], np.bincount(labels)
        seen = np.bincount(last, minlength=len(sizes)) + POOLED
        worth = sizes[last] * (1 / seen[last] + (POOLED / seen[sizes > 0]).sum() / len(last))
        cells = np.repeat(cells, len(held), axis=0)
        cells[:, -len(last) :] += worth * (held - np.array(list(own.held), float))
    return balanced_sample(cells, labels, np.array(screening.owners) if screening.owners else None)


def costs(screening: Screening) -> pd.DataFrame:
    rows = {arch: own.cost.figures for arch, own in screening.models.items()}
    return pd.DataFrame.from_dict(rows, orient="index")


def finalists(screening: Screening, most: int) -> tuple[list[str], list[str]]:
    """The models to keep frozen (the best, and the cheapest that ties), and those to fine-tune."""
    samples = {a: sample(screening, a) for a, own in screening.models.items() if own.correct}
    ranked = sorted(samples, key=lambda arch: -samples[arch].mean)
    chance = guessing(np.array(screening.labels))
    every = costs(screening)[list(SAME_COST)]
    cheap = (MUCH_CHEAPER * every <= every.loc[ranked[0]]).any(axis=1)
    worthwhile = {arch: samples[arch] for arch in ranked if cheap[arch] or arch == ranked[0]}
    cheapest = by_accuracy(worthwhile, every, chance, {}).arch
    near = [a for a in ranked if samples[ranked[0]].mean - samples[a].mean <= CONTENDER_GAP]
    return list(dict.fromkeys([ranked[0], str(cheapest)])), near[:most]


def is_close(means: Mapping[str, float], seeded: set[str], seeds: int) -> bool:
    """Whether another seed could change which of these has the highest mean."""
    best = max(means, key=means.__getitem__)
    rivals = [means[arch] for arch in means if arch != best and seeded & {arch, best}]
    return means[best] - max(rivals, default=-1) < SEED_GAP / seeds
