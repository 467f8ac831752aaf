"""Holds stored runs against today's code, before they are reused, evaluated, timed or exported.

As a script, it does so for the pipeline, which never imports torch.
"""

import pickle
import shutil
import sys

from cnnvit.data.dataset import is_cached, open_dataset
from cnnvit.errors import Refusal
from cnnvit.evaluation.scorer import load_model
from cnnvit.records.copies import copy_as
from cnnvit.records.formats import Code
from cnnvit.records.provenance import disagreements, is_trusted, now
from cnnvit.records.run import WEIGHTS, Run
from cnnvit.records.store import Store
from cnnvit.records.verify import Outdated, verify
from cnnvit.study.identity import Job
from cnnvit.study.values import LIBRARIES
from cnnvit.training.attempt import other_terms
from cnnvit.training.probes import describe_job


class Review:
    """It probes each model once, so it must not outlive the command that made it."""

    def __init__(self) -> None:
        self._today: dict[str, Code] = {}

    def _changed(self, job: Job, train_images: int, then: Code) -> list[str]:
        key = job.with_seed(0).spec.id  # no probe depends on the seed
        if key not in self._today:
            self._today[key] = describe_job(job, train_images)
        return disagreements(then, self._today[key], same_model=True)

    def reasons(self, job: Job, run: Run, reuse: bool) -> list[str]:
        """Why today's code would not make this run.

        Unless it is to be reused, only its network counts: its scores stay those of its own split.
        """
        recipe, done = job.spec.recipe, run.completion() if run.is_complete else None
        if not (attempts := run.last_attempts()):
            return []
        code, count = attempts[0].code, done.data.counts["train"] if done else 0
        if reuse and is_cached(job.dataset.digest, recipe):
            dataset = open_dataset(job.dataset, recipe)
            if found := other_terms(dataset, code, done.data.split_digest if done else None):
                return found
            count = len(dataset.splits["train"])
        # How a library's model was started and trained does not change its network.
        is_probed = reuse or not (job.spec.weights or job.spec.model.startswith(LIBRARIES))
        if count and is_probed and not is_trusted(code, job.spec):
            found = self._changed(job, count, code)
            if found:
                return found
        try:
            if done and done.outputs and (run / WEIGHTS).exists():
                load_model(job, run)
        except Outdated as error:
            return error.reasons[job.title]
        return []


def check(runs: list[tuple[Job, Run]], reuse: bool = False) -> None:
    review = Review()
    for job, run in runs:
        if run.is_complete:
            verify(run, job.spec)
    if found := {job.title: why for job, run in runs if (why := review.reasons(job, run, reuse))}:
        raise Outdated(found)


def adopt(store: Store, jobs: list[Job]) -> list[str]:
    """A model's own file is part of a run's id. After an edit that changes no behaviour, this
    copies the earlier runs to their new ids."""
    review, told = Review(), []
    for job in jobs:
        for earlier, run in store.before_edit(job):
            if not review.reasons(earlier, run, reuse=True):
                copy_as(run, store.own(job).folder, job.spec)
                told.append(f"{job.title} is kept: its file was edited, and behaves as before.")
                break
    return told


def settle(store: Store, jobs: list[Job], retrain: bool) -> list[str]:
    """Leaves only runs that may be reused, or refuses. Returns what to tell the user."""
    runs, told = store.stored(jobs, use_published=not retrain), []
    if not retrain:
        check(runs, reuse=True)
    review = Review()
    for job, run in runs if retrain else ():
        if why := review.reasons(job, run, reuse=True):
            aside = store.folder / "outdated" / now().replace(":", "") / run.folder.name
            aside.parent.mkdir(parents=True, exist_ok=True)
            shutil.move(run.folder, aside)
            told.append(f"{job.title} has moved to {aside}: {'; '.join(why)}.")
    return told + adopt(store, jobs)


if __name__ == "__main__":
    answer, sys.stdout = sys.stdout.buffer, sys.stderr  # a user's model may print
    try:
        pickle.dump((settle(*pickle.load(sys.stdin.buffer)), None), answer)
    except (Refusal, OSError) as error:
        pickle.dump(([], str(error)), answer)
