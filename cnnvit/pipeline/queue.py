"""What was submitted from a runs folder, and what Slurm says of it now.

A submission is written down before sbatch is called, under the name that its jobs get. So no job
is ever unknown, and a job number that Slurm uses again misleads nobody.
"""

import os
import re
import secrets
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from cnnvit.errors import Refusal
from cnnvit.records.files import read_sealed, write_sealed
from cnnvit.records.formats import Submission
from cnnvit.records.provenance import now
from cnnvit.records.store import Store
from cnnvit.study.schema import Study

SUBMISSION = "submission.json"
FOLLOW_UPS = {
    "screen": "screen and its finalists",
    "seeds": "submission of the winners' seeds",
    "evaluate": "evaluation and export",
    "time": "timing and report",
}


@dataclass(frozen=True)
class Ticket:
    """One task's newest job. Once that has left the queue, it has no number and no state."""

    folder: Path
    index: int | None  # in an array
    number: str = ""
    state: str = ""  # queued or running
    reason: str = ""

    @property
    def log(self) -> Path:
        """Or the folder, if the job never started."""
        task = "" if self.index is None else f"_{self.index}"
        return next(self.folder.glob(f"*{task}_0_log.out"), self.folder)

    def __str__(self) -> str:
        if self.state:
            why = f" ({self.reason})" if self.reason not in ("", "None") else ""
            return f"job {self.number} is {self.state}{why}"
        if self.log.is_dir():
            return "its job ended before it started"
        outcome = outcome_file(self.folder, self.index or 0)
        last_words = f"\n  {outcome.read_text('utf-8')}" if outcome.exists() else ""
        return f"its job has ended; see {self.log}{last_words}"


def outcome_file(submission: Path, index: int) -> Path:
    """Where a task leaves why it failed, or where its report is."""
    return submission / f"outcome-{index}.txt"


def folder(store: Store) -> Path:
    return store.folder / "slurm"


def follow_up(study: Study, step: str) -> str:
    """Its task's name. A run's task has the name of its folder, whichever study asked for it."""
    return f"{study.name}/{step}"


def write_submission(store: Store, study: Study, step: str, tasks: list[str]) -> Path:
    name = re.sub(r"[^A-Za-z0-9]+", "-", f"cnnvit-{study.name[:40]}-{step}-{secrets.token_hex(3)}")
    write_sealed(folder(store) / name / SUBMISSION, Submission(made=now(), tasks=tuple(tasks)))
    return folder(store) / name


def slurm(*words: str) -> str:
    # People keep filters in these, which would hide our jobs.
    own = {k: v for k, v in os.environ.items() if not k.startswith(("SQUEUE_", "SCANCEL_"))}
    done = subprocess.run(words, capture_output=True, text=True, env=own, check=False)
    if done.returncode:
        raise Refusal(f"{words[0]} failed: {done.stderr.strip()}\nTry again when Slurm answers.")
    return done.stdout


def tickets(store: Store) -> dict[str, Ticket]:
    try:
        files = folder(store).glob(f"*/{SUBMISSION}")
        made = {file.parent: read_sealed(file, Submission) for file in files}
    except Refusal as error:
        raise Refusal(f"{error} Cancel the jobs named as its folder is, and delete it.") from None
    if not made or not shutil.which("squeue"):  # a runs folder may be copied off the cluster
        return {}
    names = ",".join(path.name for path in made)
    rows = slurm("squeue", "--all", "--array", "-h", "-n", names, "-o", "%j|%K|%i|%t|%r")
    listed = {}
    for name, index, number, state, reason in (row.split("|") for row in rows.splitlines()):
        now_is = ("running", "") if state in ("R", "CG") else ("queued", reason)
        listed[name, index] = (number, *now_is)
    found: dict[str, Ticket] = {}
    for path, submission in sorted(made.items(), key=lambda pair: pair[1].made):
        for place, task in enumerate(submission.tasks):
            at = place if len(submission.tasks) > 1 else None
            answer = listed.get((path.name, "N/A" if at is None else str(at)), ())
            if answer or task not in found or not found[task].state:
                found[task] = Ticket(path, at, *answer)
    return found
