"""Holds stored runs against today's code, before they are reused, evaluated, timed or exported."""

from cnnvit.data.dataset import is_cached, open_dataset
from cnnvit.evaluation.scorer import load_model
from cnnvit.records.formats import Code
from cnnvit.records.provenance import disagreements, is_trusted
from cnnvit.records.run import WEIGHTS, RunFolder
from cnnvit.records.verify import Outdated, verify
from cnnvit.study.identity import Job
from cnnvit.study.values import LIBRARIES
from cnnvit.training.attempt import other_terms
from cnnvit.training.probes import describe_job


class Review:
    """It probes each model once, so it must not outlive the command that made it."""

    def __init__(self) -> None:
        self._today: dict[str, Code] = {}

    def reasons(self, job: Job, run: RunFolder, reuse: bool) -> list[str]:
        """Why today's code would not make this run.

        Unless it is to be reused, only its network counts: its scores stay those of its own split.
        """
        attempts = run.last_attempts()
        if not attempts:
            return []
        code = attempts[0].code
        done = run.completion() if run.is_complete else None
        train_images = done.data.counts["train"] if done else 0
        if reuse and is_cached(job.dataset.digest, job.spec.recipe):
            dataset = open_dataset(job.dataset, job.spec.recipe)
            found = other_terms(dataset, code, done.data.split_digest if done else None)
            if found:
                return found
            train_images = len(dataset["train"])
        # Without the number of images, an unfinished run is checked when it resumes.
        if train_images and not is_trusted(code, job.spec):
            found = self._changes(job, train_images, code, reuse)
            if found:
                return found
        try:
            if done and done.outputs and (run / WEIGHTS).exists():
                load_model(job, run)
        except Outdated as error:
            return error.reasons[job.title]
        return []

    def _changes(self, job: Job, train_images: int, then: Code, reuse: bool) -> list[str]:
        if not reuse and (job.spec.weights or job.spec.model.startswith(LIBRARIES)):
            return []  # its stored logits show a changed network
        key = job.with_seed(0).spec.id  # no probe depends on the seed
        if key not in self._today:
            self._today[key] = describe_job(job, train_images)
        today = self._today[key]
        if not reuse:
            then, today = _of_the_network(then), _of_the_network(today)
        return disagreements(then, today, same_model=True)


def _of_the_network(code: Code) -> Code:
    """Without how epochs are validated and chosen, which cannot change weights that are stored."""
    training_losses = code.model_probe[::2]
    return code.model_copy(update={"model_probe": training_losses, "selection_probe": ""})


def check(runs: list[tuple[Job, RunFolder]], reuse: bool = False) -> None:
    review = Review()
    for job, run in runs:
        if run.is_complete:
            verify(run, job.spec)
    if found := {job.title: why for job, run in runs if (why := review.reasons(job, run, reuse))}:
        raise Outdated(found)
