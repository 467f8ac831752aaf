"""The steps that supply what a study lacks, each by a notebook, and their order on one machine."""

import os
import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from subprocess import TimeoutExpired
from typing import TYPE_CHECKING, Any

from tqdm import tqdm

from cnnvit.data.cache import prepare
from cnnvit.data.dataset import open_dataset
from cnnvit.errors import Refusal, calmly
from cnnvit.lock import locked
from cnnvit.pipeline import settled, warm
from cnnvit.pipeline.execute import Execution, executing
from cnnvit.pipeline.forecast import time_left
from cnnvit.pipeline.plan import Plan, make_plan
from cnnvit.pipeline.preloads import REPORT, SCREEN, TORCH
from cnnvit.pipeline.sharing import Slot, find_devices, memory_advice, share
from cnnvit.pipeline.status import standings, summary
from cnnvit.records.provenance import cores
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
    with calmly("What was saved is kept, and the same call resumes."), warm.forking():
        warm.preload(TORCH)
        plan = make_plan(study, list(map(str, named)), runs, retrain, out, publish)
        run_here(plan, jobs)
    from cnnvit.report.report import load_report

    return load_report(plan.study, runs=plan.store.folder)


def run_here(plan: Plan, at_once: int | None) -> None:
    with warm.forking():
        with driving(plan):
            plan = screened(plan) if plan.study.screen else plan
            plan.check()
            if told := settled.recall(plan):
                print(f"Nothing has changed since the report was written.\n{told}")
                return
            plan = finals(plan, at_once) if plan.study.screen else train_all(plan, at_once)
            evaluate(plan)
            if plan.study.is_timed:
                time_models(plan)
        seen = settled.inputs(plan)
        settled.remember(plan, seen, report(plan.study, plan.store, plan.out, plan.publish))


def train_all(plan: Plan, at_once: int | None) -> Plan:
    with checking_models(plan):
        import_module("cnnvit.report.page")  # for later, while PyTorch loads on another core
        import_module("cnnvit.report.report")
        devices = find_devices() if plan.to_train() else {}
    if plan.searching:
        train(plan, plan.jobs, share(len(plan.local()), devices, at_once, plan.local()))
        (plan := replace(plan)).check()
    if plan.to_train():
        train(plan, plan.jobs, share(len(plan.local()), devices, at_once, plan.local()))
    return plan


def screened(plan: Plan) -> Plan:
    """Executes a funnel's screen, unless it is stored, and returns the plan of its finalists."""
    study, store, (name,) = plan.study, plan.store, plan.sources
    data = open_dataset(prepare(plan.sources[name], study.recipe.image_size, study), study.recipe)
    store.bind(study, plan.sources)
    found = store.screening(study, name, own=plan.retrain)
    if not (found and found.is_current(data.split_digest)):
        print(*data.warnings(name), "Screening the frozen models", sep="\n")
        warm.preload(SCREEN)
        with (
            _executing(plan, "screen") as screen,
            screen.output.with_suffix(".log").open("rb") as log,
        ):
            while screen.process.poll() is None:
                with suppress(TimeoutExpired):
                    screen.process.wait(WATCH_SECONDS)
                for line in re.findall(r"\r(Screening .*)", log.read().decode(errors="replace")):
                    print(f"  {line.strip()}")
            screen.check()
        found = store.screening(study, name)
    for arch in found.unfetched if found else ():
        print(f"{study.labels[arch]} is left out: {found and found.models[arch].dropped}")
    return replace(plan, study=store.finals(study, name))


def finals(plan: Plan, at_once: int | None) -> Plan:
    """Trains a funnel's finalists, and goes on to another seed for as long as the choice is close.

    They differ in cost, so each in turn gets all the cores.
    """
    while True:
        study = plan.study
        if left := plan.to_train():
            print(time_left(left, plan.store))
            warm.preload(SCREEN)
            train(plan, plan.jobs, share(len(left), find_devices(), at_once or 1, left))
        evaluate(plan)
        if study.seeds == study.all_seeds or not _is_close(plan):
            return plan
        print("The choice is close, so the fine-tuned models get another seed.")
        plan = replace(plan, study=study.finals(list(study.models), len(study.seeds) + 1))


def _is_close(plan: Plan) -> bool:
    from cnnvit.analysis.collect import collect
    from cnnvit.analysis.findings import Findings
    from cnnvit.analysis.funnel import is_close

    tuned = {arch for arch, entry in plan.study.models.items() if entry.head != "frozen"}
    if not tuned:
        return False
    samples = Findings(collect(plan.study, plan.store)[0]).contenders
    means = {arch: samples[arch].mean for arch in plan.study.models}
    return is_close(means, tuned, len(plan.study.seeds))


def driving(plan: Plan) -> AbstractContextManager[None]:
    busy = f"Another `cnnvit run` is working on {plan.study.name}."
    return locked(plan.store.study_folder(plan.study) / "lock", busy)


def _parameters(plan: Plan) -> dict[str, Any]:
    return {"study": str(plan.study.path), "runs": str(plan.store.folder)}


def _executing(
    plan: Plan, name: str, environment: dict[str, str] | None = None
) -> AbstractContextManager[Execution]:
    output = plan.store.study_folder(plan.study) / f"{name}.ipynb"
    return executing(name, output, _parameters(plan), environment)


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
                        failures[-1] += memory_advice(reason or "", len(slots))
                        tqdm.write(failures[-1])
            if time.monotonic() >= next_view:
                started = time.process_time()
                rows = standings(plan.store, jobs, use_published=not plan.retrain)
                # A seed's longest run goes first, so that all places end at about the same time.
                left = {row.job.spec.id: row.seconds_left or 0 for row in rows}
                waiting.sort(key=lambda job: (job.trial or job.seed, -left[job.spec.id]))
                each = [f"{r.job.title} {r.share:.0%}" for r in rows if r.state == "running"]
                told = "; ".join([summary(rows, len(slots)), *each])
                show(sum(row.share for row in rows) / len(rows), told, [r.state for r in rows])
                pause = (time.process_time() - started) / VIEW_SHARE
                next_view = time.monotonic() + min(pause, LONGEST_PAUSE_SECONDS)
    if failures:
        kept = "The other runs are kept, and the same command goes on from here."
        raise Refusal("\n".join([*failures, kept]))


def evaluate(plan: Plan) -> None:
    """An export's tracing takes one core. Where scoring is brief, that goes on meanwhile."""
    together = plan.lacking() and plan.awaits_export() and plan.is_light()
    allowed = os.environ.get("OMP_NUM_THREADS", "")  # by the user, or by a Slurm job's --cpus
    threads = min(cores(), int(allowed)) if allowed.isdigit() else cores()
    half = Slot("cpu", threads // 2).environment() if together and threads > 1 else None
    with ExitStack() as stack:
        export = half and stack.enter_context(_executing(plan, "export", half))
        if plan.lacking():
            print(f"Evaluating under noise and corruptions{', and exporting' * bool(export)}")
            _watch(stack.enter_context(_executing(plan, "evaluate", half)), plan.lacking)
        if export or plan.awaits_export():
            print("Exporting to ONNX")
            _watch(export or stack.enter_context(_executing(plan, "export")), plan.unscored)


def time_models(plan: Plan) -> None:
    if bare := [run for run in map(plan.store.find, plan.jobs) if not (run / WEIGHTS).exists()]:
        print(f"Only stored latencies are used, as {without_weights(bare[0])}")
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


def _watch(execution: Execution, left: Callable[[], int]) -> None:
    total = left()
    with _progress() as show:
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
