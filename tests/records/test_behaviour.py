"""Results belong to the code and the data that made them."""

import os
import shutil
import subprocess
import sys
from functools import partial

import pytest
import torch
from helpers import CNNVIT, ROOT, TINY, command, cpu, interrupt, reseal, train, variant

import cnnvit
from cnnvit.analysis.collect import collect
from cnnvit.api.reuse import settle
from cnnvit.cli import main
from cnnvit.data.cache import prepare
from cnnvit.errors import Refusal
from cnnvit.evaluation import review
from cnnvit.evaluation.evaluate import evaluate
from cnnvit.evaluation.scorer import load_model
from cnnvit.pipeline.plan import Plan
from cnnvit.records import run as files
from cnnvit.records.formats import Completion
from cnnvit.records.store import Store
from cnnvit.study.stages import Stage, all_stages
from cnnvit.training.attempt import train_run
from cnnvit.training.probes import outputs, same_outputs

NETS = """
from parts.blocks import Act
from torch import nn

def make(num_classes):
    return nn.Sequential(nn.Flatten(), nn.Linear(192, 16), Act(), nn.Linear(16, num_classes))
"""
QUICK = "evaluation: {corruptions: false, sweep: [], adaptation_images: 0, exports: [onnx]}\n"
OWN = "seeds: [11]\nmodels: {cnn: null, vit: null, net: {model: 'nets.py:make'}}\n" + QUICK


def activation(folder, name):
    """Saved with the time that it had, as an edit within one second is."""
    (path := folder / "parts/blocks.py").parent.mkdir(exist_ok=True)
    path.write_text(f"from torch import nn\nAct = nn.{name}\n")
    os.utime(path, (1e9, 1e9))


def finish(study, store):
    for job in store.jobs(study):
        list(train_run(job, store.own(job), cpu()))
        list(evaluate([(job, store.own(job))], all_stages(study), cpu()))
    return job, store.own(job)


def left_to_train(study, store, retrain=False):
    settle(store, store.possible_jobs(study), retrain)
    return Plan(study, store, retrain).to_train()


def export(study, store, out):
    return main(["export", str(study.path), "--runs", str(store.folder), "--out", str(out)])


def contents(folder):
    return {f.relative_to(folder): f.read_bytes() for f in folder.rglob("*") if f.is_file()}


@pytest.fixture
def own(tmp_path):
    """A trained study of a model that imports a file beside it, far from the working folder."""
    activation(tmp_path, "ReLU")
    (tmp_path / "nets.py").write_text(NETS)
    study, store = variant(tmp_path, OWN), Store(tmp_path / "runs")
    prepare("digits", 8)
    return study, store, *finish(study, store)


@pytest.mark.parametrize("changed", ["Tanh", "ReLU6"])
def test_a_changed_import_is_refused_everywhere(tmp_path, own, capsys, changed):
    study, store, job, run = own
    before = contents(run.folder)
    activation(tmp_path, changed)
    noisier = variant(tmp_path, OWN.replace("sweep: []", "sweep: [0.1]"), "noisier")
    steps = [cnnvit.evaluate_study, cnnvit.export_study, cnnvit.time_study]
    steps.append(partial(cnnvit.plan_run, arch="net", seed=11))
    steps.append(lambda study, runs: cnnvit.load_run(study, "net", 11, runs=runs).model())
    for step in steps:
        with pytest.raises(Refusal, match=r"(?s)net seed 11: .*--retrain"):
            step(noisier, runs=store.folder)
    with pytest.raises(Refusal, match="net seed 11"):
        left_to_train(study, store)
    assert export(study, store, tmp_path / "out") == 1 and "--retrain" in capsys.readouterr().err
    assert contents(run.folder) == before and not (tmp_path / "out").exists()

    assert left_to_train(study, store, retrain=True) == [job]
    (aside,) = store.folder.glob("outdated/*/*")
    assert contents(aside) == before


def test_a_refactored_import_keeps_the_runs_and_exports(tmp_path, own):
    study, store, *_ = own
    (tmp_path / "parts/blocks.py").write_text(
        "from torch import nn\nclass Act(nn.Module):\n    forward = lambda _, x: x.clamp(min=0)"
    )
    assert left_to_train(study, store, retrain=True) == []
    code, told = command(
        *CNNVIT, "export", study.path, "--runs", store.folder, "--out", tmp_path / "o"
    )
    assert code == 0 and (tmp_path / "o/model.onnx").is_file(), told


@pytest.mark.parametrize(
    ("edit", "kept"),
    [
        (("make(num_classes)", "make(num_classes, unused=1)"), True),
        (("Act()", "nn.ReLU6()"), False),
    ],
)
def test_an_edit_of_the_models_own_file_keeps_its_runs_if_it_behaves_alike(
    tmp_path, own, edit, kept
):
    study, store, old, run = own
    (tmp_path / "nets.py").write_text(NETS.replace(*edit))
    (job,) = store.jobs(study)
    assert job.spec.id != old.spec.id and left_to_train(study, store) == [job] * (not kept)
    assert run.is_complete
    if kept:
        assert store.own(job).checked(files.WEIGHTS) == run.checked(files.WEIGHTS)
        assert collect(study, store)[0].all_records[0].completion.id == job.spec.id


def test_a_changed_import_is_neither_resumed_nor_compared(tmp_path, own):
    _, store, *_ = own
    study = variant(tmp_path, OWN.replace("[11]", "[11, 12, 13]"))
    _, second, third = store.jobs(study)
    interrupt(second, store, cpu(), 1)
    activation(tmp_path, "Tanh")
    with pytest.raises(Refusal, match="net seed 12: the model behaves differently"):
        train(second, store)
    list(evaluate([(third, train(third, store))], all_stages(study), cpu()))
    with pytest.raises(Refusal, match=r"different training source: net seed 11 .* net seed 13"):
        collect(study, store)


def test_a_model_that_draws_unseeded_numbers_is_still_reused(tmp_path, own):
    _, store, *_ = own
    (tmp_path / "parts/blocks.py").write_text(
        "import random\nfrom torch import nn\nclass Act(nn.Module):\n"
        "    forward = lambda self, x: x.relu() * (1 + self.training * random.random() / 9)"
    )
    study = variant(tmp_path, OWN.replace("[11]", "[1, 2]"))
    finish(study, store)
    review.check([(job, store.own(job)) for job in store.jobs(study)], reuse=True)
    assert len(collect(study, store)[0].all_records) == 2


def test_models_in_two_folders_each_get_their_own_imports(tmp_path):
    for name in ("ReLU", "Tanh", "ReLU"):
        (folder := tmp_path / name).mkdir(exist_ok=True)
        activation(folder, name)
        (folder / "nets.py").write_text(NETS)
        assert type(cnnvit.build_model(f"{folder}/nets.py:make", 3)[2]) is getattr(torch.nn, name)


def test_a_module_in_the_project_is_found_by_every_command(tmp_path):
    activation(tmp_path, "ReLU")
    (tmp_path / "parts/nets.py").write_text(NETS.replace("parts.blocks", ".blocks"))
    study = variant(tmp_path, OWN.replace("nets.py", "parts.nets"))
    script = f"from cnnvit.cli import main; main(['status', {str(study.path)!r}])\n"
    script += "import cnnvit; print(cnnvit.build_model('parts.nets:make', 3)[2])"
    code, told = command(sys.executable, "-P", "-c", script, cwd=tmp_path)
    assert code == 0 and "1 missing" in told and "ReLU()" in told, told


@pytest.mark.parametrize(("activation", "status"), [("gelu as relu", 1), ("relu, gelu", 0)])
def test_an_edit_of_the_built_in_cnn(tmp_path, store, activation, status):
    shutil.copytree(ROOT / "cnnvit", tmp_path / "cnnvit")
    (tmp_path / "params").symlink_to(ROOT / "params")
    source = (path := tmp_path / "cnnvit/models/cnn.py").read_text()
    path.write_text(source.replace("import relu", f"import {activation}"))
    words = ["export", TINY, "--arch", "cnn", "--runs", store.folder, "--out", tmp_path / "out"]
    done = subprocess.run([*CNNVIT, *words], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == status, done.stderr
    assert ("the model behaves differently" in done.stderr) == bool(status)


def test_a_run_is_never_scored_on_another_split(study, store):
    job = store.jobs(study)[0]
    data = (run := store.own(job)).completion().data.model_copy(update={"split_digest": "0"})
    reseal(run / files.COMPLETE, Completion, data=data)
    with pytest.raises(Refusal, match="cnn seed 11: today's code splits its images otherwise"):
        list(evaluate([(job, run)], [Stage(kind="noise", sigmas=(0.3,))], cpu()))
    with pytest.raises(Refusal, match="splits its images otherwise"):
        review.check([(job, run)], reuse=True)
    assert load_model(job, run).head.out_features == 10


def test_a_report_says_which_code_was_compared(tmp_path, store, monkeypatch):
    study = variant(tmp_path, f"models: {{vit: {{recipe: {{lr: 5e-3}}}}}}\n{QUICK}")
    monkeypatch.setattr("cnnvit.training.probes.training_fingerprint", lambda: "edited")
    finish(study, store)
    (note,) = collect(study, store)[0].notes
    assert "2 versions" in note and "was not compared" in note and "agree" not in note


def test_rounding_that_a_network_magnifies_is_no_change_of_its_code():
    class Touchy(torch.nn.Module):
        def __init__(self, kind, offset=0):
            super().__init__()
            self.kind, self.offset = kind, offset

        def forward(self, x):
            return (x.to(self.kind).flatten(1)[:, 1:] ** 5 / 3).sin() + self.offset

    recorded = outputs(Touchy(torch.float64), 4)
    assert torch.dist(*map(torch.tensor, (recorded, outputs(Touchy(torch.float32), 4)))) > 0.005
    assert same_outputs(Touchy(torch.float32), 4, recorded)
    assert not same_outputs(Touchy(torch.float32, 0.01), 4, recorded)
