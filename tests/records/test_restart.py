"""A run whose checkpoint is lost says so, starts again, and is reported as it was finally made."""

import shutil
from types import SimpleNamespace

import pytest
from helpers import TINY, complete_study, cpu, interrupt, train

import cnnvit
from cnnvit.analysis.collect import collect
from cnnvit.cli import main
from cnnvit.pipeline.plan import Plan
from cnnvit.pipeline.status import standings
from cnnvit.records import run as files
from cnnvit.report.report import Report
from cnnvit.training import attempt

NOTICE = "cnn seed 11 has lost its local/checkpoint.pt, so it trains from the start."


@pytest.fixture
def job(study, store):
    """Two of its three epochs were trained in bf16. The study's other runs are in fp32."""
    job = store.jobs(study)[0]
    shutil.rmtree(store.own(job).folder)
    interrupt(job, store, cpu("bf16"), 2)
    return job


@pytest.mark.parametrize(("lost", "share"), [(False, 2 / 3), (True, 0)])
def test_every_command_tells_of_a_lost_checkpoint(study, store, job, capsys, lost, share):
    if lost:
        (store.own(job) / files.CHECKPOINT).unlink()
    assert standings(store, [job])[0].share == pytest.approx(share)
    assert (NOTICE in Plan(study, store).describe()) == lost
    assert main(["status", str(TINY), "--runs", str(store.folder)]) == 0
    assert (NOTICE in capsys.readouterr().out) == lost
    cnnvit.plan_run(study, "cnn", 11, runs=store.folder).train(device="cpu")
    assert (NOTICE in capsys.readouterr().out) == lost


@pytest.mark.parametrize(("lost", "told"), [(False, [2, "bf16; fp32"]), (True, [1, "fp32"])])
def test_a_report_describes_only_the_attempts_that_made_the_run(study, store, job, lost, told):
    if lost:
        (store.own(job) / files.CHECKPOINT).unlink()
    (evidence,) = collect(study, complete_study(study, store))
    table = Report([evidence]).tables["provenance"]
    assert table[["Attempts", "Precision"]].iloc[0].tolist() == told
    assert any("different precisions" in note for note in evidence.notes) != lost


def test_a_run_that_lost_its_attempts_after_its_last_epoch_still_reports(study, store):
    run = store.own(job := store.jobs(study)[0])
    for name in (files.COMPLETE, files.ATTEMPTS):
        (run / name).unlink()
    assert [attempt.number for attempt in train(job, store).completion().attempts] == [2]
    (evidence,) = collect(study, store)
    assert Report([evidence]).runs["trained_on"].str.contains("fp32").tolist() == [True] * 4


def test_the_pace_leaves_out_what_the_first_step_sets_up(study, store, job, monkeypatch):
    now, real = [0], attempt.fit

    def slow_to_start(*arguments):
        now[0] += 100  # as a compiler is
        for step in real(*arguments):
            now[0] += 1
            yield step

    monkeypatch.setattr(attempt, "fit", slow_to_start)
    monkeypatch.setattr(attempt, "time", SimpleNamespace(monotonic=lambda: now[0]))
    assert {p.seconds_per_step for p in attempt.train_run(job, store.own(job), cpu())} == {1}
