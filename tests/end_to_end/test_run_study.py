"""`cnnvit.run_study`, as a notebook calls it, and the command's own manners."""

import sys
from types import SimpleNamespace

import psutil
import pytest
from helpers import ROOT, TINY, variant, wait_for
from jupyter_client.manager import run_kernel

import cnnvit
from cnnvit.cli import main
from cnnvit.errors import Refusal
from cnnvit.pipeline import run as driver
from cnnvit.records import run as files
from cnnvit.records.store import Store


def test_the_function_and_the_command_make_one_plan(tmp_path, monkeypatch):
    """From notebooks/, a function's paths start at the project, and a command's where it is."""
    (tmp_path / "notebooks").mkdir()
    (tmp_path / "notebooks/train.ipynb").touch()
    monkeypatch.chdir(tmp_path / "notebooks")
    asked, loaded = [], []

    def run_here(plan, jobs, _):
        asked.append((plan, jobs))
        return plan.study, None

    monkeypatch.setattr(driver, "run_here", run_here)
    reports = SimpleNamespace(load_report=lambda study, runs: loaded.append((study, runs)) or "it")
    monkeypatch.setitem(sys.modules, "cnnvit.report.report", reports)
    study = cnnvit.load_study(TINY, seeds=[5])
    assert cnnvit.run_study(study, "digits", "mine", "page", jobs="2", retrain=True) == "it"
    monkeypatch.chdir(tmp_path)
    flags = ["--data", "digits", "--runs", "mine", "--out", "page", "--jobs", "2", "--retrain"]
    assert main(["run", str(study.path), *flags]) == 0
    assert asked[0] == asked[1] and asked[0][0].out == tmp_path / "page"
    assert loaded == [(asked[0][0].study, tmp_path / "mine")]


@pytest.mark.parametrize(
    ("keys", "told"),
    [
        ({"job": 2}, "Did you mean 'jobs'"),
        ({"jobs": 0}, r"(?s)jobs cannot be 0.*cnnvit.run_study\("),
        ({"out": "page", "publish": True}, "leave out"),
        ({"data": ["digits", "digits"]}, "the same name or the same images"),
    ],
)
def test_a_wrong_argument_is_refused(keys, told):
    with pytest.raises(Refusal, match=told):
        cnnvit.run_study(TINY, **keys)


def test_an_interrupt_in_a_kernel_stops_the_children_and_says_one_line(tmp_path):
    study = variant(tmp_path, "seeds: 11\nmodels: {vit: null}\nrecipe: {epochs: 5000}")
    store = Store(tmp_path / "runs")
    run = store.own(*store.jobs(study))
    cell = f"import cnnvit; cnnvit.run_study({str(study.path)!r}, runs={str(store.folder)!r})"
    shown, family = [], []

    def watch(message):
        shown.append(message["content"])
        if not family and "cnn seed 11" in shown[-1].get("text", ""):
            wait_for((run / files.CHECKPOINT).exists)
            family.extend(kernel.children(recursive=True))
            kernel.send_signal(2)

    with run_kernel(cwd=ROOT / "notebooks") as client:
        kernel = psutil.Process(client.parent.provisioner.pid)
        client.execute_interactive(cell, output_hook=watch, timeout=300)
        wait_for(lambda: not any(map(is_alive, family)), 20)
    (error,) = (content for content in shown if "traceback" in content)
    assert error["traceback"] == ["Stopped. What was saved is kept, and the same call resumes."]
    assert family and not run.is_busy
    streams = [content for content in shown if "text" in content]
    assert {content["name"] for content in streams} == {"stdout"}
    assert "".join(content["text"] for content in streams).count("\n") == 1  # the bar is redrawn


def is_alive(process):
    return process.is_running() and process.status() != psutil.STATUS_ZOMBIE


@pytest.mark.parametrize(
    "words",
    ["", "run", "run demo --jobs 0", "run demo --time 1", "report demo --out page --publish"],
)
def test_wrong_usage_ends_with_status_2(words, capsys):
    assert main(words.split()) == 2
    assert "Usage: cnnvit" in capsys.readouterr().err
