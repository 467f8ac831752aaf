"""What one Slurm job does. As on one machine, papermill runs in a child process."""

import json
import os
import sys
from dataclasses import dataclass, field, replace
from pathlib import Path

from submitit.helpers import DelayedSubmission

from cnnvit.errors import Refusal
from cnnvit.pipeline.plan import Plan, find_datasets
from cnnvit.pipeline.publish import write_report
from cnnvit.pipeline.sharing import Slot
from cnnvit.records.files import write_atomic
from cnnvit.records.run import CHECKPOINT, WEIGHTS
from cnnvit.records.store import Store
from cnnvit.records.timings import comparable_timings
from cnnvit.study.load import load_study

MOST_IDLE_TURNS = 3


@dataclass
class Task:
    study: str
    data: list[str]
    runs: str
    retrain: bool
    slot: Slot
    out: str | None
    publish: bool
    step: str = "train"
    run: str = ""  # the folder of the run to train
    idle_turns: int = 0
    began_with: set[tuple[Path, int]] = field(default_factory=set)

    def __call__(self) -> None:
        try:
            self.began_with = self._saved()
            self._work()
        except (Refusal, OSError) as error:
            sys.exit(f"cnnvit: {error}")

    def checkpoint(self) -> DelayedSubmission | None:
        """submitit calls this as time runs out, and requeues the job only if it gets a task."""
        idle_turns = self.idle_turns + 1 if self._saved() == self.began_with else 0
        if idle_turns < MOST_IDLE_TURNS:
            return DelayedSubmission(replace(self, idle_turns=idle_turns))
        print(f"cnnvit: nothing was saved in {idle_turns} turns. Give a longer --time.", flush=True)
        return None

    def _saved(self) -> set[tuple[Path, int]]:
        runs = Path(self.runs)
        files = (runs / self.run).glob(CHECKPOINT) if self.run else runs.glob("**/eval/*.json")
        return {(file, file.stat().st_mtime_ns) for file in files}

    def plan(self) -> Plan:
        study = load_study(self.study)
        return Plan(study, find_datasets(study, self.data), Store(Path(self.runs)), self.retrain)

    def _work(self) -> None:
        plan = self.plan()
        if self.step == "train":
            return self._train(plan)
        if plan.to_train():
            raise untrained(plan)
        os.environ.update(self.slot.environment())
        if self.step == "evaluate":
            return plan.evaluate()
        plan.time()
        write_atomic(_timed_file(plan), _timed(plan))
        answer, page = write_report(plan.study, plan.store, self.out, self.publish)
        return print(f"{answer}\n\nReport: {page}")

    def _train(self, plan: Plan) -> None:
        jobs = [*plan.jobs, *plan.store.trials(plan.study, list(plan.sources))]
        job = next((job for job in jobs if job.spec.folder_name == self.run), None)
        if job is None:
            raise Refusal(f"{self.study} has changed, and no longer asks for {self.run}.")
        print(f"Training {job.title}", flush=True)
        with plan.training(job, self.slot) as training:
            if failure := plan.failure(job, training):
                raise Refusal(failure)


def untrained(plan: Plan) -> Refusal:
    titles = ", ".join(job.title for job in plan.to_train())
    return Refusal(f"Not trained: {titles}. `cnnvit status` names their logs.")


def _timed_file(plan: Plan) -> Path:
    return plan.store.study_folder(plan.study) / "timed-on-cluster.json"


def _timed(plan: Plan) -> bytes:
    runs = [(job, plan.store.find(job)) for job in plan.jobs]
    weights = [run.completion().checksums[WEIGHTS] for _, run in runs]
    asked = plan.study.evaluation.model_dump(include={"timing", "exports"})
    return json.dumps([weights, asked, bool(comparable_timings(runs))]).encode()


def is_timed(plan: Plan) -> bool:
    """The login node cannot tell a compute node's timings from others, so the job leaves word."""
    return _timed_file(plan).is_file() and _timed_file(plan).read_bytes() == _timed(plan)
