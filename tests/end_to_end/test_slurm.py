"""`cnnvit run --slurm`, against a real Slurm."""

import pickle
import shutil

import pytest
from helpers import CNNVIT, TINY, command, train, variant, wait_for
from one_node import IS_INSTALLED, one_node, queued

from cnnvit.cli import main
from cnnvit.pipeline.plan import Plan
from cnnvit.pipeline.slurm import Resources, Task
from cnnvit.records import run as files
from cnnvit.records.store import Store
from cnnvit.training.device import choose_machine

SLOW_CNN = """
import time
from torch import nn

class Slow(nn.Linear):
    def forward(self, x):
        if self.training and len(x) == 64 and __import__("os").environ.get("SLURM_JOB_ID"):
            time.sleep(0.03)  # so that there is time to requeue it
        return super().forward(x.flatten(1))

def make(num_classes):
    return nn.Sequential(nn.Dropout(0.1), Slow(192, num_classes))
"""


@pytest.fixture
def cluster(tmp_path_factory, monkeypatch):
    if not IS_INSTALLED:
        pytest.skip("needs slurmctld, slurmd and slurm-client")
    with one_node(tmp_path_factory.mktemp("slurm"), monkeypatch.setenv):
        yield


def test_a_study_survives_requeues_and_nothing_is_submitted_twice(
    tmp_path, trained, cluster, monkeypatch, capsys
):
    (project := tmp_path / "my project é").mkdir()
    monkeypatch.chdir(project)
    (project / "nets.py").write_text(SLOW_CNN)
    study = variant(
        project,
        "models: {cnn: {model: 'nets.py:make', args: null}, vit: null}\nrecipe: {epochs: 12}\n"
        "evaluation: {corruptions: false, exports: []}",
    )
    store = Store(project / "runs")
    first, second = jobs = store.jobs(study)
    where = [str(study.path), "--runs", str(store.folder)]
    run = ["run", *where, "--slurm", "--partition", "main", "--time", "0:20:00", "--jobs", "1"]
    code, told = command(*CNNVIT, *run)
    assert code == 0 and "Submitted 2 of them as job 1," in told, told
    assert "TimeLimit=00:20:00" in command("scontrol", "show", "job", "1_1")[1]

    def epochs(job):
        history = store.own(job) / files.HISTORY
        return len(history.read_text().splitlines()) - 1 if history.exists() else 0

    wait_for(lambda: epochs(first) >= 2)
    assert command("scontrol", "requeue", "1_0")[0] == 0
    wait_for(lambda: epochs(second) >= 1)
    assert main(["status", *where]) == 0
    told = capsys.readouterr().out
    assert "1 queued, 1 running" in told and "job 3 is queued (Dependency)" in told, told
    # This is the warning that Slurm gives as a job's time runs out.
    assert command("scancel", "--signal=USR2", "1_1")[0] == 0
    assert main(run) == 0 and "Nothing new to submit" in capsys.readouterr().out
    assert sorted(number for number, *_ in queued()) == ["1_0", "1_1", "2", "3"]

    wait_for(lambda: not queued(), 400)
    assert main(["status", *where]) == 0
    told = capsys.readouterr().out
    assert "2 done" in told and f"Report: {project}/reports/local/mine/report.html" in told, told
    assert (project / "reports/local/mine/report.html").is_file()
    assert len(list(store.folder.glob("slurm/*-time-*/*_log.out"))) == 1  # one task, not one a core
    for job in jobs:
        whole = train(job, Store(tmp_path / "whole"), choose_machine())
        assert store.own(job).checked(files.WEIGHTS) == whole.checked(files.WEIGHTS)
        assert set(store.own(job).history()["attempt"]) == {1, 2}
        assert [timing.runtime for timing in store.own(job).timings()] == ["eager"]

    monkeypatch.setattr("cnnvit.pipeline.run.write_report", lambda *_: ("Rebuilt", "here"))
    assert main(run) == 0 and "Rebuilt" in capsys.readouterr().out
    assert not queued()


def test_a_cancelled_run_alone_is_submitted_again(study, store, cluster, monkeypatch, capsys):
    monkeypatch.setattr("cnnvit.pipeline.steps.check_budget", lambda *_: None)
    for job in store.jobs(study)[:2]:
        shutil.rmtree(store.own(job).folder)
    run = ["run", str(TINY), "--runs", str(store.folder), "--slurm"]
    assert main([*run, "--partition", "nowhere"]) == 1
    assert "invalid partition" in capsys.readouterr().err and not queued()

    command("scontrol", "update", "PartitionName=main", "State=DOWN")  # so that nothing starts
    assert main(run) == 0
    (_, *_), (cancelled, *_) = sorted(job for job in queued() if "-train-" in job[2])
    command("scancel", cancelled)
    assert main(["status", *run[1:4]]) == 0
    assert "cnn seed 29: its job ended before it started" in capsys.readouterr().out
    assert main(run) == 0 and "Submitted 1 of them" in capsys.readouterr().out
    steps = {number: name.split("-")[2] for number, _, name in queued()}
    assert sorted(steps.values()) == ["evaluate", "time", "train", "train"]
    (evaluation,) = (number for number, step in steps.items() if step == "evaluate")
    assert command("squeue", "-h", "-j", evaluation, "-o", "%E")[1].count("afterany") == 2


def test_a_search_is_followed_by_a_job_that_submits_the_rest(tmp_path, store, cluster, monkeypatch):
    monkeypatch.setattr("cnnvit.pipeline.steps.check_budget", lambda *_: None)
    command("scontrol", "update", "PartitionName=main", "State=DOWN")  # so that nothing starts
    study = variant(tmp_path, "models: {vit: null}\nsearch: {lr: [1e-7, 1e-2]}")
    loser, winner = store.trials(study)
    shutil.rmtree(store.own(winner.with_seed(29)).folder)
    assert main(["run", str(study.path), "--runs", str(store.folder), "--slurm"]) == 0
    steps = {name.split("-")[2]: number for number, _, name in queued()}
    assert sorted(steps) == ["seeds", "train"]

    (submitted,) = store.folder.glob("slurm/*-seeds-*/*_submitted.pkl")
    follow_up = pickle.loads(submitted.read_bytes()).function
    with pytest.raises(SystemExit, match="Not trained: cnn trial 1"):
        follow_up()
    command("scancel", *steps.values())
    train(loser, store)
    follow_up()
    assert sorted(name.split("-")[2] for *_, name in queued()) == ["evaluate", "time", "train"]


def test_a_screened_study_is_one_job_that_keeps_its_flags(tmp_path, cluster, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    where = [str(TINY.with_name("screen.yaml")), "--runs", str(tmp_path / "runs")]
    for _ in range(2):
        assert main(["run", *where, "--slurm", "--quick"]) == 0
        assert "The whole study is job 1." in capsys.readouterr().out
    wait_for(lambda: not queued(), 400)
    assert main(["status", *where]) == 0
    assert "1 done" in (told := capsys.readouterr().out) and "report.html" in told, told


@pytest.mark.parametrize("step", [("train", "one"), ("screen",)])
def test_a_job_that_saves_nothing_is_not_requeued_for_ever(study, tmp_path, step):
    task = Task(Plan(study, Store(tmp_path)), Resources(), *step)
    twice = task.checkpoint().function.checkpoint().function
    assert twice.checkpoint() is None
    (saved := tmp_path / "one" / files.CHECKPOINT).parent.mkdir(parents=True)
    saved.touch()
    assert twice.checkpoint().function.idle_turns == 0


@pytest.mark.parametrize(
    ("typed", "minutes"),
    {"90": 90, "5:30": 6, "4:00:00": 240, "1-2": 1560, "1-0:30": 1470, "2-00:00:01": 2881}.items(),
)
def test_a_time_limit_means_what_it_means_to_sbatch(typed, minutes, monkeypatch):
    asked = []
    monkeypatch.setattr("cnnvit.pipeline.slurm.check_cluster", lambda runs: None)
    monkeypatch.setattr(
        "cnnvit.pipeline.slurm.submit_study", lambda _, each, __: asked.append(each)
    )
    assert main(["run", "demo", "--slurm", "--time", typed]) == 0
    assert asked == [Resources(minutes=minutes)]


def test_cluster_settings_need_a_cluster(monkeypatch, capsys):
    assert main(["run", "demo", "--gpus", "1"]) == 1
    assert "add --slurm" in capsys.readouterr().err
    monkeypatch.setenv("PATH", "")
    assert main(["run", "demo", "--slurm"]) == 1
    assert "There is no sbatch here" in capsys.readouterr().err
