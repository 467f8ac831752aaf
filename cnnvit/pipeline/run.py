"""`cnnvit run` on one machine: resolves the study, and takes its steps in order."""

from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path
from statistics import mean
from typing import TYPE_CHECKING

from cnnvit import places
from cnnvit.analysis.screening import is_close
from cnnvit.errors import Refusal, calmly
from cnnvit.lock import locked
from cnnvit.pipeline import steps
from cnnvit.pipeline.execute import TORCH, Kernels, shipped
from cnnvit.pipeline.forecast import forecast
from cnnvit.pipeline.plan import Plan, resolve
from cnnvit.pipeline.publish import check_publishable, write_report
from cnnvit.pipeline.slots import Slot, share
from cnnvit.records.provenance import cores
from cnnvit.records.resolved import resolutions, save_resolved, source_of
from cnnvit.records.screens import finalists, read_screening
from cnnvit.records.store import Store
from cnnvit.study.arguments import checked
from cnnvit.study.datasets import NAMES
from cnnvit.study.load import load_study
from cnnvit.study.schema import Study
from cnnvit.study.search import best_accuracy
from cnnvit.study.values import Count

if TYPE_CHECKING:
    from cnnvit.report.report import Report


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
    if not isinstance(data, list):
        data = [data] if data else []
    with calmly("What was saved is kept, and the same call resumes."), Kernels() as kernels:
        kernels.first(1, TORCH)
        plan = make_plan(load_study(study), data, runs, retrain, out, publish, kernels)
        ended, _ = run_here(plan, jobs, kernels)
    from cnnvit.report.report import load_report

    return load_report(ended, runs=plan.store.folder)


def make_plan(
    study: Study,
    data: list[str] | list[str | Path],
    runs: str | Path | None,
    retrain: bool,
    out: str | Path | None,
    publish: bool,
    kernels: Kernels,
) -> Plan:
    """Relative paths start at the project. A plan's are absolute, as other processes read them."""
    if out and publish:
        raise Refusal("publish writes the report to reports/STUDY/, so leave out `out`.")
    for notebook in study.notebooks:
        if not (Path(notebook).is_file() or shipped(notebook).is_file()):
            raise Refusal(f"{study.path}: notebooks: there is no notebook {notebook}.")
    store = Store(places.runs(runs))
    sources = [
        str(each if each in NAMES else places.tidy(places.in_project(each))) for each in data
    ]
    sources = sources or list(map(source_of, study.datasets))
    if study.screen:
        source = (sources or study.data)[0]
        if not _is_screened(study, source, store):
            print(forecast(study, store, source, kernels))
    study = resolve(study, sources, store)
    if publish:
        check_publishable(study, list(study.datasets))
    return Plan(study, store, retrain, places.in_project(out) if out else None, publish)


def _is_screened(study: Study, source: str, store: Store) -> bool:
    """As far as can be told without reading the images."""
    for earlier in resolutions(study, store):
        if source_of(earlier.datasets[0]) == source and earlier.flags == study.flags:
            return read_screening(earlier, store) is not None
    return False


def driving(plan: Plan) -> AbstractContextManager[None]:
    busy = f"Another `cnnvit run` is working on {plan.study.name}."
    return locked(plan.store.study_folder(plan.study) / "lock", busy)


def run_here(plan: Plan, at_once: int | None, kernels: Kernels) -> tuple[Study, Path]:
    """Returns the study that was reported, which after a screen is the finalists', and its page."""
    with driving(plan):
        steps.tell_of_data(plan)
        if plan.study.screen:
            plan = _screen_and_train(plan, at_once, kernels)
        else:
            plan = _train(plan, at_once, kernels)
        steps.evaluate(plan, kernels)
        steps.time_models(plan, kernels)
        save_resolved(plan.study, plan.store)
    return plan.study, report(plan, kernels)


def _train(plan: Plan, at_once: int | None, kernels: Kernels) -> Plan:
    # The kernels that will surely be needed import torch while the first checks the study.
    kernels.first(min(len(plan.to_train()), at_once or cores(), 2), TORCH)
    steps.check_runs(plan, kernels)
    steps.check_budget(plan, kernels)
    if plan.searching:
        steps.train(plan, plan.jobs, _slots(plan, at_once, kernels), kernels)
        plan = replace(plan)
        steps.check_runs(plan, kernels)
    if plan.to_train():
        steps.train(plan, plan.jobs, _slots(plan, at_once, kernels), kernels)
    return plan


def _screen_and_train(whole: Plan, at_once: int | None, kernels: Kernels) -> Plan:
    """The finalists get another seed for as long as the choice is close.

    They differ in cost, so each in turn gets all the cores.
    """
    assert whole.study.screen
    plan = steps.screen(whole, kernels)
    steps.check_runs(plan, kernels)
    while True:
        if plan.to_train():
            steps.train(plan, plan.jobs, _slots(plan, at_once or 1, kernels), kernels)
        is_last = whole.study.screen.quick or plan.study.seeds == whole.study.seeds
        if is_last or not _is_close(plan):
            return plan
        print("The choice is close, so the fine-tuned models get another seed.")
        plan = replace(plan, study=finalists(whole.study, plan.store, more_seeds=1))


def _is_close(plan: Plan) -> bool:
    accuracies: dict[str, list[float]] = {arch: [] for arch in plan.study.models}
    for job in plan.jobs:
        epochs = plan.store.find(job).history().to_dict("records")
        accuracies[job.arch].append(best_accuracy(epochs))
    means = {arch: mean(own) for arch, own in accuracies.items()}
    tuned = {arch for arch, entry in plan.study.models.items() if entry.head != "frozen"}
    return is_close(means, tuned, len(plan.study.seeds))


def _slots(plan: Plan, at_once: int | None, kernels: Kernels) -> list[Slot]:
    devices, notice = kernels.main.call("cnnvit.api.studies:device_memory").result()
    if notice:
        print(notice)
    return share(plan.local(), devices, at_once)


def report(plan: Plan, kernels: Kernels) -> Path:
    print("Writing the report")
    answer, page = write_report(plan.study, plan.store, plan.out, plan.publish, kernels)
    print(f"\n{answer}\n\nReport: {page}")
    return page
