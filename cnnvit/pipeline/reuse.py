"""Keeps what is stored in step with today's code, and with the data as it is now."""

import pickle
import subprocess
import sys
from pathlib import Path

from cnnvit.errors import Refusal
from cnnvit.records.provenance import is_trusted
from cnnvit.records.store import Store
from cnnvit.study.datasets import BUILT_IN, NAMES
from cnnvit.study.identity import Job
from cnnvit.study.schema import Study


def review_runs(store: Store, jobs: list[Job], retrain: bool) -> list[str]:
    """`evaluation.review.settle` in a process of its own, unless nothing can have changed."""
    doubtful = any(
        job.dataset.name not in BUILT_IN
        or not all(is_trusted(attempt.code, job.spec) for attempt in run.last_attempts())
        for job, run in store.stored(jobs, use_published=not retrain)
    )
    if not (doubtful or any(map(store.before_edit, jobs))):
        return []
    words = [sys.executable, "-P", "-m", "cnnvit.evaluation.review"]
    task = pickle.dumps((store, jobs, retrain))
    done = subprocess.run(words, input=task, capture_output=True, check=False)
    if done.returncode:
        told = done.stderr.decode(errors="replace")[-1000:]
        raise Refusal(f"The stored runs could not be checked against today's code:\n{told}")
    told, refusal = pickle.loads(done.stdout)
    if refusal:
        raise Refusal(refusal)
    return told


def follow_data(study: Study, store: Store) -> list[str]:
    """Takes new names from data that is still where the study last ran on it.

    Returns what to tell the user.
    """
    if not (binding := store.binding(study)):
        return []
    datasets, told = list(binding.datasets), []
    # Where the sources were not written down, the study's own may be the same images.
    for place, (then, source) in enumerate(
        zip(binding.datasets, binding.sources or study.data, strict=False)
    ):
        if then.name in NAMES or not Path(source).exists():
            continue
        from cnnvit.data.cache import prepare  # slow, and built-in data does without

        try:
            now = prepare(source, study.recipe.image_size, skip_broken=True)
        except Refusal:  # the records do without it
            continue
        changed = f"{source} has changed since {study.name} ran on it"
        if now.digest == then.digest:
            datasets[place] = now.model_copy(update={"name": then.name})
        elif gone := sorted(set(then.class_names) - set(now.class_names)):
            raise Refusal(
                f"{changed}, and no longer has the class {gone[0]!r}. `cnnvit run` trains on it as "
                "it is now, and keeps the earlier runs."
            )
        elif binding.sources:
            told.append(f"{changed}. These runs are of the earlier images; `cnnvit run` follows.")
    if datasets != list(binding.datasets):
        store.rebind(study, binding.model_copy(update={"datasets": tuple(datasets)}))
    return told
