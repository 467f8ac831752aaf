"""Settles which stored runs a study may reuse."""

from cnnvit.evaluation.review import Review, check
from cnnvit.records.copies import copy_as, set_aside
from cnnvit.records.store import Store
from cnnvit.study.identity import Job


def adopt(store: Store, jobs: list[Job]) -> list[str]:
    """After an edit of a model's file that changes no behaviour, copies its runs to their new ids.

    Returns what to tell the user.
    """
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
    runs = store.stored(jobs, use_published=not retrain)
    if not retrain:
        check(runs, reuse=True)
        return adopt(store, jobs)
    review, told = Review(), []
    for job, run in runs:
        reasons = review.reasons(job, run, reuse=True)
        if reasons:
            aside = set_aside(run, store.folder)
            told.append(f"{job.title} has moved to {aside}: {'; '.join(reasons)}.")
    return told + adopt(store, jobs)
