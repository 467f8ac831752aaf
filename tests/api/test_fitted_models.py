"""What `fit` leaves in a model, and what `evaluate` does with it."""

import random
import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import timm
import torch
from helpers import TINY_CNN
from PIL import Image
from safetensors.torch import load_file, save_file
from torch import nn

import cnnvit
from cnnvit.models.fitted import expected_normalisation
from cnnvit.study.recipe import Normalisation, Recipe

RECIPE = Recipe(epochs=3, image_size=8, lr=0.02, batch_size=16, crop_padding=0, std=(0.1,) * 3)
OTHER_MEAN = RECIPE.model_copy(update={"mean": (0.9, 0.1, 0.9)})
OTHER_SPLIT = RECIPE.model_copy(update={"split_seed": 5})
IMAGENET = Normalisation(mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225))


def write_colours(folder, counts, seed):
    """Each class is brighter in one channel. Their names' order is not that of the channels."""
    rng = np.random.default_rng(seed)
    for name, count in counts.items():
        (folder / name).mkdir(parents=True)
        for number in range(count):
            pixels = rng.integers(0, 150, (8, 8, 3), np.uint8)
            pixels[..., ["red", "green", "blue"].index(name)] += 100
            Image.fromarray(pixels).save(folder / name / f"{number}.png")
    return folder


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_colours(tmp_path_factory.mktemp("uneven"), {"red": 90, "green": 30, "blue": 30}, 0)


@pytest.fixture(scope="module")
def data(folder):
    return cnnvit.load_data(folder, RECIPE)


def own():
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 3))


def ours():
    return cnnvit.build_model("cnn", 3, **TINY_CNN)


def fitted(make, data, recipe=RECIPE):
    torch.manual_seed(0)
    model = make()
    cnnvit.fit(model, data, recipe)
    return model


def by_hand(model, split, normalisation):
    mean, std = torch.tensor([normalisation.mean, normalisation.std])
    return model(((torch.from_numpy(split.images) / 255 - mean) / std).permute(0, 3, 1, 2))


def test_classes_are_matched_by_name(data, tmp_path):
    model = fitted(ours, data)
    fewer = cnnvit.load_data(write_colours(tmp_path, {"green": 30, "red": 30}, 1), RECIPE)
    scores = cnnvit.evaluate(model, fewer, RECIPE)
    assert scores.attrs["classes"] == ["green", "red", "blue"] and scores["correct"].mean() > 0.9
    logits = by_hand(model, fewer["test"], RECIPE) + torch.tensor(model.log_prior)
    wanted = nn.functional.cross_entropy(logits, torch.tensor(fewer["test"].labels) + 1)
    assert scores["nll"].mean() == pytest.approx(wanted.item(), abs=1e-5)

    turned = {name: replace(part, labels=2 - part.labels) for name, part in data.splits.items()}
    backwards = replace(data, classes=data.classes[::-1], splits=turned)
    first, second = (cnnvit.evaluate(model, each, RECIPE) for each in (data, backwards))
    assert second["prediction"].equals(2 - first["prediction"])
    np.testing.assert_allclose(second["nll"], first["nll"], atol=1e-6)

    with pytest.raises(cnnvit.Refusal, match=r"not trained on these classes: cyan\. Its own"):
        cnnvit.evaluate(model, replace(data, classes=["cyan", "green", "red"]), RECIPE)


@pytest.mark.parametrize(
    ("make", "way"),
    [(own, "torch"), (own, "safetensors"), (ours, "safetensors"), (ours, "another machine")],
)
def test_the_record_survives_the_state_dict(data, folder, tmp_path, monkeypatch, make, way):
    model, fresh, file = fitted(make, data), make(), tmp_path / "weights"
    wanted = cnnvit.evaluate(model, data, RECIPE)
    resplit = cnnvit.load_data(folder, OTHER_SPLIT)
    assert list(model.state_dict()) == list(fresh.state_dict()) and model.log_prior
    if way == "safetensors":
        save_file(model.state_dict(), file)
        fresh.load_state_dict(load_file(file), strict=True)
    else:
        torch.save(model.state_dict(), file)
        fresh.load_state_dict(torch.load(file, weights_only=True), strict=True)
    if way == "another machine":
        monkeypatch.setenv("CNNVIT_CACHE", str(tmp_path / "empty"))
    pd.testing.assert_frame_equal(cnnvit.evaluate(fresh, data, OTHER_MEAN), wanted)
    assert fresh.log_prior == model.log_prior
    with pytest.raises(cnnvit.Refusal, match="split_seed"):
        cnnvit.evaluate(fresh, resplit, OTHER_SPLIT)


def test_a_wrapped_scripted_or_pruned_model_keeps_its_inputs(data):
    model = fitted(ours, data)
    wanted = cnnvit.evaluate(model, data, RECIPE)
    pd.testing.assert_frame_equal(cnnvit.evaluate(nn.Sequential(model), data, OTHER_MEAN), wanted)
    scripted = cnnvit.evaluate(torch.jit.script(model), data, OTHER_MEAN)
    pd.testing.assert_frame_equal(scripted, wanted, atol=1e-5)
    model.head.bias.data[0] = 0
    assert cnnvit.evaluate(model, data, OTHER_MEAN).equals(cnnvit.evaluate(model, data, RECIPE))


def test_another_image_size_is_refused(data, folder):
    larger = RECIPE.model_copy(update={"image_size": 16})
    with pytest.raises(cnnvit.Refusal, match="trained on 8-pixel images"):
        cnnvit.evaluate(fitted(own, data), cnnvit.load_data(folder, larger), larger)


def test_training_images_are_known_in_other_data_and_after_more_training(data, tmp_path):
    write_colours(tmp_path / "train", {"red": 20, "green": 20, "blue": 20}, 2)
    write_colours(tmp_path / "test", {"red": 5, "green": 5, "blue": 5}, 3)
    shutil.copy(data["train"].paths[0], tmp_path / "test/blue/seen.png")
    model, later = fitted(own, data), cnnvit.load_data(tmp_path, RECIPE)
    for _ in range(2):
        with pytest.raises(cnnvit.Refusal, match=r"trained on 1 test image.*seen\.png"):
            cnnvit.evaluate(model, later, RECIPE)
        cnnvit.fit(model, later, RECIPE)
    assert len(cnnvit.evaluate(model, later, RECIPE, "train")) == len(later["train"])

    model.load_state_dict(own().state_dict())  # as between the folds of a cross-validation
    cnnvit.fit(model, later, RECIPE)
    assert len(cnnvit.evaluate(model, later, RECIPE)) == 16


def test_a_runs_model_and_its_weights_file_know_the_same(study, tmp_path, monkeypatch):
    run = cnnvit.plan_run(study, "cnn", 12, runs=tmp_path / "runs")
    run.train()
    recipe = study.recipe.model_copy(update={"split_seed": 5})
    resplit = cnnvit.load_data("digits", recipe)

    def check(model, told):
        with pytest.raises(cnnvit.Refusal, match=told):
            cnnvit.evaluate(model, resplit, recipe, "validation")

    loaded = cnnvit.build_model("cnn", 10, **study.models["cnn"].args)
    loaded.load_state_dict(load_file(run.folder / "best.safetensors"))
    check(loaded, r"trained on \d+ validation images")
    check(run.model(), r"trained on \d+ validation images")
    monkeypatch.setenv("CNNVIT_CACHE", str(tmp_path / "without-images"))
    check(run.model(), "another split")


def test_a_timm_model_gets_its_checkpoints_inputs_unless_its_weights_are_random(data):
    model = timm.create_model("resnet10t", num_classes=3).eval()
    assert expected_normalisation(model, RECIPE) is None
    nn.init.uniform_(model.bn1.weight)  # as any checkpoint's are
    for each in (model, nn.Sequential(nn.Identity(), model)):
        scores = cnnvit.evaluate(each, data, RECIPE)
        wanted = by_hand(model, data["test"], IMAGENET).softmax(1).amax(1).detach()
        np.testing.assert_allclose(scores["confidence"], wanted, atol=1e-5)
    raw = RECIPE.model_copy(update={"mean": (0, 0, 0), "std": (1, 1, 1)})
    assert expected_normalisation(nn.Sequential(model), raw) is None


def test_a_pretrained_part_decides_what_fit_feeds(data):
    first, second, seen = own(), own(), []
    first.normalisation, second.normalisation = IMAGENET, RECIPE.normalisation
    first.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    cnnvit.fit(nn.Sequential(first, nn.Linear(3, 3)), data, RECIPE)
    assert seen[-1][:, 0].min() == pytest.approx(-0.485 / 0.229)
    with pytest.raises(cnnvit.Refusal, match="different means"):
        expected_normalisation(nn.Sequential(first, second), RECIPE)


@pytest.mark.parametrize("in_evaluation_mode", [True, False])
def test_a_frozen_backbone_stays_as_it_is(data, in_evaluation_mode):
    backbone = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Dropout(), nn.Flatten())
    backbone(torch.rand(2, 3, 8, 8)).square().sum().backward()  # gradients are left over
    backbone.requires_grad_(False).train(not in_evaluation_mode)
    before = {name: value.clone() for name, value in backbone.state_dict().items()}
    model = nn.Sequential(backbone, nn.BatchNorm1d(144).eval(), nn.Linear(144, 3))
    cnnvit.fit(model, data, RECIPE)
    changed = {
        name for name, value in backbone.state_dict().items() if not value.equal(before[name])
    }
    statistics = {"1.running_mean", "1.running_var"}
    assert changed - {"1.num_batches_tracked"} == (set() if in_evaluation_mode else statistics)
    assert model[1].running_mean.any()


def test_fit_does_not_mirror_where_that_changes_the_label(data):
    def losses(data, flip):
        torch.manual_seed(0)
        recipe = RECIPE.model_copy(update={"flip": flip, "epochs": 1})
        return cnnvit.fit(ours(), data, recipe)["train_loss"].item()

    handed = replace(data, name=data.name.model_copy(update={"mirror_changes_label": True}))
    plain = replace(data, name=data.name.model_copy(update={"mirror_changes_label": False}))
    assert losses(handed, True) == losses(plain, False) != losses(plain, True)


def test_the_seed_reaches_numpy_and_python_and_the_callers_generators_stay(data):
    def draw():
        return np.random.rand(), random.random(), torch.rand(()).item()  # noqa: NPY002

    def drawn_in_fit(seed, callers_seed):
        model, drawn = own(), []
        model.register_forward_pre_hook(lambda *_: drawn.append(draw()))
        after = []
        for trains in (False, True):
            for seed_it in (np.random.seed, random.seed, torch.manual_seed):
                seed_it(callers_seed)
            if trains:
                cnnvit.fit(model, data, RECIPE, seed)
            after.append(draw())
        assert after[0] == after[1]
        return np.array(drawn[-1])

    assert (drawn_in_fit(1, 7) == drawn_in_fit(1, 8)).all()
    assert (drawn_in_fit(1, 7) != drawn_in_fit(2, 7)).all()
