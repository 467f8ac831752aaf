"""A user's copy of a published record, and the record's own timings."""

import shutil

import pytest
from helpers import TINY

from cnnvit import time_study
from cnnvit.cli import main
from cnnvit.records.copies import copy_record
from cnnvit.records.run import WEIGHTS
from cnnvit.records.store import Store
from cnnvit.records.timings import comparable_timings, setting


def contents(run):
    files = (file for file in run.folder.rglob("*.*") if file.parent.name != "local")
    return {file.relative_to(run.folder): file.read_bytes() for file in files}


@pytest.fixture
def behind(tmp_path, study, trained, monkeypatch):
    """All runs but one are published, and the user's copy of the first lacks its timings."""
    monkeypatch.chdir(tmp_path)
    jobs, store = trained.jobs(study), Store(tmp_path / "runs")
    for run in map(trained.own, jobs[:-1]):
        copy_record(run, tmp_path / "reports/tiny/records" / run.folder.name, weights=True)
    record, copy = store.published(jobs[0]), store.writable(jobs[0])
    shutil.rmtree(copy / "timing")
    return store, copy, record


def test_publishing_an_old_copy_loses_nothing(behind, capsys):
    store, _, record = behind
    before = contents(record)
    assert main(["report", str(TINY), "--runs", str(store.folder), "--publish"]) == 1
    assert "missing seed" in capsys.readouterr().err
    del before[next(name for name in before if name.name == WEIGHTS)]  # tiny publishes none
    assert contents(record) == before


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
