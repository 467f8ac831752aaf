"""What a pretrained or library model needs for a fair trial. No test reaches a model hub."""

import json

import pytest
import torch
from helpers import complete_study, cpu, train, variant, write_study
from torch import nn

import cnnvit
from cnnvit.analysis.collect import collect
from cnnvit.cli import main
from cnnvit.data.dataset import open_dataset
from cnnvit.errors import Refusal
from cnnvit.evaluation import review
from cnnvit.evaluation.scorer import load_model
from cnnvit.models.pretrained import trained_with
from cnnvit.records import run as files
from cnnvit.records.store import Store
from cnnvit.study.load import load_study
from cnnvit.study.recipe import Recipe
from cnnvit.training import attempt, loop, probes
from cnnvit.training.batch_norm import lags, refit

IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
HALVES = {"mean": (0.5, 0.5, 0.5), "std": (0.5, 0.5, 0.5)}
NEW = "models: {new: {model: 'timm:resnet18.a1_in1k'}}\n"
PAIR = "recipe: {mean: [0.5, 0.5, 0.5], std: [0.25, 0.25, 0.25]}\n"
QUICK = "evaluation: {corruptions: false, sweep: [], adaptation_images: 0, exports: [onnx]}\n"
SLOW = """
from torch import nn

def make(num_classes):
    body = nn.Flatten(), nn.BatchNorm1d(192, momentum=0.01)
    return nn.Sequential(*body, nn.Linear(192, num_classes))
"""


@pytest.mark.parametrize(
    ("model", "weights", "pair"),
    [
        ("torchvision:resnet18", "IMAGENET1K_V1", IMAGENET),
        ("torchvision:efficientnet_v2_l", "IMAGENET1K_V1", HALVES),
        ("timm:vit_base_patch16_224", "augreg_in21k", HALVES),
        ("timm:vit_base_patch16_224", "dino", IMAGENET),
        ("torchvision:resnet18", "timm:resnet18.a1_in1k", IMAGENET),
        ("timm:resnet18", "some.safetensors", IMAGENET),
    ],
)
def test_a_checkpoints_own_pair(model, weights, pair):
    assert dict(trained_with(model, weights)) == pair


def test_a_file_that_could_be_either_is_refused_unless_its_config_tells(tmp_path):
    name, file = "timm:vit_base_patch16_224", str(tmp_path / "model.safetensors")
    with pytest.raises(Refusal, match=r"Set recipe\.mean and recipe\.std"):
        trained_with(name, file)
    (tmp_path / "config.json").write_text(json.dumps({"pretrained_cfg": HALVES}))
    assert dict(trained_with(name, file)) == HALVES


@pytest.mark.parametrize(
    ("text", "archs"),
    [
        (f"data: digits\nseeds: 1\n{NEW}", {"new"}),
        (f"data: digits\nseeds: 1\n{NEW}{PAIR}", set()),
        (f"extends: demo\n{NEW}", {"new"}),
        (f"extends: demo\n{NEW}{PAIR}", set()),
        (f"extends: base.yaml\n{NEW}", set()),
        (f"extends: photos-plain\n{NEW}", {"new"}),
        (
            "extends: photos-plain\nmodels: {resnet: {label: R, weights: 'timm:resnet18.a1'}}",
            {"resnet"},
        ),
        ("extends: lightweight-small", set()),
    ],
)
def test_a_studys_pair_is_for_the_models_that_it_knows(tmp_path, text, archs):
    write_study(tmp_path, f"data: digits\nseeds: 1\n{PAIR}", "base")
    assert load_study(write_study(tmp_path, text)).self_normalised == archs


def test_the_pair_reaches_training_scoring_and_the_export(tmp_path, study, store):
    """The oracle is the same study with the checkpoint's pair written out."""
    source = variant(tmp_path, "recipe: {mean: [0.9, 0.8, 0.7], std: [0.1, 0.2, 0.3]}", "source")
    (tmp_path / "w.safetensors").write_bytes(
        train(store.jobs(source)[0], store).checked(files.WEIGHTS)
    )
    text = f"seeds: [1]\nmodels: {{vit: null, cnn: {{weights: w.safetensors}}}}\n{QUICK}"
    own = variant(tmp_path, text)
    told = variant(tmp_path, f"{text}recipe: {{mean: [0.9, 0.8, 0.7], std: [0.1, 0.2, 0.3]}}", "t")
    a, b = (collect(s, complete_study(s, store))[0].all_records[0] for s in (own, told))
    assert a.completion.id != b.completion.id and a.history["val_loss"].equals(
        b.history["val_loss"]
    )
    for key in (("base", "test", "noise"), ("onnx", "test", "clean")):
        assert (a.scores[key]["confidence"] == b.scores[key]["confidence"]).all()
    words = ["--runs", str(store.folder), "--out", str(tmp_path / "out")]
    assert main(["export", str(own.path), *words]) == 0
    steps = json.loads((tmp_path / "out/model.json").read_text())["preprocessing"]
    assert (steps["mean"], steps["std"]) == ([0.9, 0.8, 0.7], [0.1, 0.2, 0.3])


@pytest.mark.parametrize(
    "name", ["timm:mobilenetv3_small_100", "timm:efficientnet_b0", "torchvision:efficientnet_b0"]
)
def test_a_head_starts_as_torchs_own_linear_layer_would(name):
    torch.manual_seed(0)
    *_, head = (m for m in cnnvit.build_model(name, 4).modules() if isinstance(m, nn.Linear))
    usual = nn.Linear(head.in_features, 4).weight.std().item()
    assert head.weight.std().item() == pytest.approx(usual, rel=0.05)


def test_only_statistics_that_lag_are_measured_anew():
    usual, slow = nn.BatchNorm2d(1), nn.BatchNorm2d(1, momentum=0.01)
    assert lags(slow, 24, 100, False) and not lags(slow, 1407, 20, True)
    assert lags(usual, 24, 100, True) and not lags(usual, 24, 100, False)
    assert lags(usual, 2, 6, False) and not lags(nn.LayerNorm(1), 1, 1, True)


def test_a_frozen_layer_keeps_its_statistics():
    class Frozen(nn.BatchNorm1d):
        def train(self, mode=True):
            return super().train(False)

    model = nn.Sequential(Frozen(1, eps=1e-12), nn.BatchNorm1d(1))
    refit(model, [torch.tensor([[1.0], [3.0]]), torch.tensor([[3.0], [5.0]])])
    assert [(m.running_mean.item(), m.momentum) for m in model] == [(0, 0.1), (3, 0.1)]


def test_slow_statistics_fit_the_kept_weights_and_older_runs_are_not_reused(tmp_path, monkeypatch):
    (tmp_path / "slow.py").write_text(SLOW)
    study = variant(tmp_path, "models: {cnn: {model: 'slow.py:make', args: null}}")
    store = Store(tmp_path / "runs")
    job, older = store.jobs(study)[:2]
    norm = load_model(job, train(job, store))[1]
    images = open_dataset(job.dataset, study.recipe).splits["train"].images
    expected = (torch.from_numpy(images).permute(0, 3, 1, 2).flatten(1) / 255 - 0.3) / 0.3
    torch.testing.assert_close(norm.running_mean, expected.mean(0), atol=0.15, rtol=0)

    with monkeypatch.context() as patch:
        for module in (attempt, probes):
            patch.setattr(module, "needs_refit", lambda *_: False)
        runs = [(older, train(older, store, cpu()))]
    assert (load_model(*runs[0])[1].running_mean - expected.mean(0)).abs().max() > 0.5
    with pytest.raises(Refusal, match="the model behaves differently"):
        review.check(runs, reuse=True)


def test_uneven_classes_keep_the_epoch_that_serves_the_small_one(monkeypatch):
    """Epoch 1 names the large class alone. Epochs 2 and 3 find the rare image, and 3 is surer."""
    labels = torch.tensor([0] * 9 + [1])
    found = torch.tensor([0.0] * 7 + [1] * 3) - 0.5
    epochs = iter([-torch.ones(10), found, 2 * found, -torch.ones(10)])
    monkeypatch.setattr(loop, "predict", lambda *_: torch.stack([torch.zeros(10), next(epochs)], 1))
    recipe, images = Recipe(epochs=4, image_size=8), torch.zeros(10, 8, 8, 3).byte()
    state = loop.start(nn.Sequential(nn.Flatten(), nn.Linear(192, 2)), recipe, cpu())
    list(loop.fit(state, recipe, 0, (images, labels), (images, labels), cpu()))
    assert [row["val_top1"] for row in state.history] == [0.9, 0.8, 0.8, 0.9]
    assert state.history[1]["val_balanced_top1"] == pytest.approx((7 / 9 + 1) / 2)
    assert state.best_epoch == 3


@pytest.mark.parametrize(
    ("text", "limit"),
    [("", 1_100_000), ("budget: null", None), ("budget: null\nselection: {max_params: 5}", 5)],
)
def test_a_publications_size_limit_goes_with_its_budget(tmp_path, text, limit):
    assert load_study(write_study(tmp_path, f"extends: demo\n{text}")).selection.max_params == limit
