"""A user's copy of a published record, after the record has gained results."""

import shutil

import pytest
from helpers import TINY, reseal

from cnnvit import time_study
from cnnvit.cli import main
from cnnvit.lock import locked
from cnnvit.pipeline.plan import Plan, find_datasets
from cnnvit.records.copies import copy_record
from cnnvit.records.formats import Completion, ExportRecord
from cnnvit.records.run import COMPLETE, LOCK, WEIGHTS
from cnnvit.records.store import Store
from cnnvit.records.timings import comparable_timings, setting
from cnnvit.study.stages import all_stages, export_stages


def contents(run):
    files = (file for file in run.folder.rglob("*.*") if file.parent.name != "local")
    return {file.relative_to(run.folder): file.read_bytes() for file in files}


@pytest.fixture
def behind(tmp_path, study, trained, monkeypatch):
    """All runs but one are published, and the user's copy of the first has only its training."""
    monkeypatch.chdir(tmp_path)
    jobs, store = trained.jobs(study), Store(tmp_path / "runs")
    for run in map(trained.own, jobs[:-1]):
        copy_record(run, tmp_path / "reports/tiny/records" / run.folder.name, weights=True)
    record, copy = store.published(jobs[0]), store.writable(jobs[0])
    for name in ("eval", "exports", "timing"):
        shutil.rmtree(copy / name)
    return store, copy, record


def test_a_run_does_not_redo_what_the_record_has_gained(study, behind):
    store, copy, record = behind
    plan = Plan(study, find_datasets(study, []), store, retrain=False)
    assert plan.lacking(plan.jobs[:1]) == len(all_stages(study))
    plan.check()
    assert plan.lacking(plan.jobs[:1]) == plan.unscored(plan.jobs[:1]) == 0
    assert record.timings() and not copy.timings()


def test_publishing_an_old_copy_loses_nothing(behind, capsys):
    store, _, record = behind
    before = contents(record)
    assert main(["report", str(TINY), "--runs", str(store.folder), "--publish"]) == 1
    assert "missing seed" in capsys.readouterr().err
    del before[next(name for name in before if name.name == WEIGHTS)]  # tiny publishes none
    assert contents(record) == before


def test_a_copy_keeps_its_own_results_and_replaces_a_half_written_one(study, behind):
    store, copy, record = behind
    own, half = all_stages(study)[:2]
    weights = copy.completion().checksums[WEIGHTS]
    copy.write_stage(own, record.read_stage(own, weights)[0].head(3), weights)
    (copy / f"eval/{half.name}.parquet").write_bytes(b"from an interrupted evaluation")
    store.catch_up(study)
    assert len(copy.read_stage(own, weights)[0]) == 3
    assert copy.read_stage(half, weights)[0].equals(record.read_stage(half, weights)[0])


def test_scores_of_another_int8_file_are_left_out(study, behind):
    store, copy, record = behind
    shutil.copytree(record / "exports", copy / "exports")
    reseal(copy / "exports/int8.json", ExportRecord, checksum="0" * 64)
    store.catch_up(study)
    stages = export_stages(study, "int8")
    assert all(map(record.has_stage, stages)) and not any(map(copy.has_stage, stages))
    assert copy.is_scored(study, "onnx")


def test_a_copy_in_use_or_of_other_weights_is_left_alone(study, behind):
    store, copy, record = behind
    before = contents(copy)
    with locked(copy / LOCK):
        store.catch_up(study)
    reseal(record / COMPLETE, Completion, checksums={WEIGHTS: "0" * 64})
    store.catch_up(study)
    assert contents(copy) == before


def test_published_timings_of_like_hardware_are_made_anew_once(
    tmp_path, study, trained, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    jobs, store = trained.jobs(study), Store(tmp_path / "runs")
    for run in map(trained.own, jobs):
        copy_record(run, tmp_path / "reports/tiny/records" / run.folder.name, weights=True)

    def newest():
        return setting(comparable_timings([(job, store.find(job)) for job in jobs])[0])

    sittings = [newest()]
    for _ in range(2):
        time_study(TINY, runs=store.folder, device="cpu")
        sittings.append(newest())
    published, first, second = sittings
    assert published.hardware == first.hardware
    assert published.measured < first.measured == second.measured
