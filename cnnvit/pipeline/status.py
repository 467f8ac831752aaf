"""`cnnvit status`: where each run stands, and what Slurm has of the study."""

from contextlib import suppress
from dataclasses import replace

from cnnvit.errors import Refusal
from cnnvit.pipeline import view
from cnnvit.pipeline.slurm import queue
from cnnvit.records.formats import Attempt
from cnnvit.records.provenance import cores
from cnnvit.records.status import Standing, restart_notice, standings
from cnnvit.records.store import Store
from cnnvit.study.schema import Study


def print_status(study: Study, store: Store) -> None:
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
    running = sum(row.state == "running" for row in rows)
    view.console.print(view.table(rows))
    view.console.print(view.summary(rows, running or _at_once(store, rows)))
    for note in notes:
        view.console.print(note)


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
