"""Where a study's runs stand and how long the rest will take, for `cnnvit status` and `run`."""

import json
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, replace
from heapq import heapreplace
from typing import Any

from cnnvit.errors import Refusal, clock, counted
from cnnvit.pipeline import queue
from cnnvit.records.formats import Attempt, Progress
from cnnvit.records.provenance import cores
from cnnvit.records.run import CHECKPOINT
from cnnvit.records.store import Store
from cnnvit.records.verify import restart_notice
from cnnvit.study.identity import Job
from cnnvit.study.load import with_flags
from cnnvit.study.schema import Study


@dataclass(frozen=True)
class Standing:
    job: Job
    state: str  # done, published, queued, running, interrupted or missing
    share: float
    seconds_left: float | None  # None until some run of its tier has shown its speed
    borrowed: bool = False  # whether that speed is another model's, or on other data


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


def summary(rows: list[Standing], at_once: int) -> str:
    counts = ", ".join(f"{n} {state}" for state, n in Counter(row.state for row in rows).items())
    left = seconds_left(rows, at_once)
    if left is None:
        each = " of each tier" * (len(rows[0].job.study.tiers) > 1)
        return f"{counts}; the time left is known once a run{each} has started"
    if not left:
        return counts
    told = f"{counts}; {clock(left)} of training left, {at_once} at a time"
    if borrowed := sum(row.borrowed for row in rows):
        return f"{told} (a guess for {counted(borrowed, 'run')} unlike any that has started)"
    return told


def print_status(
    study: Study, store: Store, data: str | None = None, flags: dict[str, Any] | None = None
) -> None:
    """`data` and `flags` ask what a funnel with those would take."""
    if study.screen:
        from cnnvit.pipeline.forecast import forecast, time_left
    if study.screen and (data or flags or not study.shelf):
        binding = store.binding(study)
        source = data or (binding.sources if binding and binding.sources else study.data)[0]
        return print(
            forecast(with_flags(study, flags or ({} if data else study.flags)), store, source)
        )
    if data or flags:
        raise Refusal(f"{study.name} is no funnel, so its status takes only --runs.")
    jobs, notes = store.trials(study), []
    if store.is_searching(study):
        notes.append("Each model's best trial then runs on the other seeds.")
    else:
        jobs = store.jobs(study)
    try:
        tickets = queue.tickets(store)
    except Refusal as error:  # the records still tell most of it
        tickets, notes = {}, [*notes, str(error)]
    rows = standings(store, jobs)
    for place, row in enumerate(rows):
        if row.state in ("interrupted", "missing") and store.own(row.job).lost_checkpoint:
            notes.append(restart_notice(row.job))
        ticket = tickets.get(row.job.spec.folder_name)
        if ticket and row.state not in ("done", "running"):
            if ticket.state:
                rows[place] = replace(row, state=ticket.state)
            if ticket.state != "running":
                notes.append(f"{row.job.title}: {_told(ticket)}")
    for step, words in queue.FOLLOW_UPS.items():
        if ticket := tickets.get(queue.follow_up(study, step)):
            notes.append(f"The {words}: {_told(ticket)}")
    if study.screen and (waiting := [row.job for row in rows if row.state == "missing"]):
        notes.append(time_left(waiting, store))
    if study.screen and (binding := store.binding(study)):
        flags_told = f", with {json.dumps(study.flags)}" * bool(study.flags)
        notes.append(f"This is as it last ran: on {binding.datasets[0].name}{flags_told}.")
    running = sum(row.state == "running" for row in rows)
    print(_table(rows), summary(rows, running or _at_once(store, rows)), *notes, sep="\n")


def _table(rows: list[Standing]) -> str:
    from tabulate import tabulate

    cells = [("run", "id", "state", "done", "left")]
    for row in rows:
        left = clock(row.seconds_left) + "?" * row.borrowed if row.seconds_left else ""
        cells.append((row.job.title, row.job.spec.id, row.state, f"{row.share:.0%}", left))
    return tabulate(cells, tablefmt="plain", disable_numparse=True)


def _at_once(store: Store, rows: list[Standing]) -> int:
    """How many runs fit here with the newest attempt's threads, on which the paces depend."""
    attempts: list[Attempt] = []
    for row in rows:
        with suppress(Refusal):
            attempts += store.own(row.job).attempts()
    threads = max(attempts, key=lambda attempt: attempt.started).threads if attempts else cores()
    return max(1, min(cores() // threads, sum(bool(row.seconds_left) for row in rows)))


def _told(ticket: queue.Ticket) -> str:
    if ticket.state:
        why = f" ({ticket.reason})" if ticket.reason not in ("", "None") else ""
        return f"job {ticket.number} is {ticket.state}{why}"
    if ticket.log.is_dir():
        return "its job ended before it started"
    lines = ticket.log.read_text("utf-8", "replace").splitlines()
    last = [line for line in lines if line.startswith(("cnnvit: ", "Report: "))][-1:]
    return "\n  ".join([f"its job has ended; see {ticket.log}", *last])
