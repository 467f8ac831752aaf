"""The steps that supply what a study lacks, each by a notebook, and their order on one machine."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from subprocess import TimeoutExpired
from typing import TYPE_CHECKING, Any

from tqdm import tqdm

from cnnvit.errors import Refusal, calmly
from cnnvit.lock import locked
from cnnvit.pipeline import settled, warm
from cnnvit.pipeline.execute import REPORT, TORCH, Execution, executing
from cnnvit.pipeline.plan import Plan, make_plan
from cnnvit.pipeline.sharing import Slot, find_devices, share
from cnnvit.pipeline.status import standings, summary
from cnnvit.records.run import CHECKPOINT, NOTEBOOK, WEIGHTS
from cnnvit.records.store import Store
from cnnvit.records.verify import without_weights
from cnnvit.study.arguments import checked
from cnnvit.study.identity import Job
from cnnvit.study.schema import Study
from cnnvit.study.values import Count

if TYPE_CHECKING:
    from cnnvit.report.report import Report

POLL_SECONDS = 0.05
WATCH_SECONDS = 1
LOG_SECONDS = 60
VIEW_SHARE = 0.005  # of a core, which the view takes from the runs by reading their folders
LONGEST_PAUSE_SECONDS = 10


@checked
def run_study(
    study: Study | str | Path,
    data: str | Path | list[str | Path] | None = None,
    runs: str | Path | None = None,
    out: str | Path | None = None,
    *,
    jobs: Count | None = None,
    retrain: bool = False,
    publish: bool = False,
) -> "Report":
    """Trains, evaluates, exports and times what a study lacks, then writes and returns its report.

    This is `cnnvit run`, and the arguments are its flags: `data` stands in for the study's, `runs`
    and `out` are the folders of the runs and the report, and `jobs` runs train at once. Relative
    paths start at the project. After an interrupt, the same call goes on from the last epoch.

    >>> quick = {"corruptions": False, "exports": []}
    >>> study = cnnvit.load_study("demo", seeds=[1], models={"vit": None}, evaluation=quick)
    >>> report = cnnvit.run_study(study)
    demo-...: 1 run, 1 to train
    ...
    Report: .../report.html
    """
    named = data if isinstance(data, list) else [data] if data else []
    with calmly("What was saved is kept, and the same call resumes."):
        plan = make_plan(study, list(map(str, named)), runs, retrain, out, publish)
        run_here(plan, jobs)
    from cnnvit.report.report import load_report

    return load_report(plan.study, runs=plan.store.folder)


def run_here(plan: Plan, at_once: int | None) -> None:
    with warm.forking():
        with driving(plan):
            plan.check()
            if told := settled.recall(plan):
                print(f"Nothing has changed since the report was written.\n{told}")
                return
            warm.preload(TORCH)
            with checking_models(plan):
                devices = find_devices() if plan.to_train() else {}
            if plan.searching:
                train(plan, plan.jobs, share(len(plan.local()), devices, at_once))
                (plan := replace(plan)).check()
            if plan.to_train():
                train(plan, plan.jobs, share(len(plan.local()), devices, at_once))
            evaluate(plan)
            time_models(plan)
        seen = settled.inputs(plan)
        settled.remember(plan, seen, report(plan.study, plan.store, plan.out, plan.publish))


def driving(plan: Plan) -> AbstractContextManager[None]:
    busy = f"Another `cnnvit run` is working on {plan.study.name}."
    return locked(plan.store.study_folder(plan.study) / "lock", busy)


def _parameters(plan: Plan) -> dict[str, Any]:
    return {"study": str(plan.study.path), "runs": str(plan.store.folder)}


def _executing(plan: Plan, name: str) -> AbstractContextManager[Execution]:
    return executing(name, plan.store.study_folder(plan.study) / f"{name}.ipynb", _parameters(plan))


@contextmanager
def checking_models(plan: Plan) -> Iterator[None]:
    """Executes budget.ipynb meanwhile, unless runs only resume: those check for themselves."""
    resuming = [(plan.store.own(job) / CHECKPOINT).exists() for job in plan.to_train()]
    if resuming and all(resuming):
        yield
        return
    with _executing(plan, "budget") as budget:
        yield
        budget.check()


def _training(plan: Plan, job: Job, slot: Slot) -> AbstractContextManager[Execution]:
    parameters = _parameters(plan) | {
        "arch": job.arch,
        "seed": job.seed,
        "data": plan.sources[job.dataset],
        "device": slot.device,
        **({"trial": job.trial} if job.trial else {}),
    }
    return executing("train", plan.store.own(job) / NOTEBOOK, parameters, slot.environment())


def train(plan: Plan, jobs: list[Job], slots: list[Slot]) -> None:
    """Those of `jobs` that need it. A failed run does not stop the others."""
    waiting, failures = plan.to_train(jobs), []
    running: dict[int, tuple[Job, Execution]] = {}
    next_view = 0.0
    with ExitStack() as stack:
        show = stack.enter_context(_progress())
        while waiting or running:
            for place, slot in enumerate(slots):
                if waiting and place not in running:
                    job = waiting.pop(0)
                    running[place] = job, stack.enter_context(_training(plan, job, slot))
            time.sleep(POLL_SECONDS)
            for place, (job, execution) in list(running.items()):
                if execution.process.poll() is not None:
                    del running[place]
                    next_view = 0
                    # Only a completion record counts as success.
                    if (reason := execution.failure()) or not plan.store.own(job).is_complete:
                        failures.append(f"{job.title} failed: {reason or 'it ended unfinished.'}")
                        tqdm.write(failures[-1])
            if time.monotonic() >= next_view:
                started = time.process_time()
                rows = standings(plan.store, jobs, use_published=not plan.retrain)
                each = [f"{r.job.title} {r.share:.0%}" for r in rows if r.state == "running"]
                told = "; ".join([summary(rows, len(slots)), *each])
                show(sum(row.share for row in rows) / len(rows), told, [r.state for r in rows])
                pause = (time.process_time() - started) / VIEW_SHARE
                next_view = time.monotonic() + min(pause, LONGEST_PAUSE_SECONDS)
    if failures:
        kept = "The other runs are kept, and the same command goes on from here."
        raise Refusal("\n".join([*failures, kept]))


def evaluate(plan: Plan) -> None:
    if plan.lacking():
        print("Evaluating under noise and corruptions")
        _watch(plan, "evaluate", plan.lacking)
    if plan.awaits_export():
        print("Exporting to ONNX")
        _watch(plan, "export", plan.unscored)


def time_models(plan: Plan) -> None:
    if bare := [run for run in map(plan.store.find, plan.jobs) if not (run / WEIGHTS).exists()]:
        print(f"No latency is timed here, as {without_weights(bare[0])}")
        return
    print("Timing")
    with _executing(plan, "latency") as latency:  # unwatched, so that the machine is idle
        latency.check()


def report(study: Study, store: Store, out: str | None, publish: bool) -> str:
    print("Writing the report")
    with warm.forking():
        warm.preload(REPORT)
        from cnnvit.pipeline.publish import write_report  # slow, so meanwhile

        answer, page = write_report(study, store, out, publish)
    print(told := f"\n{answer}\n\nReport: {page}")
    return told


def _watch(plan: Plan, notebook: str, left: Callable[[], int]) -> None:
    total = left()
    with _executing(plan, notebook) as execution, _progress() as show:
        while execution.process.poll() is None:
            with suppress(TimeoutExpired):
                execution.process.wait(WATCH_SECONDS)
            if total:
                done = total - left()
                show(done / total, f"{done} of {total}", None)
        execution.check()


@contextmanager
def _progress() -> Iterator[Callable[[float, str, object], None]]:
    """Yields `show(share, text, state)`. A terminal or a notebook has one bar that is redrawn.

    A log gets a line for each new state, and one a minute.
    """
    is_live = sys.stdout.isatty() or type(sys.stdout).__module__.startswith("ipykernel")
    logged: tuple[float, object] = time.monotonic(), None

    def show(share: float, text: str, state: object) -> None:
        nonlocal logged
        if is_live:
            bar.n = share
            bar.set_description_str(text)
        elif state != logged[1] or time.monotonic() - logged[0] > LOG_SECONDS:
            logged = time.monotonic(), state
            print(f"  {text}")

    layout = "{percentage:3.0f}% |{bar:12}| {desc}"
    with tqdm(total=1, file=sys.stdout, bar_format=layout, leave=False, disable=not is_live) as bar:
        yield show
