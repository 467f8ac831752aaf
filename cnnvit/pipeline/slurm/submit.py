"""Submits what a study lacks: an array of runs, then evaluation, then timing and the report."""

import os
import shlex
import shutil
import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import submitit
from submitit.core.utils import FailedJobError

from cnnvit.errors import Refusal
from cnnvit.lock import locked
from cnnvit.pipeline import view
from cnnvit.pipeline.plan import Plan
from cnnvit.pipeline.run import driving
from cnnvit.pipeline.sharing import Slot
from cnnvit.pipeline.slurm import queue
from cnnvit.pipeline.slurm.task import Task, is_timed, untrained

WARNING_SECONDS = 30  # nothing is saved on the warning, so it only has to arrive


@dataclass(frozen=True)
class Resources:
    """What each job asks for."""

    partition: str | None = None
    minutes: int = 240
    gpus: int = 0
    cpus: int = 1
    at_once: int = 256


@dataclass(frozen=True)
class SeedsTask:
    """The job that follows a search. It submits the rest, as the same command would."""

    task: Task
    asked: Resources

    def __call__(self) -> None:
        try:
            plan = self.task.plan()
            if plan.searching:
                raise untrained(plan)
            check_cluster(plan.store.folder)
            submit_study(plan, self.asked, self.task.out, self.task.publish)
        except (Refusal, OSError) as error:
            sys.exit(f"cnnvit: {error}")


def check_cluster(runs: Path) -> None:
    if not shutil.which("sbatch"):
        raise Refusal("There is no sbatch here. Use a cluster's login node, or leave out --slurm.")
    if odd := set(str(runs)) & set("%\\'\n"):
        raise Refusal(f"Slurm misreads {odd.pop()!r} in {runs}. Give another folder with --runs.")


def submit_study(plan: Plan, asked: Resources, out: str | None, publish: bool) -> bool:
    """Returns whether only the report is left, which needs no cluster."""
    study, store = plan.study, plan.store
    with driving(plan), locked(queue.folder(store) / "lock"):
        # Slurm is asked first: a job that ends meanwhile is then seen as queued or as done.
        tickets = queue.tickets(store)
        active = {task: ticket for task, ticket in tickets.items() if ticket.state}
        plan.check()  # it also downloads the data, which compute nodes often cannot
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
        steps = {"evaluate": to_evaluate, "time": to_evaluate or not is_timed(plan)}
        if plan.searching:  # which runs come next is known only afterwards
            steps = {"seeds": True}
        view.console.print(plan.describe())

        slot = Slot("cuda" if asked.gpus else "cpu", asked.cpus)
        data = list(plan.sources.values())
        task = Task(str(study.path), data, str(store.folder), plan.retrain, slot, out, publish)
        if runs:
            with plan.checking_models():
                tasks = {run: replace(task, run=run) for run in runs}
            after.append(_submit(plan, asked, "train", tasks))
            each = f"--gpus {asked.gpus} --cpus {asked.cpus} --time {asked.minutes}"
            view.console.print(
                f"Submitted {len(runs)} of them as job {after[-1]}, each with {each}"
            )
        is_new, needs = bool(runs), "afterany"
        for step in steps:
            name, words = queue.follow_up(study, step), queue.FOLLOW_UPS[step]
            if name in active and not is_new:
                after, needs = [active[name].number], "afterok"
            elif steps[step]:
                if name in active:  # it would not wait for what was just submitted
                    queue.slurm("scancel", active[name].number)
                wait = ":".join([needs, *dict.fromkeys(after)]) if after else None
                next_task = SeedsTask(task, asked) if step == "seeds" else replace(task, step=step)
                after = [_submit(plan, asked, step, {name: next_task}, wait)]
                is_new, needs = True, "afterok"
                view.console.print(f"Submitted the {words} as job {after[0]}")
    if after:
        told = "" if is_new else "Nothing new to submit. "
        view.console.print(f"{told}`cnnvit status` follows the jobs, and names the report.")
    return not after


def _submit(
    plan: Plan,
    asked: Resources,
    step: str,
    tasks: Mapping[str, Task | SeedsTask],
    wait: str | None = None,
) -> str:
    """Returns the job's number, or the array's."""
    folder = queue.write_submission(plan.store, plan.study, step, list(tasks))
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
