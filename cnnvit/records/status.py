"""Where a study's runs stand, and how long the rest will take."""

from dataclasses import dataclass
from datetime import timedelta
from heapq import heapreplace

from cnnvit.records.formats import Progress
from cnnvit.records.run import CHECKPOINT
from cnnvit.records.store import Store
from cnnvit.study.identity import Job


@dataclass(frozen=True)
class Standing:
    job: Job
    state: str  # done, published, running, interrupted or missing
    share: float
    seconds_left: float | None  # None until some run of its tier has shown its speed
    borrowed: bool = False  # whether that speed is another model's, or on other data


def clock(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


def restart_notice(job: Job) -> str:
    return f"{job.title} has lost its {CHECKPOINT}, so it trains from the start."


def standings(store: Store, jobs: list[Job], use_published: bool = True) -> list[Standing]:
    seen = [(job, progress) for job in jobs if (progress := store.own(job).progress())]
    rows = []
    for job in jobs:
        run = store.own(job)
        progress, busy = run.progress(), run.is_busy
        if run.is_complete:
            rows.append(Standing(job, "done", 1, 0))
        elif use_published and not busy and store.published(job):
            rows.append(Standing(job, "published", 1, 0))
        elif progress:
            state = "running" if busy else "interrupted"
            share = progress.step / progress.steps
            if not busy:  # the unfinished epoch will be repeated
                epochs = job.spec.recipe.epochs
                saved = progress.step * epochs // progress.steps
                share = saved / epochs if (run / CHECKPOINT).exists() else 0
            rows.append(Standing(job, state, share, (1 - share) * _whole(progress)))
        else:
            state = "interrupted" if (run / CHECKPOINT).exists() else "missing"
            rows.append(Standing(job, "running" if busy else state, 0, *_guess(job, seen)))
    return rows


def _whole(progress: Progress) -> float:
    return progress.steps * progress.seconds_per_step


def _guess(job: Job, seen: list[tuple[Job, Progress]]) -> tuple[float | None, bool]:
    """A run takes as long as the same model's other seeds, or failing that, its tier's runs."""
    models = job.study.models
    alike = [p for other, p in seen if (other.arch, other.dataset) == (job.arch, job.dataset)]
    known = alike or [p for other, p in seen if models[other.arch].tier == models[job.arch].tier]
    return (sum(map(_whole, known)) / len(known), not alike) if known else (None, False)


def seconds_left(rows: list[Standing], at_once: int) -> float | None:
    """Training time until the last run ends, when each starts as soon as a place is free."""
    ends = [0.0] * max(at_once, 1)
    for row in sorted(rows, key=lambda row: (row.state != "running", row.job.seed)):
        if row.seconds_left is None:
            return None
        heapreplace(ends, ends[0] + row.seconds_left)
    return max(ends)
