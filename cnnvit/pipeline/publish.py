"""`cnnvit report`: executes the report notebooks and gathers what they made in one folder."""

import shutil
from pathlib import Path

import pandas as pd

from cnnvit import places
from cnnvit.analysis.results import timing_table, write_csv
from cnnvit.errors import Refusal, writing
from cnnvit.lock import locked
from cnnvit.pipeline.execute import REPORT, Kernels, shipped
from cnnvit.records.copies import copy_record, holds
from cnnvit.records.files import write_atomic
from cnnvit.records.resolved import publish_resolved, write_resolved
from cnnvit.records.store import Store
from cnnvit.records.verify import verify
from cnnvit.study.datasets import DataName, is_other_data
from cnnvit.study.schema import Study

NOTEBOOKS = ("aggregate", "gallery", "robustness", "select")
UNPUBLISHED = ("gallery",)  # it shows the data set's own images
ESSAY = "essay"  # a page of its own, for a study that bears it out
NOT_BORNE_OUT = "The essay says that"  # how its refusal of any other study starts
OPTIONAL = [
    "mistakes*.csv",
    "figures/*",
    "tables/*",
    f"{ESSAY}.html",
    *(f"{n}.ipynb" for n in (*NOTEBOOKS, ESSAY)),
]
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
        left_out = (".log", *(BULKY if publish else ()))
        _deliver(staged, target, left_out, tidy=not out)  # nothing goes from a folder of the user's
    return answer, target / "report.html"


def _deliver(staged: Path, target: Path, left_out: tuple[str, ...], tidy: bool) -> None:
    files = (file for file in staged.rglob("*") if file.is_file() and file.suffix not in left_out)
    made = [file.relative_to(staged) for file in files]
    for name in made:
        write_atomic(target / name, (staged / name).read_bytes())
    for old in [file for pattern in OPTIONAL for file in target.glob(pattern) if tidy]:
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
    names = [name for name in NOTEBOOKS if not (publish and name in UNPUBLISHED)]
    resolved = write_resolved(study, store, staged.with_suffix(".json"))
    parameters = {"study": str(resolved), "runs": str(store.folder), "out": str(staged)}
    first, second = kernels.first(2, REPORT)
    started = {}
    for name in names:
        kernel = first if name == "aggregate" else second
        started[name] = kernel.execute(shipped(name), staged / f"{name}.ipynb", parameters, 1)
    if study.budget and len(study.models) == 2:  # or there is no such story to tell
        unsaved = parameters | {"out": None}  # its figures are the report's
        started[ESSAY] = first.execute(shipped(ESSAY), staged / f"{ESSAY}.ipynb", unsaved, 1)

    # Only now, so that the notebooks do not wait for these imports.
    from cnnvit.report.page import compacted, read_notebook, render_page, to_html
    from cnnvit.report.report import load_report

    report = load_report(study, store.folder)
    timings = (timing_table(findings.evidence) for findings in report.findings)
    staged.mkdir(exist_ok=True)
    write_csv(report.results, staged / "results.csv")
    write_csv(pd.concat(timings), staged / "timing.csv")

    def finish(name: str) -> str | None:
        output = staged / f"{name}.ipynb"
        if str(started[name].exception()).startswith(NOT_BORNE_OUT):
            output.unlink()
            return None
        started[name].result()
        part = to_html(read_notebook(output, study))
        return compacted(part) if publish else part

    answer = str(report.answer)
    parts = {name: finish(name) for name in started}
    if essay := parts.get(ESSAY):
        page = render_page(study, essay, ("report.html", "The full report"))
        (staged / f"{ESSAY}.html").write_bytes(page.encode())
    link = (f"{ESSAY}.html", "The short story") if essay else None
    body = "\n".join(filter(None, map(parts.get, names)))
    (staged / "report.html").write_bytes(render_page(study, body, link).encode())
    return answer
