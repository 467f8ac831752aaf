"""`cnnvit report`: executes the report notebooks and gathers what they made in one folder."""

import shutil
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from cnnvit import places
from cnnvit.errors import Refusal, writing
from cnnvit.lock import locked
from cnnvit.pipeline.execute import REPORT, Kernel, Kernels
from cnnvit.records.copies import copy_record, holds
from cnnvit.records.files import write_atomic
from cnnvit.records.provenance import allowed_threads
from cnnvit.records.resolved import publish_resolved, write_resolved
from cnnvit.records.store import Store
from cnnvit.records.verify import verify
from cnnvit.report.notebooks import file_stem, notebook_path, parameters_of, shipped_notebooks
from cnnvit.study.datasets import DataName, is_other_data
from cnnvit.study.schema import Study

GALLERY = "gallery"  # it shows the data set's own images
ESSAY = "essay"  # a page of its own, for a study that bears it out
# What a new report removes if it has not made it. So it does with executed notebooks.
OPTIONAL = ["mistakes*.csv", "suspects*.csv", "figures/*", "tables/*", f"{ESSAY}.html"]
BULKY = (".pdf", ".ipynb")  # left out of a published report, to save room in the repository


def check_publishable(study: Study, datasets: list[DataName]) -> None:
    if is_other_data(study, datasets):
        raise Refusal(
            f"{study.name} is a study of {', '.join(study.data)}, so results on "
            f"{', '.join(d.name for d in datasets)} cannot be published under its name. Write a "
            f"study file with 'extends: {study.name}' and your own 'data:', and publish that."
        )


def write_report(
    study: Study, store: Store, out: Path | None, publish: bool, kernels: Kernels
) -> tuple[str, Path]:
    """Returns the answer and the page. An earlier report stays until the new one is whole."""
    own = places.published_report(study.name) if publish else places.local_report(study.name)
    target, staged = Path(out) if out else own, store.study_folder(study) / "report"
    if target.is_file():
        raise Refusal(f"{target} is a file. Give --out a folder.")
    busy = f"Another process is reporting {study.name}."
    with locked(staged.with_suffix(".lock"), busy), writing(staged):
        if publish:
            with writing(target):
                _publish_records(study, store, target / "records")
        shutil.rmtree(staged, ignore_errors=True)
        answer = _execute(study, store, staged, publish, kernels)
        left_out = BULKY if publish else ()
        _deliver(staged, target, left_out, tidy=not out)  # nothing goes from a folder of the user's
    return answer, target / "report.html"


def _deliver(staged: Path, target: Path, left_out: tuple[str, ...], tidy: bool) -> None:
    files = (file for file in staged.rglob("*") if file.is_file() and file.suffix not in left_out)
    made = [file.relative_to(staged) for file in files]
    for name in made:
        write_atomic(target / name, (staged / name).read_bytes())
    executed = [f"{path.stem}*.ipynb" for path in places.SHIPPED.glob("notebooks/*.ipynb")]
    for old in [file for pattern in OPTIONAL + executed for file in target.glob(pattern) if tidy]:
        if old.is_file() and old.relative_to(target) not in made:
            old.unlink()
    shutil.rmtree(staged)


def _publish_records(study: Study, store: Store, folder: Path) -> None:
    """Before any refusal, so that a long study's runs can be published as they finish."""
    trials = store.trials(study)
    runs = [] if store.is_searching(study) else store.jobs(study)
    datasets = list(dict.fromkeys(job.dataset for job in (*trials, *runs)))
    check_publishable(study, datasets)
    leaders = store.leaders(trials)  # one of them may win, and must then be evaluated
    for name, job in {job.spec.folder_name: job for job in (*trials, *runs)}.items():
        if (run := store.find(job)).is_complete:
            verify(run, job.spec)
            to, weights = folder / name, study.publish_weights and (not job.trial or job in leaders)
            others = folder.parents[1].glob(f"*/records/{name}")
            if run.folder != to and (
                to.exists() or not any(holds(o, run, weights) for o in others)
            ):
                copy_record(run, to, weights)
            publish_resolved(study, store, folder)


def _execute(study: Study, store: Store, staged: Path, publish: bool, kernels: Kernels) -> str:
    """Leaves the whole report in `staged`, and returns the answer."""
    pool = kernels.first(2, REPORT)
    handed = study.model_copy(update={"is_public": publish})
    resolved = write_resolved(handed, store, staged.with_suffix(".json"))
    parameters = {"study": str(resolved), "runs": str(store.folder), "out": str(staged)}
    executions = _executions(study, staged, parameters, publish)
    # In a kernel, which goes on to use what it has read.
    answer = pool[1].call("cnnvit.report.report:write_results", resolved, store.folder, staged)
    with _executing(executions, pool) as futures:
        from cnnvit.report.page import has_failed  # only now, so that no notebook waits for it

    answer.result()  # its refusal is the clearest
    done = []
    for execution, future in zip(executions, futures, strict=True):
        if future.exception() and has_failed(execution.output, "premises"):
            execution.output.unlink()  # the study does not bear out the essay
        else:
            future.result()
            done.append(execution)
    _write_pages(study, done, staged, publish)
    return answer.result()


@dataclass(frozen=True)
class Execution:
    notebook: str
    output: Path
    parameters: dict[str, Any]


def _executions(
    study: Study, staged: Path, parameters: dict[str, Any], publish: bool
) -> list[Execution]:
    """In the order of the page. A published one gets none of the data set's own images."""
    names = list(study.report_notebooks) or shipped_notebooks(study, study.datasets)
    if not study.report_notebooks and not study.candidates:
        names.append(GALLERY)
        if study.budget and len(study.models) == 2:  # or there is no such story to tell
            names.append(ESSAY)

    found = []
    for name in names:
        if publish and name == GALLERY:
            continue
        own, stem, declared = dict(parameters), Path(name).stem, parameters_of(name)
        if name == ESSAY:
            own["out"] = None  # its figures are the report's
        if "dataset" not in declared or len(study.datasets) == 1:
            found.append(Execution(name, staged / f"{stem}.ipynb", own))
            continue
        for dataset in study.datasets:
            output = staged / f"{file_stem(stem, dataset.name)}.ipynb"
            found.append(Execution(name, output, own | {"dataset": dataset.name}))
    return found


@contextmanager
def _executing(executions: list[Execution], kernels: list[Kernel]) -> Iterator[list[Future[None]]]:
    """Each takes the next kernel that is free. When the block ends, all have ended."""
    idle: SimpleQueue[Kernel] = SimpleQueue()
    for kernel in kernels:
        idle.put(kernel)
    threads = allowed_threads() if len(executions) == 1 else 1  # heat maps can use several

    def execute(each: Execution) -> None:
        kernel = idle.get()
        try:
            source = notebook_path(each.notebook)
            kernel.execute(source, each.output, each.parameters, threads).result()
        finally:
            idle.put(kernel)

    workers = ThreadPoolExecutor(len(kernels))
    try:
        futures = [workers.submit(execute, each) for each in executions]
        yield futures
        wait(futures)
    finally:
        workers.shutdown(wait=False, cancel_futures=True)


def _write_pages(study: Study, executions: list[Execution], staged: Path, publish: bool) -> None:
    from cnnvit.report.page import notes_section, read_notebook, render_page, sections

    named = study.name if study.path.parent.name == "params" else study.path.name
    page, essay = [], []
    for each in executions:
        dataset = each.parameters.get("dataset")
        shown = {"study": named, "dataset": dataset} if dataset else {"study": named}
        found = sections(read_notebook(each.output, shown), compact=publish)
        if each.notebook == ESSAY:
            essay = found
            continue
        for section in found:
            if dataset and section.heading:  # or the page would be as long again for each
                section.folded = each.notebook != "aggregate" or section is not found[0]
                section.heading += f" ({dataset})"
        page += found
    notes = notes_section(study)
    if notes.parts:
        page.insert(1, notes)

    links = {"../index.html": "All studies"} if publish else {}
    if publish and study.baseline:
        baseline = Path(study.baseline).stem
        links[f"../{baseline}/report.html"] = f"Its baseline, {baseline}"
    paths = [dataset.path for dataset in study.datasets if dataset.path and not publish]
    if essay:
        html = render_page(study, essay, {"report.html": "The full report"} | links)
        (staged / f"{ESSAY}.html").write_bytes(html.encode())
        links = {f"{ESSAY}.html": "The short story"} | links
    (staged / "report.html").write_bytes(render_page(study, page, links, paths).encode())
