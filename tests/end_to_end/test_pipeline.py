"""The commands, as a user types them."""

import json
import os
import shutil
import sys

import nbformat
import pandas as pd
import pytest
from helpers import CNNVIT, ROOT, TINY, command, variant

import cnnvit
from cnnvit import places
from cnnvit.cli import main
from cnnvit.lock import locked
from cnnvit.pipeline.status import standings, summary
from cnnvit.records import run as files
from cnnvit.records.files import write_sealed
from cnnvit.records.formats import Progress
from cnnvit.records.store import Store

NETS = """
from torch import nn

class Brittle(nn.Linear):
    def forward(self, x):
        if len(x) > 10:  # it passes every check, and fails in training
            raise RuntimeError("out of luck")
        return super().forward(x.flatten(1))

def brittle(num_classes):
    return Brittle(192, num_classes)

def linear(num_classes):
    return nn.Sequential(nn.Flatten(), nn.Linear(192, num_classes))
"""
PAPERMILL = [sys.executable, "-m", "papermill", ROOT / "notebooks/train.ipynb"]


def test_publish_then_add_a_model_and_only_it_trains(tmp_path, store, monkeypatch):
    (project := tmp_path / "my project é {x}").mkdir()
    monkeypatch.chdir(project)
    (project / "nets.py").write_text(NETS)
    assert main(["init", "."]) == 0
    for copy in project.glob("notebooks/*.ipynb"):  # a study runs none of these
        notebook = nbformat.read(copy, 4)
        notebook.cells.append(nbformat.v4.new_code_cell("tried_this_once"))
        nbformat.write(notebook, copy)
    keys = "seeds: 11\npublish_weights: true\ntitle: <b>$5</b>\nevaluation: {corruptions: false}"
    first = variant(project, keys, "first")
    code, told = command(*CNNVIT, "run", "first.yaml", "--runs", store.folder, "--publish")
    assert code == 0 and "2 runs, 0 to train" in told, told
    published = project / "reports/first"
    assert "<h1>&lt;b&gt;$5&lt;/b&gt;</h1>" in (published / "report.html").read_text("utf-8")
    assert len(list(published.glob("records/*/best.safetensors"))) == 2
    assert not [*published.rglob("*gallery*"), *published.rglob("local")]
    before = {file: file.read_bytes() for file in published.rglob("*") if file.is_file()}
    assert not any(str(tmp_path).encode() in content for content in before.values())

    (project / "second.yaml").write_text(
        "extends: first.yaml\nmodels: {NA: {model: 'nets.py:linear'}}"
    )
    code, told = command(*CNNVIT, "run", "second.yaml", "--runs", "new runs")
    assert code == 0 and "3 runs, 1 to train" in told, told
    assert before == {file: file.read_bytes() for file in before}
    results = cnnvit.load_results("second")
    assert " ".join(results) == "arch dataset seed variant split condition metric value"
    assert set(results["arch"]) == {"cnn", "vit", "NA"}
    assert set(results["variant"]) == {
        *("base", "temperature", "bn-adapted", "bn-control"),
        *("onnx", "onnx-temperature", "int8", "int8-temperature"),
    }
    old = cnnvit.load_results(first.name)
    pd.testing.assert_frame_equal(results.head(len(old)), old)
    local = project / "reports/local/second"
    assert pd.read_csv(local / "timing.csv")["runtime"].value_counts()[["eager", "onnx"]].min() == 3
    assert list(local.glob("figures/gallery*.png"))


def test_a_failed_run_does_not_stop_the_others(tmp_path, trained):
    (tmp_path / "nets.py").write_text(NETS)
    study = variant(tmp_path, "seeds: 11\nmodels: {cnn: {model: 'nets.py:brittle', args: null}}")
    store = Store(tmp_path / "runs")
    code, told = command(*CNNVIT, "run", study.path, "--runs", store.folder, "--jobs", 1)
    assert code == 1 and "cnn seed 11 failed: RuntimeError: out of luck" in told
    assert [store.own(job).is_complete for job in store.jobs(study)] == [False, True]
    assert "Traceback" not in told


def test_a_misspelt_parameter_stops_bare_papermill_before_training(tmp_path):
    given = ["-p", "study", TINY, "-p", "sead", 29, "-p", "runs", tmp_path / "runs"]
    code, told = command(*PAPERMILL, tmp_path / "out.ipynb", *given)
    assert code != 0 and "no parameter 'sead'. Did you mean 'seed'?" in told
    assert not (tmp_path / "runs").exists()


def test_paths_mean_the_same_from_the_notebooks_folder(monkeypatch):
    def seen_from(folder):
        monkeypatch.chdir(folder)
        return cnnvit.load_study("tests/tiny.yaml").path, places.runs("my-runs")

    assert seen_from(ROOT) == seen_from(ROOT / "notebooks") == (TINY, ROOT / "my-runs")


def test_the_published_report_is_rebuilt_without_torch_or_data(tmp_path):
    (tmp_path / "torch.py").write_text("raise SystemExit('torch was imported')")
    path = os.pathsep.join(map(str, (tmp_path, ROOT)))
    bare = {**os.environ, "PYTHONPATH": path, "CNNVIT_CACHE": str(tmp_path / "cache")}
    (out := tmp_path / "out").mkdir()
    (out / "mine.txt").write_text("kept")
    code, told = command(*CNNVIT, "report", "paper", "--out", out, env=bare, cwd=ROOT)
    assert code == 0 and "Choose CNN." in told and (out / "mine.txt").exists(), told
    published = ROOT / "reports/paper"
    for name in ("results.csv", *(table.relative_to(out) for table in out.glob("tables/*.csv"))):
        pd.testing.assert_frame_equal(*(pd.read_csv(f / name) for f in (out, published)))
    assert 'href="essay.html"' in (out / "report.html").read_text("utf-8")
    assert "Why does the CNN fail under noise?" in (out / "essay.html").read_text("utf-8")
    for name in ("aggregate", "robustness", "select", "essay"):
        assert "papermill" not in json.dumps(nbformat.read(out / f"{name}.ipynb", 4))


def test_finished_runs_are_published_while_others_are_missing(
    tmp_path, study, store, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    shutil.rmtree(store.own(store.jobs(study)[0]).folder)
    assert main(["report", str(TINY), "--runs", str(store.folder), "--publish"]) == 1
    assert "cnn seed 11: missing seed" in capsys.readouterr().err
    assert len(list(tmp_path.glob("reports/tiny/records/*/complete.json"))) == 3
    assert not [*tmp_path.glob("reports/**/*.safetensors"), *tmp_path.glob("reports/**/*.html")]


def test_other_data_cannot_be_published_under_a_studys_name(capsys):
    assert main(["run", "paper", "--data", "digits", "--publish"]) == 1
    assert "cannot be published under its name" in capsys.readouterr().err


def test_status_gives_each_state_and_the_time_left(study, store, capsys):
    jobs = store.jobs(study)
    shutil.rmtree(store.own(jobs[1]).folder)
    for job, step, pace in ((jobs[0], 63, 1), (jobs[2], 30, 2), (jobs[3], 30, 2)):
        progress = Progress(step=step, steps=63, seconds_per_step=pace)
        write_sealed(store.own(job) / files.PROGRESS, progress)
        if step < 63:
            (store.own(job) / files.COMPLETE).unlink()
    with locked(store.own(jobs[3]) / files.LOCK, "busy"):
        rows = standings(store, jobs)
        assert main(["status", str(TINY), "--runs", str(store.folder)]) == 0
    assert [row.state for row in rows] == ["done", "missing", "interrupted", "running"]
    assert [row.seconds_left for row in rows] == pytest.approx([0, 63, 84, 66])
    assert "0:03:33 of training left, 1 at a time\n" in capsys.readouterr().out
    assert "; 0:01:24 of training left" in summary(rows, 3)  # the longest run cannot be shared

    for job in jobs[2:]:
        shutil.rmtree(store.own(job).folder)
    assert "; at least 0:01:03 of training left" in summary(standings(store, jobs), 1)
