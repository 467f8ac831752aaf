"""Holds stored runs against today's code, before they are reused, evaluated, timed or exported."""

from dataclasses import replace

from cnnvit.data.dataset import is_cached, open_dataset
from cnnvit.evaluation.scorer import load_model
from cnnvit.records.formats import Code
from cnnvit.records.provenance import disagreements, is_trusted
from cnnvit.records.run import WEIGHTS, Run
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
            dataset = replace(open_dataset(job.dataset, recipe), name=job.dataset)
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
