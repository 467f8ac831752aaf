"""A study's search: its trials, and which of them win."""

from collections.abc import Mapping, Sequence
from typing import Any

from cnnvit.study.datasets import DataName
from cnnvit.study.identity import Job, plan_job
from cnnvit.study.recipe import merit
from cnnvit.study.schema import Study

History = Sequence[Mapping[Any, float]]  # a row an epoch


def plan_trials(study: Study, arch: str, dataset: DataName) -> list[Job]:
    """All with the first seed, so that the winner is also the study's first run."""
    numbers = range(1, len(study.trials) + 1)
    return [plan_job(study, arch, study.seeds[0], dataset, trial) for trial in numbers]


def best_accuracy(history: History) -> float:
    """On validation images, at the epoch that was kept."""
    return max(map(merit, history))[0]


def best_trials(trials: list[Job], histories: Mapping[str, History]) -> list[Job]:
    """The most accurate for each model and data set, among those whose id has a history.

    A tie keeps the earlier one.
    """
    rivals: dict[tuple[str, str], list[Job]] = {}
    for trial in trials:
        if trial.spec.id in histories:
            rivals.setdefault((trial.arch, trial.dataset.name), []).append(trial)
    return [
        max(own, key=lambda trial: best_accuracy(histories[trial.spec.id]))
        for own in rivals.values()
    ]
