"""Reads a study's records, or refuses with every reason why they may not be compared."""

from contextlib import suppress
from itertools import combinations, groupby

import numpy as np

from cnnvit.analysis.runs import ScoredRun, StudyRuns, TrainedRun
from cnnvit.errors import Refusal
from cnnvit.metrics import Array
from cnnvit.records.formats import Code, ExportRecord
from cnnvit.records.provenance import disagreements
from cnnvit.records.run import LOGIT, WEIGHTS, Key, RunFolder
from cnnvit.records.store import Store
from cnnvit.records.timings import comparable_timings
from cnnvit.records.verify import advice, differences, faults
from cnnvit.study.identity import Job
from cnnvit.study.schema import Study
from cnnvit.study.stages import all_stages, export_stages

Labels = dict[tuple[str, str], Array]


def collect(study: Study, store: Store) -> list[StudyRuns]:
    """The runs on each of the study's data sets."""
    found, reasons = [], []
    for dataset, group in groupby(store.jobs(study), lambda job: job.dataset):
        jobs, records = list(group), []
        labels: Labels = {}
        for job in jobs:
            try:
                records.append(_read(job, store, labels))
            except Refusal as error:
                reasons.append(f"{job.title}: {error}")
        reasons += _different_splits(records) + _different_source(records)
        if reasons:
            continue
        timings = comparable_timings([(job, store.find(job)) for job in jobs])
        by_arch = {arch: [r for r in records if r.job.arch == arch] for arch in study.models}
        trials: dict[str, list[TrainedRun]] = {}
        # Finding the winners has verified them.
        for trial in (trial for trial in store.trials(study) if trial.dataset == dataset):
            run = store.find(trial)
            trials.setdefault(trial.arch, []).append(
                TrainedRun(trial, run.completion(), run.history())
            )
        notes = _notes(records)
        as_run = jobs[0].study
        found.append(StudyRuns(as_run, dataset, by_arch, labels, timings, notes, trials, store))
    if reasons:
        raise Refusal("\n- ".join([f"{study.name} cannot be reported:", *reasons]))
    return found


_last_read: list[tuple[object, list[StudyRuns]]] = []


def collect_once(study: Study, store: Store) -> list[StudyRuns]:
    """As `collect`, but what was read last is reused while none of its files has changed.

    A kernel executes several of a report's notebooks, and each of them loads the report.
    """
    folders = [store.find(job).folder for job in store.possible_jobs(study)]
    files = {}
    for file in (file for folder in folders for file in folder.rglob("*")):
        with suppress(FileNotFoundError):  # a run that is training replaces its files
            found = file.stat()
            files[file] = found.st_size, found.st_mtime_ns, found.st_ctime_ns
    state = study, store, files
    if not _last_read or _last_read[0][0] != state:
        _last_read[:] = [(state, collect(study, store))]
    return list(_last_read[0][1])


def _read(job: Job, store: Store, labels: Labels) -> ScoredRun:
    run = store.find(job)
    if not run.is_complete:
        raise Refusal(_absence(job, run, store))
    if reasons := faults(run, job.spec):
        raise Refusal(f"{'; '.join(reason.rstrip('.') for reason in reasons)}. {advice(run)}")
    run.timings()  # so that a damaged one is listed with the other reasons
    completion, stages = run.completion(), all_stages(job.study)
    if lacking := [stage.name for stage in stages if not run.has_stage(stage)]:
        more = f" and {len(lacking) - 1} more" if len(lacking) > 1 else ""
        raise Refusal(
            f"{run.folder} lacks eval/{lacking[0]}.json{more}. `cnnvit run` evaluates it."
        )
    exports: dict[str, ExportRecord] = {}
    for runtime in job.study.exports_of(job.arch):  # a record without them still reports
        export = run.export(runtime)
        if export:
            exports[runtime] = export
            if not export.failure and run.is_scored(job.study, runtime):
                stages += export_stages(job.study, runtime)
    scores: dict[Key, dict[str, Array]] = {}
    temperatures, logits = {}, {}
    for stage in stages:
        found, done = run.read_scores(stage, completion.checksums[WEIGHTS])
        if done.temperature:
            temperatures[stage.variant] = done.temperature
        for key, columns in found.items():
            if not np.array_equal(labels.setdefault(key[1:], columns["label"]), columns["label"]):
                raise Refusal(f"different split: {stage.name} scored other images. {advice(run)}")
            del columns["label"]
            by_class = [columns.pop(name) for name in list(columns) if name.startswith(LOGIT)]
            if by_class:
                logits[key[:2]] = np.stack(by_class, axis=1)
            if "rank" in columns:
                columns["correct"] = columns["rank"] == 1
            scores[key] = columns
    scores = dict(sorted(scores.items()))
    history, folds = run.history(), run.folds()
    return ScoredRun(job, completion, history, scores, temperatures, exports, folds, logits)


def _absence(job: Job, run: RunFolder, store: Store) -> str:
    if run.folder.is_dir() and any(run.folder.glob("*.json")):
        state = "is still training" if run.is_busy else "has no complete.json"
        return f"partial attempt: {run.folder} {state}. `cnnvit run` finishes it."
    reason = "missing seed. `cnnvit run` trains it."
    for other in store.others():
        if other.folder.name.startswith(run.folder.name.rpartition("-")[0] + "-"):
            try:
                spec = other.spec()
            except Refusal:
                continue
            if spec.data == job.spec.data:
                why = "; ".join(differences(job.spec, spec))
                reason += f" {other.folder.name} does not count ({why})."
    return reason


def _different_splits(records: list[ScoredRun]) -> list[str]:
    return [
        f"{record.job.title}: different split: it held out other validation images than "
        f"{records[0].job.title}. `cnnvit run` with --retrain trains the older one again."
        for record in records
        if record.completion.data.split_digest != records[0].completion.data.split_digest
    ]


Version = tuple[str, Code]  # an arch, and code that trained it


def _versions(records: list[ScoredRun]) -> dict[Version, list[ScoredRun]]:
    made: dict[Version, list[ScoredRun]] = {}
    for record in records:
        for code in dict.fromkeys(attempt.code for attempt in record.attempts):
            made.setdefault((record.job.arch, code), []).append(record)
    return made


def _share_probe(a: list[ScoredRun], b: list[ScoredRun]) -> bool:
    return a[0].job.spec.recipe == b[0].job.spec.recipe


def _different_source(records: list[ScoredRun]) -> list[str]:
    """Compares each two versions of the code once, however many runs they made."""
    made = _versions(records)
    named = {
        version: f"{', '.join(run.job.title for run in runs)} ({version[1].fingerprint})"
        for version, runs in made.items()
    }
    return [
        f"different training source: {named[a]} against {named[b]}: {'; '.join(reasons)}. "
        "`cnnvit run` with --retrain trains anew those that today's code would not make."
        for a, b in combinations(made, 2)
        if _share_probe(made[a], made[b])
        # Before 0.4.0, which added the split, a probe was kept even if it could not be repeated.
        and (a[1].split or b[1].split or a[1].fingerprint != b[1].fingerprint)
        and (reasons := disagreements(a[1], b[1], same_model=a[0] == b[0]))
    ]


def _sources_note(records: list[ScoredRun]) -> str:
    """Says which versions of the code were held against each other, and which could not be."""
    made = _versions(records)
    pairs = [(a, b) for a, b in combinations(made, 2) if a[1].fingerprint != b[1].fingerprint]
    shared = [(a, b) for a, b in pairs if _share_probe(made[a], made[b])]
    count = len({code.fingerprint for _, code in made})
    told = [f"The runs were made by {count} versions of the training source."]
    if shared:
        of_models = any(a[0] == b[0] and a[1].model_probe and b[1].model_probe for a, b in shared)
        models = ", and so do a model's between its own runs" if of_models else ""
        told.append(f"Between runs of one recipe, the trainer's probes agree{models}.")
    if len(shared) < len(pairs):
        told.append("Runs of different recipes share no probe, so their code was not compared.")
    return " ".join(told)


def _notes(records: list[ScoredRun]) -> list[str]:
    attempts = [attempt for record in records for attempt in record.attempts]
    notes = []
    if len({attempt.code.fingerprint for attempt in attempts}) > 1:
        notes.append(_sources_note(records))
    if len({(attempt.hardware, attempt.precision) for attempt in attempts}) > 1:
        notes.append(
            "The runs were trained on different hardware or in different precisions. Their "
            "accuracies are compared, but their training speeds and memory are not."
        )
    return notes
