"""Ordinary PyTorch idioms train and score, and a run does not depend on what came before it."""

import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import complete_study, cpu, interrupt, train, variant
from torch import nn

import cnnvit
from cnnvit import metrics
from cnnvit.errors import Refusal
from cnnvit.evaluation import review
from cnnvit.models.restoring import borrowed
from cnnvit.records import provenance, run as files
from cnnvit.records.formats import Code
from cnnvit.records.store import Store
from cnnvit.records.verify import OTHER_SPLIT
from cnnvit.study import recipe as recipes
from cnnvit.study.datasets import DataName
from cnnvit.training import device, loop, probes
from cnnvit.training.attempt import other_terms

NETS = """
import numpy as np
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self, num_classes, idiom):
        super().__init__()
        self.idiom, self.features = idiom, {}
        self.conv, self.norm = nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4)
        self.head = nn.Linear(256, num_classes)
        if idiom in ("weight_norm", "all"):
            self.conv = nn.utils.weight_norm(self.conv)
            self.head = nn.utils.parametrizations.weight_norm(self.head)
        if idiom == "conv3d":
            self.volume = nn.Conv3d(1, 1, 1)
        self.norm.register_forward_hook(lambda _, x, y: self.features.update(norm=y))

    def forward(self, x):
        x = self.norm(self.conv(x))
        if self.idiom in ("hook", "all"):
            x = self.features["norm"]
        if self.idiom == "conv3d":
            x = self.volume(x[:, None])[:, 0]
        if self.idiom == "numpy" and self.training:
            x = x * np.random.uniform(0.5, 1)
        self.kept = x = x.relu()
        views = self.idiom in ("view", "all") or (self.idiom == "training_view" and self.training)
        logits = self.head(x.view(len(x), -1) if views else x.flatten(1))
        return (x, logits) if self.idiom == "all" else logits
"""
QUICK = "evaluation: {corruptions: false, sweep: [], adaptation_images: 64, exports: [onnx]}\n"
pytestmark = pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")


def own_study(folder, idiom):
    (folder / "nets.py").write_text(NETS)
    net = f"{{model: 'nets.py:Net', args: {{idiom: {idiom}}}}}"
    return variant(folder, f"seeds: [1]\nmodels: {{cnn: null, vit: null, net: {net}}}\n{QUICK}")


@pytest.mark.parametrize("idiom", ["view", "training_view", "weight_norm", "hook", "conv3d"])
def test_an_idiom_trains_and_scores_as_in_plain_pytorch(tmp_path, study, idiom):
    (tmp_path / "nets.py").write_text(NETS)
    data = cnnvit.load_data("digits", study.recipe)
    torch.manual_seed(0)
    model = cnnvit.build_model(f"{tmp_path}/nets.py:Net", 10, idiom=idiom)
    model(torch.rand(2, 3, 8, 8))  # it now holds tensors that cannot be copied
    assert cnnvit.count_macs(model, 8) == 64 * 27 * 4 + 2560 + (256 if idiom == "conv3d" else 0)
    cnnvit.fit(model, data, study.recipe)
    scores = cnnvit.evaluate(model, data, study.recipe)
    pixels = torch.from_numpy(data["test"].images).permute(0, 3, 1, 2).contiguous() / 255
    wanted = model((pixels - 0.3) / 0.3).softmax(1).amax(1).detach()
    np.testing.assert_allclose(scores["confidence"], wanted, atol=1e-5)
    assert scores["correct"].mean() > 0.6


def test_those_idioms_go_through_a_study(tmp_path):
    study = own_study(tmp_path, "all")
    store = complete_study(study, Store(tmp_path / "runs"))
    run = cnnvit.load_run(study, "net", 1, runs=store.folder)
    data = cnnvit.load_data("digits", study.recipe)
    scores = cnnvit.evaluate(run.model(), data, study.recipe)
    assert scores["prediction"].equals(run.predictions()["prediction"])
    assert scores["correct"].mean() > 0.6


def test_a_borrowed_model_comes_back_as_it_was():
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Dropout().eval()).double()
    model(torch.rand(2, 3, 8, 8).double()).sum().backward()
    before = {name: value.clone() for name, value in model.state_dict().items()}
    for dtype in (torch.float32, torch.float64):
        with borrowed(model):
            model.to(dtype, memory_format=torch.channels_last).requires_grad_(False)
            model.train()(torch.rand(2, 3, 8, 8, dtype=dtype))
        torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0, check_stride=True)
        assert [layer.training for layer in model] == [True, True, False]
        assert model[0].weight.requires_grad and model[0].weight.grad.dtype == torch.float64


def test_a_run_does_not_depend_on_the_process(tmp_path, trained):
    study, whole, broken = (
        own_study(tmp_path, "numpy"),
        Store(tmp_path / "a"),
        Store(tmp_path / "b"),
    )
    (job,) = whole.jobs(study)
    wanted = train(job, whole).checked(files.WEIGHTS)
    np.random.seed(3)  # noqa: NPY002
    torch.set_default_dtype(torch.float64)
    try:
        interrupt(job, broken, cpu(), 1)
        assert train(job, broken).checked(files.WEIGHTS) == wanted
        assert torch.get_default_dtype() == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can reset the peak")
def test_a_runs_peak_memory_is_its_own(tmp_path, study, trained):
    np.ones(2**29, np.uint8)
    earlier, store = cpu().peak_memory_mib(), Store(tmp_path)
    assert train(store.jobs(study)[0], store).history()["peak_memory_mib"].max() < earlier - 200


def test_omp_num_threads_is_a_limit(monkeypatch):
    chosen = []
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setattr(provenance, "cores", lambda: 4)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 4)  # as under MKL_NUM_THREADS=4
    monkeypatch.setattr(torch, "set_num_threads", chosen.append)
    device.choose_machine("cpu")
    assert chosen == [1]


def test_the_selection_probe_is_that_of_records_which_lack_it():
    assert probes.selection_probe() == Code.model_fields["selection_probe"].default


@pytest.mark.parametrize(
    ("module", "name", "changed"),
    [
        (probes, "best_epoch", len),
        (recipes, "merit", lambda row: (row["val_top1"],)),
        (recipes, "merit", lambda row: (-row["val_loss"],)),
        (probes, "log_prior", lambda labels, classes: ()),
        (metrics, "UNEVEN", 2),
        (loop, "macro_f1", lambda *_: 0),
    ],
)
def test_another_prior_or_choice_of_epoch_is_not_reused(
    study, trained, monkeypatch, module, name, changed
):
    job = trained.jobs(study)[0]
    monkeypatch.setattr(provenance, "training_fingerprint", lambda: "edited")
    review.check([(job, trained.own(job))], reuse=True)
    monkeypatch.setattr(module, name, changed)
    with pytest.raises(Refusal, match="the choice of the epoch"):
        review.check([(job, trained.own(job))], reuse=True)


def test_a_run_with_another_split_or_loss_is_never_resumed(study):
    digits = cnnvit.load_data("digits", study.recipe)
    own = replace(digits, name=DataName(name="mine", digest="0", classes=10))
    unnoted = Code(fingerprint="", recipe_probe=(), model_probe=())
    noted = unnoted.model_copy(update={"split": digits.split_digest})
    assert other_terms(digits, unnoted) == other_terms(own, noted) == []
    assert other_terms(own, unnoted) == other_terms(own, noted, "another") == [OTHER_SPLIT]
    uneven = replace(own, splits={**own.splits, "train": own["train"][100:]})
    assert "uneven classes" in other_terms(uneven, noted)[0]
    assert other_terms(uneven, noted.model_copy(update={"balanced": True})) == []
