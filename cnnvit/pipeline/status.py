"""Where a study's runs stand and how long the rest will take, for `cnnvit status` and `run`."""

from collections import Counter
from dataclasses import dataclass, replace

from tabulate import tabulate

from cnnvit.errors import Refusal, clock
from cnnvit.pipeline import queue
from cnnvit.records.formats import Progress
from cnnvit.records.run import CHECKPOINT
from cnnvit.records.store import Store
from cnnvit.records.verify import restart_notice
from cnnvit.study.identity import Job
from cnnvit.study.schema import Study


@dataclass(frozen=True)
class Standing:
    job: Job
    state: str  # done, published, queued, running, interrupted or missing
    share: float
    seconds_left: float | None  # None until a run of its model has shown its speed


def standings(store: Store, jobs: list[Job], use_published: bool = True) -> list[Standing]:
    """A run that has not started is taken to last as long as another of its model and data."""
    progress = [store.own(job).progress() for job in jobs]
    durations = {
        (job.arch, job.dataset.name): own.steps * own.seconds_per_step
        for job, own in zip(jobs, progress, strict=True)
        if own
    }
    rows = []
    for job, own in zip(jobs, progress, strict=True):
        state, share = _state(store, job, own, use_published)
        duration = 0 if share == 1 else durations.get((job.arch, job.dataset.name))
        rows.append(Standing(job, state, share, duration and (1 - share) * duration))
    return rows


def _state(
    store: Store, job: Job, progress: Progress | None, use_published: bool
) -> tuple[str, float]:
    run = store.own(job)
    if run.is_complete:
        return "done", 1
    if run.is_busy:
        return "running", progress.step / progress.steps if progress else 0
    if use_published and store.published(job):
        return "published", 1
    if not (run / CHECKPOINT).exists():
        return "interrupted" if progress else "missing", 0
    epochs = job.spec.recipe.epochs  # the unfinished one will be repeated
    return "interrupted", progress.step * epochs // progress.steps / epochs if progress else 0


def summary(rows: list[Standing], at_once: int) -> str:
    counts = ", ".join(f"{n} {state}" for state, n in Counter(row.state for row in rows).items())
    known = [row.seconds_left for row in rows if row.seconds_left]
    if not known:
        return counts
    left = clock(max(sum(known) / at_once, *known))
    if any(row.seconds_left is None for row in rows):
        left = f"at least {left}"
    return f"{counts}; {left} of training left, {at_once} at a time"


def describe_runs(study: Study, store: Store) -> list[str]:
    """A table of the study's runs, and then what else there is to say of them."""
    notes = []
    if store.is_searching(study):
        jobs = store.trials(study)
        notes.append("Each model's best trial then runs on the other seeds.")
    else:
        jobs = store.jobs(study)
    tickets = _tickets(store, notes)
    rows = standings(store, jobs)
    for place, row in enumerate(rows):
        if row.state in ("interrupted", "missing") and store.own(row.job).lost_checkpoint:
            notes.append(restart_notice(row.job))
        ticket = tickets.get(row.job.spec.folder_name)
        if ticket and row.state not in ("done", "running"):
            rows[place] = replace(row, state=ticket.state or row.state)
            if ticket.state != "running":
                notes.append(f"{row.job.title}: {ticket}")
    running = sum(row.state == "running" for row in rows)
    return [_table(rows), summary(rows, running or 1), *notes, *_follow_ups(study, tickets)]


def describe_follow_ups(study: Study, store: Store) -> list[str]:
    """The study's Slurm jobs that train no single run."""
    notes: list[str] = []
    return _follow_ups(study, _tickets(store, notes)) + notes


def _tickets(store: Store, notes: list[str]) -> dict[str, queue.Ticket]:
    try:
        return queue.tickets(store)
    except Refusal as error:  # the records still tell most of it
        notes.append(str(error))
        return {}


def _follow_ups(study: Study, tickets: dict[str, queue.Ticket]) -> list[str]:
    names = {queue.follow_up(study, step): words for step, words in queue.FOLLOW_UPS.items()}
    return [f"The {words}: {tickets[name]}" for name, words in names.items() if name in tickets]


def _table(rows: list[Standing]) -> str:
    cells = [("run", "id", "state", "done", "left")]
    for row in rows:
        left = clock(row.seconds_left) if row.seconds_left else ""
        cells.append((row.job.title, row.job.spec.id, row.state, f"{row.share:.0%}", left))
    return tabulate(cells, tablefmt="plain", disable_numparse=True)
