"""Which model to use, and how sure that is. Whatever names a model reads it from a `Verdict`."""

from dataclasses import dataclass, field
from typing import Literal

import pandas as pd

from cnnvit.analysis.comparisons import Comparison, compare
from cnnvit.analysis.intervals import Sample
from cnnvit.analysis.selection import Choice

# Few images or seeds cannot separate anything, so a tie alone must not give accuracy away.
MOST_GIVEN_UP = 0.05
MOST_OF_LEAD = 0.2  # of the leader's lead over guessing
# The costs in the order in which they decide, and up to what ratio two count as the same.
SAME_COST = {"latency_ms": 1.2, "macs": 1.05, "params": 1.05}


@dataclass(frozen=True)
class Verdict:
    measure: Literal["score", "balanced"]  # what ranked the models
    excluded: dict[str, list[str]]  # each ineligible model's reasons
    arch: str | None = None  # None if no model can be recommended
    tied: list[str] = field(default_factory=list)  # best first, `arch` included; empty if no tie
    comparisons: list[Comparison] = field(default_factory=list)  # the leader against each other
    cheapest_in: list[str] = field(default_factory=list)  # the costs that decided a tie, in turn

    @property
    def unproven(self) -> list[Comparison]:
        """Against models that are too far behind for a tie, but may be as good."""
        return [c for c in self.comparisons if c.is_tie and c.rival not in self.tied]

    @property
    def certainty(self) -> Literal["none", "tie", "unproven", "clear", "alone"]:
        if self.arch is None:
            return "none"
        if self.tied:
            return "tie"
        return "unproven" if self.unproven else "clear" if self.comparisons else "alone"


def by_score(choice: Choice, comparisons: list[Comparison], noisy: bool) -> Verdict:
    """The highest score is taken, in a tie too: it has weighed the costs already.

    A lead that is owed to `noisy` timings alone is a tie, whatever its interval.
    """
    if not comparisons:
        return Verdict("score", choice.excluded, next(iter(choice.ranking), None))
    leader, doubted = comparisons[0].leader, ["latency"] * noisy
    sure = choice.components.drop(columns=doubted, errors="ignore").sum(axis=1)
    rivals = [c.rival for c in comparisons if c.is_tie or (noisy and sure[c.rival] >= sure[leader])]
    return Verdict(
        "score", choice.excluded, leader, [leader, *rivals] if rivals else [], comparisons
    )


def by_accuracy(
    samples: dict[str, Sample], costs: pd.DataFrame, chance: float, excluded: dict[str, list[str]]
) -> Verdict:
    """The most accurate, or the cheapest of those that tie with it.

    `samples` has each contender's balanced accuracy, and `costs` the columns that can be trusted.
    """
    if not (comparisons := compare([("balanced", samples)])):
        return Verdict("balanced", excluded, next(iter(samples), None))
    leader, best = comparisons[0].leader, comparisons[0].means[0]
    most = min(MOST_GIVEN_UP, MOST_OF_LEAD * max(0, best - chance))
    rivals = [c.rival for c in comparisons if c.is_tie and c.interval.estimate <= most + 1e-9]
    left = [leader, *rivals]
    decided: list[str] = []
    for cost in filter(costs.__contains__, SAME_COST):
        own = costs.loc[left, cost]
        if len(cheap := list(own.index[own <= SAME_COST[cost] * own.min()])) < len(left):
            left, decided = cheap, [*decided, cost]
    tied = [leader, *rivals] if rivals else []
    return Verdict("balanced", excluded, left[0], tied, comparisons, decided)
