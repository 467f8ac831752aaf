"""The subcommands of `cnnvit`. Each imports what it needs, so that --help is instant."""

import json
import shutil
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, BadParameter, Exit, Typer

from cnnvit import places
from cnnvit.errors import Refusal
from cnnvit.options import (
    OTHER_DATA,
    Exclude,
    Export,
    FileMib,
    Group,
    Image,
    Json,
    Label,
    Latency,
    MaxMiss,
    Normal,
    Out,
    Params,
    PathName,
    Publish,
    Quick,
    RanOn,
    Runs,
    Skip,
    StudyName,
    absolute_path,
    data_source,
    flag,
    option,
    to_minutes,
    whole_number,
)

if TYPE_CHECKING:
    from cnnvit.records.store import Store
    from cnnvit.study.schema import Study

AUDIT_PIXELS = 32  # the command shows no image
RETRAIN = "ignore published records, and train anew the runs whose code has changed"
TIME = "a job's limit, as for sbatch, after which it is requeued; default: 4:00:00"
TIMINGS = "add another machine's timings, from an export's predict.py"

app = Typer(
    help="Under this budget, on these images, which classifier should I use?",
    add_completion=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


@app.command()
def init(folder: PathName) -> None:
    """Copy the notebooks, and a study file to edit, into a folder. Nothing is replaced."""
    notebooks = sorted((places.SHIPPED / "notebooks").glob("[!.]*.*"))
    copies = {Path(folder, "notebooks", file.name): file for file in notebooks}
    copies[Path(folder, "params", "my-study.yaml")] = places.PACKAGE / "my-study.yaml"
    if kept := [str(target.relative_to(folder)) for target in copies if target.exists()]:
        print(f"Kept as they were: {', '.join(kept)}")
    for target, source in copies.items():
        if not target.exists():
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, target)
    if not (ignored := Path(folder, ".gitignore")).exists():
        ignored.write_text("/runs/\n/reports/local/\n.ipynb_checkpoints/\n")
    print(f"{folder} has the notebooks, and a study to edit in params/my-study.yaml. From there:")
    print("    jupyter lab notebooks/tour.ipynb")
    print("    cnnvit run demo        # a few minutes, and no download")
    print("    cnnvit run my-study")


@app.command()
def run(
    study: StudyName,
    data: Annotated[list[str] | None, OTHER_DATA] = None,
    image: Image = None,
    label: Label = None,
    group: Group = None,
    exclude: Exclude = None,
    skip_broken: Skip = False,
    quick: Quick = False,
    max_params: Params = None,
    max_file_mib: FileMib = None,
    max_latency_ms: Latency = None,
    normal: Normal = None,
    max_miss: MaxMiss = None,
    runs: Runs = None,
    out: Out = None,
    publish: Publish = False,
    jobs: Annotated[int | None, option("N", "runs at once; default: automatic", min=1)] = None,
    retrain: Annotated[bool, flag("--retrain", RETRAIN)] = False,
    slurm: Annotated[bool, flag("--slurm", "submit the work to a cluster, and return")] = False,
    partition: Annotated[str | None, option("NAME", "default: the cluster's")] = None,
    minutes: Annotated[int | None, option("TIME", TIME, "--time", parser=to_minutes)] = None,
    gpus: Annotated[int | None, option("N", "for each Slurm job; default: 0", min=0)] = None,
    cpus: Annotated[int | None, option("N", "for each Slurm job; default: 1", min=1)] = None,
) -> None:
    """Train, evaluate and time what a study lacks, then report."""
    _check_one_place(out, publish)
    flags = _reading(image, label, group, exclude, skip_broken)
    flags |= _choosing(quick, max_params, max_file_mib, max_latency_ms, normal, max_miss)
    asked = _given(partition=partition, minutes=minutes, gpus=gpus, cpus=cpus)
    if asked and not slurm:
        raise Refusal("--partition, --time, --gpus and --cpus are for a cluster: add --slurm.")
    if slurm and not find_spec("submitit"):
        raise Refusal("--slurm needs submitit: pip install submitit")
    from cnnvit.pipeline.execute import TORCH, Kernels

    with Kernels() as kernels:
        kernels.first(1, TORCH)  # it imports torch while this process does its own imports
        from cnnvit.pipeline.run import make_plan, run_here
        from cnnvit.study.load import load_study, with_flags

        if slurm:
            from cnnvit.pipeline.slurm import Resources, check_cluster, submit_study

            check_cluster(places.runs(runs))
        flagged = with_flags(load_study(study), flags)
        plan = make_plan(flagged, data or [], runs, retrain, out, publish, kernels)
        if slurm:
            submit_study(plan, Resources(**asked, at_once=jobs or Resources.at_once), kernels)
        else:
            run_here(plan, jobs, kernels)


@app.command()
def report(
    study: StudyName,
    data: RanOn = None,
    runs: Runs = None,
    out: Out = None,
    publish: Publish = False,
    timings: Annotated[list[Path] | None, option("FILE", TIMINGS)] = None,
) -> None:
    """Rebuild the report from records, without torch or the data."""
    _check_one_place(out, publish)
    from cnnvit.pipeline.execute import REPORT, Kernels

    with Kernels() as kernels:
        kernels.first(2, REPORT)  # they do their imports while this process does its own
        from cnnvit.deploy.device_timings import take_timings
        from cnnvit.pipeline.plan import Plan
        from cnnvit.pipeline.run import report

        resolved, store = _open(study, runs, data)
        for path in timings or ():
            print(f"Added the timings of {take_timings(resolved, store, path)}")
        report(Plan(resolved, store, out=Path(out) if out else None, publish=publish), kernels)


@app.command()
def status(
    study: StudyName,
    data: Annotated[str | None, OTHER_DATA] = None,
    image: Image = None,
    label: Label = None,
    group: Group = None,
    exclude: Exclude = None,
    skip_broken: Skip = False,
    quick: Quick = False,
    max_params: Params = None,
    max_file_mib: FileMib = None,
    max_latency_ms: Latency = None,
    normal: Normal = None,
    max_miss: MaxMiss = None,
    runs: Runs = None,
) -> None:
    """Show where each run stands, and the time left. Before a screen, what it would take."""
    from cnnvit.pipeline.overview import describe_study
    from cnnvit.records.store import Store
    from cnnvit.study.load import load_study

    flags = _reading(image, label, group, exclude, skip_broken)
    flags |= _choosing(quick, max_params, max_file_mib, max_latency_ms, normal, max_miss)
    print(*describe_study(load_study(study), Store(places.runs(runs)), data, flags), sep="\n")


@app.command()
def match(
    study: StudyName,
    arch: Annotated[str, Argument(help="the model to change")],
    free: Annotated[list[str], Argument(help="its arguments that may change, such as width depth")],
    to: Annotated[str | None, option("ARCH", "the model to match; default: the others")] = None,
    params: Annotated[
        int | None, option("N", "or this many parameters", parser=whole_number)
    ] = None,
    macs: Annotated[
        int | None, option("N", "or this many MACs, or both", parser=whole_number)
    ] = None,
    data: Annotated[str | None, OTHER_DATA] = None,
    runs: Runs = None,
) -> None:
    """Find arguments that give one model the others' budget."""
    from cnnvit.api.budget import match_model

    print(found := match_model(study, arch, free, to, data, runs, params=params, macs=macs))
    raise Exit(0 if found.matched else 1)


@app.command()
def export(
    study: StudyName,
    out: Annotated[str, option("DIR", "a new folder", parser=absolute_path)],
    arch: Annotated[str | None, option("NAME", "default: the selected model")] = None,
    seed: Annotated[int | None, option("N", "default: the best on validation images")] = None,
    data: RanOn = None,
    dataset: Annotated[str | None, option("NAME", "if the study has several")] = None,
    int8: Annotated[bool, flag("--int8", "the quantised file")] = False,
    every: Annotated[bool, flag("--all", "every run's files, to time elsewhere")] = False,
    runs: Runs = None,
) -> None:
    """Write a model as a folder that needs neither cnnvit nor torch."""
    from cnnvit.api.export import export_all, export_one

    if every and (arch or seed is not None or int8):
        raise Refusal("--all exports every model, seed and runtime: leave out the other choices.")
    resolved, store = _open(study, runs, data, arch)
    if every:
        told = export_all(resolved, store, Path(out), dataset)
    else:
        told = export_one(resolved, store, Path(out), dataset, arch, seed, int8)
    print(*told, sep="\n")
    print(f"Folder: {out}")


@app.command()
def predict(
    folder: Export,
    images: Annotated[list[Path], Argument(help="files, or folders of them", readable=False)],
    as_json: Json = False,
    as_csv: Annotated[bool, flag("--csv", "print a table, the doubtful images first")] = False,
    heatmaps: Annotated[Path | None, option("DIR", "draw each answer's evidence there")] = None,
) -> None:
    """Label images with an exported model."""
    from cnnvit.deploy.labelling import predict

    raise Exit(predict(folder, images, as_json, as_csv, heatmaps))


@app.command()
def score(
    folder: Export,
    data: Annotated[str, Argument(parser=data_source, help="labelled images, in any layout")],
    against: Annotated[Path | None, option("OLD", "another export, to compare with")] = None,
    image: Image = None,
    label: Label = None,
    group: Group = None,
    exclude: Exclude = None,
    skip_broken: Skip = False,
    as_json: Json = False,
) -> None:
    """Score an exported model on all of a labelled set."""
    from cnnvit.analysis.scoring import in_words
    from cnnvit.api.score import score_export

    found = score_export(folder, data, against, _reading(image, label, group, exclude, skip_broken))
    print(json.dumps(found, indent=1) if as_json else "\n".join(in_words(found)))


@app.command()
def data(
    path: Annotated[str, Argument(parser=data_source)],
    image: Image = None,
    label: Label = None,
    group: Group = None,
    exclude: Exclude = None,
    as_json: Json = False,
) -> None:
    """Audit a data set: classes, counts, and each problem with its remedy."""
    from cnnvit.analysis.results import write_csv
    from cnnvit.api.audit import audit_data

    keys = _given(image=image, label=label, group=group, exclude=exclude)
    audit = audit_data(path, **keys, image_size=AUDIT_PIXELS)
    print(json.dumps(audit.as_json(), indent=1) if as_json else audit)
    if not as_json and len(audit.problems):
        # Never beside the data, where it would be taken for a table of labels.
        file = places.cache() / "audits" / f"{audit.name.name}-{audit.name.digest[:6]}.csv"
        file.parent.mkdir(exist_ok=True)
        write_csv(audit.problems, file)
        print(f"The whole list: {file}")


def _given(**values: Any) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}


def _reading(
    image: str | None, label: str | None, group: str | None, exclude: list[str] | None, skip: bool
) -> dict[str, Any]:
    """The study keys that these flags set."""
    return _given(image=image, label=label, group=group, exclude=exclude, skip_broken=skip or None)


def _choosing(
    quick: bool,
    params: int | None,
    file_mib: float | None,
    latency_ms: float | None,
    normal: str | None,
    max_miss: float | None,
) -> dict[str, Any]:
    """The study keys that these flags set."""
    limits = _given(max_params=params, max_file_mib=file_mib, max_latency_ms=latency_ms)
    limits |= _given(normal=normal, max_miss=max_miss)
    return _given(selection=limits or None, screen={"quick": True} if quick else None)


def _check_one_place(out: str | None, publish: bool) -> None:
    if out and publish:
        raise BadParameter("give --out or --publish, but not both")


def _open(
    study: str, runs: str | None, data: str | None, arch: str | None = None
) -> tuple["Study", "Store"]:
    """Says so where this may not be the data that the user has in mind."""
    from cnnvit.records.resolved import open_study, resolutions, sources_of
    from cnnvit.study.load import load_study

    resolved, store = open_study(study, runs, data, arch)
    newest = next(resolutions(load_study(study), store, by_command=True), resolved)
    if not data and sources_of(newest) != sources_of(resolved):
        print(f"This is on {sources_of(resolved)}. For {sources_of(newest)}, add --data with it.")
    if any(dataset.files_digest for dataset in resolved.datasets):
        from cnnvit.pipeline.overview import changed_data

        for line in changed_data(resolved):
            print(line)
    return resolved, store
