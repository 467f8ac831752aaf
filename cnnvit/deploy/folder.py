"""`cnnvit export`: a folder that predicts and times without cnnvit or torch."""

import inspect
import json
import re
import shutil
import tempfile
from importlib import import_module
from pathlib import Path
from shlex import quote

from cnnvit.analysis.collect import collect
from cnnvit.analysis.evidence import Evidence, Record
from cnnvit.analysis.findings import Findings
from cnnvit.data.pixels import READING
from cnnvit.deploy import script
from cnnvit.errors import Refusal, counted, nearest, writing
from cnnvit.evaluation.review import adopt, check
from cnnvit.records.run import WEIGHTS
from cnnvit.records.store import Store
from cnnvit.records.verify import without_weights
from cnnvit.report.card import model_card
from cnnvit.report.verdict import recommendation
from cnnvit.study.datasets import NAMES
from cnnvit.study.identity import Job
from cnnvit.study.schema import Study

CARD = "README.md"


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
    adopted = adopt(store, store.possible_jobs(study))
    evidence, *others = _on(collect(study, store), dataset)
    if others:
        names = ", ".join(each.dataset.name for each in (evidence, *others))
        raise Refusal(f"{study.name} has several data sets. Add --dataset with one of: {names}.")
    runtime = "int8" if int8 or study.selection.runtime == "int8" else "onnx"
    chosen, verdict = recommendation(Findings(evidence))
    if not (arch := arch or chosen):
        raise Refusal("\n".join([*verdict, "To export one all the same, name it with --arch."]))
    if arch not in evidence.archs and evidence.screening and study.on_shelf(arch) in study.shelf:
        why = evidence.screening.models[study.on_shelf(arch)].dropped or "others did better"
        raise Refusal(f"{arch} is no finalist ({why}). These are: {', '.join(evidence.archs)}.")
    if arch not in evidence.archs:
        raise Refusal(f"The study has no model {arch!r}. {nearest(arch, evidence.archs)}")
    job = _best_seed(evidence, arch, seed)
    study = _make_files(study, store, [job], (runtime,))
    (evidence,) = _on(collect(study, store), job.dataset.name)
    (record,) = (run for run in evidence.records[job.arch] if run.job.seed == job.seed)
    if failure := record.exports[runtime].failure:
        raise Refusal(f"{job.title} has no {runtime} file: {failure}.")
    _write(out, store, {"": (evidence, record, runtime)})
    other = ", which is not the study's choice" * (arch != chosen)
    done = f"Exported {job.title} ({runtime}){other}. Try: cnnvit predict {quote(str(out))} IMAGE"
    return [*adopted, *verdict, done]


def export_all(study: Study, store: Store, out: Path, dataset: str | None) -> list[str]:
    """Every run in each of the study's exported runtimes, to be timed on another machine."""
    _check(out)
    if not (runtimes := study.evaluation.exports):
        raise Refusal(f"{study.path}: evaluation.exports is empty. Write [onnx] or [onnx, int8].")
    told = adopt(store, store.possible_jobs(study))
    chosen = _on(collect(study, store), dataset)
    _make_files(study, store, [run.job for e in chosen for run in e.all_records], runtimes)
    folders: dict[str, tuple[Evidence, Record, str]] = {}
    for evidence in _on(collect(study, store), dataset):
        for record, runtime in ((run, r) for run in evidence.all_records for r in runtimes):
            if failure := record.exports[runtime].failure:
                told.append(f"{record.job.title} has no {runtime} file: {failure}.")
            else:
                folders[f"{record.job.spec.folder_name}-{runtime}"] = evidence, record, runtime
    if not folders:
        raise Refusal("\n".join(told))
    _write(out, store, folders)
    advice = f"On the target machine, in that folder: python {script.SCRIPT} --time timings.json"
    return [*told, f"Exported {counted(len(folders), 'file')}. {advice}"]


def _check(out: Path) -> None:
    if out.is_file() or (out.exists() and any(out.iterdir())):
        raise Refusal(f"{out} exists and is not an empty folder. Give --out a new one.")


def _on(every: list[Evidence], dataset: str | None) -> list[Evidence]:
    names = [evidence.dataset.name for evidence in every]
    if dataset not in (None, *names):
        raise Refusal(f"The study has no data set {dataset!r}. {nearest(dataset, names)}")
    return [evidence for evidence in every if dataset in (None, evidence.dataset.name)]


def _best_seed(evidence: Evidence, arch: str, seed: int | None) -> Job:
    if seed not in (None, *evidence.study.seeds):
        raise Refusal(f"The study has no seed {seed}. It has {list(evidence.study.seeds)}.")
    return (
        evidence.best_run(arch).job if seed is None else evidence.best_run(arch).job.with_seed(seed)
    )


def _make_files(study: Study, store: Store, jobs: list[Job], runtimes: tuple[str, ...]) -> Study:
    """Returns the study with these runtimes among its exports."""
    exports = tuple(dict.fromkeys((*study.evaluation.exports, *runtimes)))
    study = study.model_copy(
        update={"evaluation": study.evaluation.model_copy(update={"exports": exports})}
    )
    check([(job, store.find(job)) for job in jobs])
    for job in (j for j in store.jobs(study) if j.spec in [wanted.spec for wanted in jobs]):
        if not (store.find(job) / WEIGHTS).exists():
            raise Refusal(without_weights(store.find(job)))
        if not all(store.find(job).is_exported(study, runtime) for runtime in runtimes):
            from cnnvit.deploy.exports import export_runs  # ONNX takes seconds to import

            list(export_runs([(job, store.writable(job))]))
        if not all(store.find(job).is_exported(study, runtime) for runtime in runtimes):
            raise Refusal(
                f"Exporting {job.title} needs the images of {job.dataset.name}, which are not in "
                "the cache. `cnnvit run` the study with --data PATH first."
            )
    return study


def _write(out: Path, store: Store, folders: dict[str, tuple[Evidence, Record, str]]) -> None:
    out.parent.mkdir(parents=True, exist_ok=True)
    with writing(out), tempfile.TemporaryDirectory(dir=out.parent, prefix=".") as scratch:
        for name, (evidence, record, runtime) in folders.items():
            (folder := Path(scratch, name)).mkdir(exist_ok=True)
            shutil.copyfile(store.find(record.job).export_file(runtime), folder / script.MODEL)
            (folder / script.SCRIPT).write_bytes(standalone_script())
            (folder / script.ABOUT).write_bytes(_about(evidence, record, runtime).encode())
            (folder / CARD).write_bytes(model_card(evidence, record, runtime).encode())
        Path(scratch, script.SCRIPT).write_bytes(standalone_script())
        out.mkdir(exist_ok=True)
        for made in list(Path(scratch).iterdir()):
            shutil.move(made, out)


def standalone_script() -> bytes:
    """The script, with the source of each module of cnnvit in place of its import."""

    def source(found: re.Match[str]) -> str:
        return inspect.getsource(import_module(found[1])) + "\n"

    imports = r"^from (cnnvit\S+) import (?:\([^)]*\)|.*)$"
    return re.sub(imports, source, inspect.getsource(script), flags=re.MULTILINE).encode()


def _about(evidence: Evidence, record: Record, runtime: str) -> str:
    job, export = record.job, record.exports[runtime]
    done = record.completion
    steps = job.spec.recipe.fed(done.normalisation).model_dump(
        include={"image_size", "mean", "std"}
    )
    # Built-in data reads the same either way, so its models get today's conversion.
    steps["reading"] = READING if job.dataset.name in NAMES else done.data.reading
    steps["depth"] = done.data.depth
    about = {
        "format": script.FORMAT,
        "study": evidence.study.name,
        "arch": job.arch,
        "seed": job.seed,
        "run": job.spec.id,
        "runtime": runtime,
        "sha256": export.checksum,
        "preprocessing": steps,
        "temperature": record.temperatures[runtime],
        "log_prior": done.log_prior or 0,
        "timing": evidence.study.evaluation.timing.model_dump(),
        "classes": evidence.data.classes,
    }
    return json.dumps(about, indent=1, ensure_ascii=False) + "\n"
