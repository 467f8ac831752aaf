"""`cnnvit export`: a folder that predicts and times without cnnvit or torch."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import product
from pathlib import Path
from shlex import quote

from cnnvit.analysis.choice import choose
from cnnvit.analysis.collect import collect
from cnnvit.analysis.runs import ScoredRun, StudyRuns
from cnnvit.api.export_folder import standalone_script, write_folder
from cnnvit.api.reuse import adopt
from cnnvit.data.changes import todays_class_names
from cnnvit.data.dataset import Dataset, fetch_images
from cnnvit.deploy.classifier import SCRIPT
from cnnvit.errors import Refusal, counted, nearest, writing
from cnnvit.evaluation.review import check
from cnnvit.evaluation.scorer import open_own_split
from cnnvit.records.resolved import source_of
from cnnvit.records.run import WEIGHTS
from cnnvit.records.store import Store
from cnnvit.records.verify import without_weights
from cnnvit.report.answer import recommendation
from cnnvit.study.identity import Job
from cnnvit.study.schema import FROZEN, Selection, Study
from cnnvit.study.stages import all_stages


def export_one(
    study: Study,
    store: Store,
    out: Path,
    dataset: str | None,
    arch: str | None,
    seed: int | None,
    int8: bool,
) -> list[str]:
    """By default the selected model, in the selected runtime, with its best validation seed."""
    _check(out)
    study, told = _under_todays_names(study)
    told += adopt(store, store.possible_jobs(study))
    whole = study
    study = _trained_part(study, store, arch) if arch else study
    runs, *others = _on(collect(study, store), dataset)
    if others:
        names = ", ".join(each.dataset.name for each in (runs, *others))
        raise Refusal(f"{study.name} has several data sets. Add --dataset with one of: {names}.")
    if study is not whole:
        told.append(f"{study.name} has not ended, so {arch} is not compared with other models.")
    arch = arch or choose(runs).arch
    _, verdict = recommendation(runs, arch)
    if not arch:
        raise Refusal("\n".join([*verdict, "To export one all the same, name it with --arch."]))
    runtime = "int8" if int8 or study.runtime_of(arch) == "int8" else "onnx"
    job = _best_seed(runs, arch, seed)
    study = _make_files(study, store, [job], (runtime,))
    (runs,) = _on(collect(study, store), job.dataset.name)
    (record,) = (run for run in runs.records[arch] if run.job.seed == job.seed)
    record = _with_export(store, record, runtime)
    failure = record.exports[runtime].failure
    if failure:
        advice = " Leave out --int8 to get the fp32 file." if int8 else ""
        raise Refusal(f"{job.title} has no {runtime} file: {failure}.{advice}")
    with _staging(out) as folder:
        promised = write_folder(folder, runs, record, runtime, _images(study, store, job))
    done = f"Exported {job.title} ({runtime}), trained on {source_of(job.dataset)}."
    return [*told, *verdict, *promised, f"{done} Try: cnnvit predict {quote(str(out))} IMAGE"]


def _under_todays_names(study: Study) -> tuple[Study, list[str]]:
    """Someone who has mended two swapped folders must not ship the swap."""
    datasets, told = [], []
    for dataset in study.datasets:
        names = todays_class_names(dataset, study.recipe.image_size, study)
        for then, now in zip(dataset.class_names, names, strict=True):
            if then != now:
                told.append(f"The class {then!r} is exported as {now!r}, which it is now called.")
        datasets.append(dataset.with_(class_names=names))
    return study.on(datasets), told


def _trained_part(study: Study, store: Store, arch: str) -> Study:
    """The study, if it can be reported. If not, this model alone, with the runs that it has."""
    if arch not in study.models:
        for candidate in study.candidates:
            if candidate.arch == arch.removesuffix(FROZEN):
                why = candidate.reason or "others did better"
                finalists = ", ".join(study.models)
                raise Refusal(f"{arch} is no finalist ({why}). These are: {finalists}.")
        raise Refusal(f"The study has no model {arch!r}. {nearest(arch, study.models)}")
    stages = all_stages(study)
    runs = [(job, store.find(job)) for job in store.jobs(study)]
    if all(run.is_complete and all(map(run.has_stage, stages)) for _, run in runs):
        return study
    lacking = {job.seed for job, run in runs if job.arch == arch and not run.is_complete}
    seeds = tuple(seed for seed in study.seeds if seed not in lacking)
    if not seeds or (study.search and seeds[0] != study.seeds[0]):
        return study
    least = {"sweep": (), "corruptions": False, "official_corruptions": None}
    evaluation = study.evaluation.model_copy(update=least | {"adaptation_images": 0})
    changes = {"models": {arch: study.models[arch]}, "seeds": seeds, "evaluation": evaluation}
    rule = Selection(normal=study.selection.normal, max_miss=study.selection.max_miss)
    return study.model_copy(update=changes | {"selection": rule, "budget": None})


def export_all(study: Study, store: Store, out: Path, dataset: str | None) -> list[str]:
    """Every run in each of the study's exported runtimes, to be timed on another machine."""
    _check(out)
    runtimes = study.evaluation.exports
    if not runtimes:
        raise Refusal(f"{study.path}: evaluation.exports is empty. Write [onnx] or [onnx, int8].")
    study, told = _under_todays_names(study)
    told += adopt(store, store.possible_jobs(study))
    chosen = _on(collect(study, store), dataset)
    _make_files(study, store, [run.job for e in chosen for run in e.all_records], runtimes)
    folders: dict[str, tuple[StudyRuns, ScoredRun, str]] = {}
    for runs in _on(collect(study, store), dataset):
        for run, runtime in product(runs.all_records, runtimes):
            record = _with_export(store, run, runtime)
            failure = record.exports[runtime].failure
            if failure:
                told.append(f"{record.job.title} has no {runtime} file: {failure}.")
            else:
                folders[f"{record.job.spec.folder_name}-{runtime}"] = runs, record, runtime
    if not folders:
        raise Refusal("\n".join(told))
    with _staging(out) as scratch:
        for name, chosen_file in folders.items():
            write_folder(scratch / name, *chosen_file, dataset=None)
        (scratch / SCRIPT).write_bytes(standalone_script())
    advice = f"On the target machine, in that folder: python {SCRIPT} --time timings.json"
    return [*told, f"Exported {counted(len(folders), 'file')}. {advice}"]


def _check(out: Path) -> None:
    if out.is_file() or (out.exists() and any(out.iterdir())):
        raise Refusal(f"{out} exists and is not an empty folder. Give --out a new one.")


def _on(every: list[StudyRuns], dataset: str | None) -> list[StudyRuns]:
    names = [runs.dataset.name for runs in every]
    if dataset not in (None, *names):
        raise Refusal(f"The study has no data set {dataset!r}. {nearest(dataset, names)}")
    return [runs for runs in every if dataset in (None, runs.dataset.name)]


def _best_seed(runs: StudyRuns, arch: str, seed: int | None) -> Job:
    if seed not in (None, *runs.study.seeds):
        raise Refusal(f"The study has no seed {seed}. It has {list(runs.study.seeds)}.")
    best = runs.best_run(arch).job
    return best if seed is None else best.with_seed(seed)


def _make_files(study: Study, store: Store, jobs: list[Job], runtimes: tuple[str, ...]) -> Study:
    """Returns the study with these runtimes among its exports."""
    exports = tuple(dict.fromkeys((*study.evaluation.exports, *runtimes)))
    evaluation = study.evaluation.model_copy(update={"exports": exports})
    study = study.model_copy(update={"evaluation": evaluation})
    check([(job, store.find(job)) for job in jobs])
    wanted = [job.spec for job in jobs]
    for job in store.jobs(study):
        run = store.find(job)
        if job.spec not in wanted or all(run.is_exported(study, each) for each in runtimes):
            continue
        if not (run / WEIGHTS).exists():
            raise Refusal(without_weights(run))
        from cnnvit.deploy.exports import export_runs  # ONNX takes seconds to import

        _images(study, store, job)  # into the cache. An fp32 file can be made without them.
        list(export_runs([(job, store.writable(job))]))
    return study


def _with_export(store: Store, record: ScoredRun, runtime: str) -> ScoredRun:
    run = store.find(record.job)
    export = run.export(runtime)
    if not export or run.lacks_file(runtime):
        raise Refusal(
            f"An {runtime} file of {record.job.title} needs the images that it was trained on, and "
            "those are not here. `cnnvit run` the study with their --data first."
        )
    return replace(record, exports=record.exports | {runtime: export})


def _images(study: Study, store: Store, job: Job) -> Dataset | None:
    """Those that the run was trained on, if they can be had."""
    with suppress(Refusal):
        if job.dataset.path:
            fetch_images(job.dataset, study)
    with suppress(Refusal):
        return open_own_split(job, store.find(job))
    return None


@contextmanager
def _staging(out: Path) -> Iterator[Path]:
    """A folder whose files are moved to `out` once they are all written."""
    out.parent.mkdir(parents=True, exist_ok=True)
    with writing(out), tempfile.TemporaryDirectory(dir=out.parent, prefix=".") as scratch:
        yield Path(scratch)
        out.mkdir(exist_ok=True)
        for made in list(Path(scratch).iterdir()):
            shutil.move(made, out)
