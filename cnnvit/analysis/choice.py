"""Which model to use, and how sure that is. Whatever names a model has it from `choose`."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import pandas as pd

from cnnvit import metrics
from cnnvit.analysis.comparisons import Difference, differences
from cnnvit.analysis.criteria import (
    balanced_on,
    criteria_by_run,
    is_above_chance,
    sample,
    score_sample,
)
from cnnvit.analysis.inspection import keeps_promise, pass_sample
from cnnvit.analysis.intervals import Sample
from cnnvit.analysis.runs import StudyRuns
from cnnvit.analysis.selection import COLUMN, broken_limits, utilities
from cnnvit.records.timings import noise
from cnnvit.study.schema import SMALL_MIB

# Few images or seeds cannot separate anything, so a tie alone must not give accuracy away.
MOST_GIVEN_UP = 0.05
MOST_OF_LEAD = 0.2  # of the leader's lead over guessing
# The costs in the order in which they decide, and up to what ratio two count as the same.
SAME_COST = {"latency_ms": 1.2, "macs": 1.05, "params": 1.05}
GUESSING = "it is not shown to do better than guessing"


@dataclass(frozen=True)
class Outcome:
    """Of one ranking, by the score or by balanced accuracy."""

    arch: str | None = None  # None if no model can be recommended
    tied: list[str] = field(default_factory=list)  # best first, `arch` included; empty if no tie
    leads: list[Difference] = field(default_factory=list)  # the leader against each other
    cheapest: str | None = None  # of those that tie in accuracy
    cheapest_by: list[str] = field(default_factory=list)  # the costs that made it so, in turn

    @property
    def unproven(self) -> list[Difference]:
        """Against models that are too far behind for a tie, but may be as good."""
        return [lead for lead in self.leads if lead.is_tie and lead.rival not in self.tied]


@dataclass(frozen=True)
class Choice:
    runs: StudyRuns
    criteria: pd.DataFrame  # a row for each arch: means over seeds, `above_chance` and `available`
    excluded: dict[str, list[str]]  # each ineligible model's reasons
    utilities: pd.DataFrame  # of the eligible models, for each criterion that has a weight
    differences: list[Difference]  # every pair on every measure, corrected together
    tiers: dict[str, "Choice"]  # empty unless there are several
    outcome: Outcome

    @property
    def arch(self) -> str | None:
        return self.outcome.arch

    @property
    def small(self) -> str | None:
        """After a screen, the most accurate eligible model with a small file, unless the chosen
        one has such a file itself."""
        if not (self.arch and self.runs.study.candidates and "file_mib" in self.criteria):
            return None
        eligible = self.criteria.drop(index=list(self.excluded))
        small = eligible[eligible["file_mib"] <= SMALL_MIB]
        if small.empty or self.arch in small.index:
            return None
        merits = [column for column in ("passed", "balanced") if column in small]
        return str(small.nlargest(1, merits).index[0])

    @property
    def weights(self) -> dict[str, float]:
        return {name: getattr(self.runs.study.selection.weights, name) for name in self.utilities}

    @property
    def parts(self) -> pd.DataFrame:
        """What each criterion adds to each eligible model's score."""
        return self.utilities * pd.Series(self.weights, dtype=float)


def choose(runs: StudyRuns) -> Choice:
    """Applies the study's limits, and then ranks by its weights or else by balanced accuracy.

    With a normal class, the share of its images that pass takes the place of accuracy.
    """
    rule = runs.study.selection
    unavailable = runs.unavailable()
    criteria = criteria_by_run(runs).groupby(level=0, sort=False).mean()
    criteria["above_chance"] = [is_above_chance(runs, a, runs.variant(a)) for a in runs.archs]
    criteria["available"] = [arch not in unavailable for arch in runs.archs]

    excluded = {}
    for arch, model in criteria.to_dict("index").items():
        if arch in unavailable:
            excluded[arch] = [unavailable[arch]]
        elif not model["above_chance"]:
            excluded[arch] = [GUESSING]
        elif broken_limits(model, rule):
            excluded[arch] = broken_limits(model, rule)

    # A criterion that was not measured is left out, and the other weights are not rescaled.
    weights = {name: w for name, w in rule.weights.used.items() if COLUMN[name] in criteria}
    values = utilities(criteria.drop(index=list(excluded)), rule.reference)[list(weights)]
    scores = {}
    if runs.is_weighted:
        scores = {arch: score_sample(runs, arch, row, weights) for arch, row in values.iterrows()}

    tiers = {}
    if len(runs.study.tiers) > 1:
        tiers = {str(name): choose(runs.among(own)) for name, own in runs.study.tiers.items()}
    found = _all_differences(runs, criteria, scores)
    if is_noisy(runs):
        found = _doubting_latency(found, values * pd.Series(weights, dtype=float))
    choice = Choice(runs, criteria, excluded, values, found, tiers, Outcome())
    return replace(choice, outcome=_by_score(choice) if runs.is_weighted else _by_accuracy(choice))


def is_noisy(runs: StudyRuns) -> bool:
    return bool(runs.timed and noise(runs.timed))


def _all_differences(
    runs: StudyRuns, criteria: pd.DataFrame, scores: dict[str, Sample]
) -> list[Difference]:
    """On test images, but for the score, which is on the selection's split."""
    ece = "scaled_ece" if runs.is_scaled else "ece"
    measures = ["clean", "balanced", "noise", "corruption", ece, "nll", "brier"]
    if not runs.majority_share:
        measures.remove("balanced")
    if not runs.has_noise:
        measures.remove("noise")
    if not runs.corruptions():
        measures.remove("corruption")
    samples = {name: {arch: sample(runs, name, arch) for arch in runs.archs} for name in measures}
    for arch in criteria.index[~criteria["above_chance"]]:
        del samples[ece][arch]  # whoever knows nothing is easily well calibrated
    if len(runs.study.seeds) > 1:  # one seed has no spread to judge a latency by
        samples["latency_ms"] = {arch: sample(runs, "latency_ms", arch) for arch in runs.timed}
    return differences(samples | {"score": scores})


def _doubting_latency(found: list[Difference], parts: pd.DataFrame) -> list[Difference]:
    """Noisy timings settle no gap in latency, and no lead in the score that is owed to them."""
    rest = parts.drop(columns="latency", errors="ignore").sum(axis=1)
    doubted = []
    for each in found:
        is_owed = each.measure == "score" and rest[each.rival] >= rest[each.leader]
        doubted.append(replace(each, is_noisy=bool(is_owed) or each.measure == "latency_ms"))
    return doubted


def _by_score(choice: Choice) -> Outcome:
    """The highest score is taken, in a tie too: it has weighed the costs already."""
    leads = [each for each in choice.differences if each.measure == "score" and each.is_best]
    if not leads:
        return Outcome(next(iter(choice.utilities.index), None))
    leader = leads[0].leader
    rivals = [lead.rival for lead in leads if lead.is_tie]
    return Outcome(leader, [leader, *rivals] if rivals else [], leads)


def _by_accuracy(choice: Choice) -> Outcome:
    runs, rule = choice.runs, choice.runs.study.selection
    contenders = [arch for arch in runs.archs if arch not in choice.excluded]
    scored_tiers = [tier for tier in choice.tiers.values() if tier.runs.is_weighted]
    for tier in scored_tiers:  # only its own choice goes on
        contenders = [a for a in contenders if a == tier.arch or a not in tier.runs.archs]

    if rule.normal is None:
        measure = "balanced"
        samples = {a: balanced_on(runs, a, rule.split, runs.variant(a)) for a in contenders}
    else:
        measure = "passed"
        contenders = [arch for arch in contenders if keeps_promise(runs, arch)] or contenders
        # Several may pass every normal image, and then the more accurate one leads.
        contenders.sort(key=lambda arch: -choice.criteria["balanced"][arch])
        samples = {arch: pass_sample(runs, arch, rule.split) for arch in contenders}
    costs = choice.criteria.drop(columns="latency_ms") if is_noisy(runs) else choice.criteria
    outcome = rank_by_accuracy(samples, costs, by_guessing(runs), measure)
    if rule.ties == "most-accurate" and outcome.leads:
        outcome = replace(outcome, arch=outcome.leads[0].leader)

    # Winning across the tiers does not settle a tie within one.
    within = [a for tier in scored_tiers if tier.arch == outcome.arch for a in tier.outcome.tied]
    return replace(outcome, tied=list(dict.fromkeys([*outcome.tied, *within])))


def by_guessing(runs: StudyRuns) -> float:
    """What answers that ignore the image would get, in the measure that ranks the models."""
    rule = runs.study.selection
    if rule.normal is not None:
        return rule.max_miss
    return metrics.guessing(runs.labels[rule.split, "clean"])


def rank_by_accuracy(
    samples: Mapping[str, Sample], costs: pd.DataFrame, chance: float, measure: str = "balanced"
) -> Outcome:
    """Takes the cheapest of the models that tie with the most accurate.

    `samples` has each one's `measure`, and `costs` a row for each.
    """
    leads = [each for each in differences({measure: samples}) if each.is_best]
    if not leads:
        return Outcome(next(iter(samples), None))
    leader, best = leads[0].leader, leads[0].means[0]
    most = min(MOST_GIVEN_UP, MOST_OF_LEAD * max(0, best - chance)) + 1e-9
    rivals = [lead.rival for lead in leads if lead.is_tie and lead.interval.estimate <= most]

    left, decided = [leader, *rivals], []
    for cost, ratio in SAME_COST.items():
        if cost in costs:
            own = costs.loc[left, cost]
            cheap = list(own.index[own <= ratio * own.min()])
            if len(cheap) < len(left):
                left = cheap
                decided.append(cost)
    return Outcome(left[0], [leader, *rivals] if rivals else [], leads, left[0], decided)
