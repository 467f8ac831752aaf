"""`cnnvit run --slurm`: the same steps as on one machine, as jobs of a Slurm cluster.

An array of runs comes first, then evaluation, then timing and the report.
"""

import json
import os
import shlex
import shutil
import sys
from dataclasses import dataclass, field, replace
from pathlib import Path

import submitit
from submitit.core.utils import FailedJobError
from submitit.helpers import DelayedSubmission

from cnnvit.errors import Refusal
from cnnvit.lock import locked
from cnnvit.pipeline import queue, steps
from cnnvit.pipeline.execute import Kernels
from cnnvit.pipeline.plan import Plan
from cnnvit.pipeline.run import driving, report, run_here
from cnnvit.pipeline.slots import Slot
from cnnvit.records.files import write_atomic
from cnnvit.records.resolved import save_resolved
from cnnvit.records.run import CHECKPOINT, WEIGHTS
from cnnvit.records.timings import comparable_timings

WARNING_SECONDS = 30  # nothing is saved on the warning, so it only has to arrive
MOST_IDLE_TURNS = 3


@dataclass(frozen=True)
class Resources:
    """What each job asks for."""

    partition: str | None = None
    minutes: int = 240
    gpus: int = 0
    cpus: int = 1
    at_once: int = 256


@dataclass
class Task:
    """What one job does, to the study as it was resolved when it was submitted."""

    plan: Plan
    asked: Resources
    step: str  # train, or one of queue.FOLLOW_UPS
    run: str = ""  # the folder of the run to train
    outcome: Path | None = None
    idle_turns: int = 0
    began_with: set[tuple[Path, int]] = field(default_factory=set)

    def __call__(self) -> None:
        self.began_with = self._saved()
        os.environ["OMP_NUM_THREADS"] = str(self.asked.cpus)
        try:
            with Kernels() as kernels:
                page = self._work(replace(self.plan), kernels)
        except (Refusal, OSError) as error:
            self._leave_word(str(error))
            sys.exit(f"cnnvit: {error}")
        if page:
            self._leave_word(f"Report: {page}")

    def _leave_word(self, text: str) -> None:
        if self.outcome:
            self.outcome.write_text(text, "utf-8")

    def checkpoint(self) -> DelayedSubmission | None:
        """submitit calls this as time runs out, and requeues the job only if it gets a task."""
        idle_turns = self.idle_turns + 1 if self._saved() == self.began_with else 0
        if idle_turns < MOST_IDLE_TURNS:
            return DelayedSubmission(replace(self, idle_turns=idle_turns))
        print(f"cnnvit: nothing was saved in {idle_turns} turns. Give a longer --time.", flush=True)
        return None

    def _saved(self) -> set[tuple[Path, int]]:
        runs = self.plan.store.folder
        if self.run:
            files = list((runs / self.run).glob(CHECKPOINT))
        else:
            files = list(runs.glob("**/eval/*.json"))
        if self.step == "screen":
            files += runs.glob(f"*/{CHECKPOINT}")
        return {(file, file.stat().st_mtime_ns) for file in files}

    def _work(self, plan: Plan, kernels: Kernels) -> Path | None:
        """Returns the report's page, if it wrote one."""
        if self.step == "screen":
            return run_here(plan, 1, kernels)[1]
        if self.step == "train":
            own = [job for job in (*plan.jobs, *plan.trials) if job.spec.folder_name == self.run]
            if not own:
                raise Refusal(f"A model's file has changed, so {self.run} is no longer asked for.")
            print(f"Training {own[0].title}")
            slot = Slot("cuda" if self.asked.gpus else "cpu", self.asked.cpus)
            steps.train(plan, own[:1], [slot], kernels)
        elif plan.searching or (self.step != "seeds" and plan.to_train()):
            titles = ", ".join(job.title for job in plan.to_train())
            raise Refusal(f"Not trained: {titles}. `cnnvit status` names their logs.")
        elif self.step == "seeds":  # it submits the rest, as the same command would
            check_cluster(plan.store.folder)
            submit_study(plan, self.asked, kernels)
        elif self.step == "evaluate":
            steps.evaluate(plan, kernels)
        else:
            steps.time_models(plan, kernels)
            write_atomic(_timed_file(plan), _timed(plan))
            return report(plan, kernels)
        return None


def check_cluster(runs: Path) -> None:
    if not shutil.which("sbatch"):
        raise Refusal("There is no sbatch here. Use a cluster's login node, or leave out --slurm.")
    if odd := set(str(runs)) & set("%\\'\n"):
        raise Refusal(f"Slurm misreads {odd.pop()!r} in {runs}. Give another folder with --runs.")


def submit_study(plan: Plan, asked: Resources, kernels: Kernels) -> None:
    """Where only the report is left, which needs no cluster, this writes it."""
    study, store = plan.study, plan.store
    steps.tell_of_data(plan)
    save_resolved(study, store)
    if study.screen:  # each of its steps depends on the last, so it is one job
        with locked(queue.folder(store) / "lock"):
            ticket = queue.tickets(store).get(name := queue.follow_up(study, "screen"))
            number = (ticket and ticket.number) or _submit({name: Task(plan, asked, "screen")})
        return print(f"The whole study is job {number}. `cnnvit status` follows it.")
    with driving(plan), locked(queue.folder(store) / "lock"):
        # Slurm is asked first: a job that ends meanwhile is then seen as queued or as done.
        tickets = queue.tickets(store)
        active = {task: ticket for task, ticket in tickets.items() if ticket.state}
        steps.check_runs(plan, kernels)  # it also downloads the data, which nodes often cannot
        to_train = plan.to_train()
        runs = [
            run.folder.name
            for run in map(store.own, to_train)
            # The lock of a job that has just ended on another machine still looks held.
            if not (run.is_busy_here if run.folder.name in tickets else run.is_busy)
            and run.folder.name not in active
        ]
        after = [active[run].number for job in plan.jobs if (run := job.spec.folder_name) in active]
        to_evaluate = bool(to_train or plan.lacking() or plan.awaits_export())
        wanted = {"evaluate": to_evaluate, "time": to_evaluate or not _is_timed(plan)}
        if plan.searching:  # which runs come next is known only afterwards
            wanted = {"seeds": True}

        if runs:
            steps.check_budget(plan, kernels)
            # A new plan has no list of jobs to pickle with each task.
            tasks = {run: Task(replace(plan), asked, "train", run) for run in runs}
            after.append(_submit(tasks))
            each = f"--gpus {asked.gpus} --cpus {asked.cpus} --time {asked.minutes}"
            print(f"Submitted {len(runs)} of them as job {after[-1]}, each with {each}")
        is_new, needs = bool(runs), "afterany"
        for step in wanted:
            name, words = queue.follow_up(study, step), queue.FOLLOW_UPS[step]
            if name in active and not is_new:
                after, needs = [active[name].number], "afterok"
            elif wanted[step]:
                if name in active:  # it would not wait for what was just submitted
                    queue.slurm("scancel", active[name].number)
                wait = ":".join([needs, *dict.fromkeys(after)]) if after else None
                after = [_submit({name: Task(plan, asked, step)}, wait)]
                is_new, needs = True, "afterok"
                print(f"Submitted the {words} as job {after[0]}")
    if after:
        told = "" if is_new else "Nothing new to submit. "
        print(f"{told}`cnnvit status` follows the jobs, and names the report.")
    else:
        report(plan, kernels)


def _submit(tasks: dict[str, Task], wait: str | None = None) -> str:
    """Returns the job's number, or the array's. The tasks are all of one step."""
    first = next(iter(tasks.values()))
    plan, asked, step = first.plan, first.asked, first.step
    folder = queue.write_submission(plan.store, plan.study, step, list(tasks))
    for index, task in enumerate(tasks.values()):
        task.outcome = queue.outcome_file(folder, index)
    python = f"{shlex.quote(sys.executable)} -P"
    # Task.checkpoint decides when to give up, so submitit's count is out of reach.
    executor = submitit.SlurmExecutor(folder, max_num_timeout=10**6, python=python)
    executor.update_parameters(
        job_name=folder.name,
        partition=asked.partition,
        time=asked.minutes,
        gpus_per_node=asked.gpus or None,
        cpus_per_task=asked.cpus,
        # Given a whole node, srun would start the task once for each core.
        srun_args=["--ntasks=1", f"--cpus-per-task={asked.cpus}"],
        array_parallelism=asked.at_once,
        dependency=wait,
        exclusive=True if step == "time" else None,
        signal_delay_s=WARNING_SECONDS,
        stderr_to_stdout=True,
        wckey=None,
        additional_parameters={"requeue": True, "kill-on-invalid-dep": "yes"},
    )
    # Inside an allocation, its settings would pass to the new jobs. The user's own must.
    own = {k: v for k, v in os.environ.items() if k.startswith(("SBATCH_", "SLURM_CONF"))}
    try:
        with submitit.helpers.clean_env():
            os.environ.update(own)
            jobs = executor.submit_array(list(tasks.values()))
    except FailedJobError as error:
        raise Refusal(
            f"Slurm did not take the {queue.FOLLOW_UPS.get(step, 'runs')}:\n{str(error).strip()}\n"
            "Check --partition, --time, --gpus and --cpus, and run the command again."
        ) from None
    return str(jobs[0].job_id).partition("_")[0]


def _timed_file(plan: Plan) -> Path:
    return plan.store.study_folder(plan.study) / "timed-on-cluster.json"


def _timed(plan: Plan) -> bytes:
    runs = [(job, plan.store.find(job)) for job in plan.jobs]
    weights = [run.completion().checksums[WEIGHTS] for _, run in runs]
    asked = plan.study.evaluation.model_dump(include={"timing", "exports"})
    return json.dumps([weights, asked, bool(comparable_timings(runs))]).encode()


def _is_timed(plan: Plan) -> bool:
    """The login node cannot tell a compute node's timings from others, so the job leaves word."""
    return _timed_file(plan).is_file() and _timed_file(plan).read_bytes() == _timed(plan)
