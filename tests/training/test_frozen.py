"""Frozen features, the head on them, and what a finalist trains."""

import shutil

import numpy as np
import pytest
import timm
import torch
from helpers import ROOT, cpu, write_study
from PIL import Image
from safetensors.torch import load_file, save_file
from sklearn.linear_model import Ridge

import cnnvit
from cnnvit.evaluation.evaluate import evaluate
from cnnvit.evaluation.scorer import load_model, open_scorer
from cnnvit.models.pooled import Pooled, with_pooling
from cnnvit.records.screens import finalists
from cnnvit.records.store import Store
from cnnvit.screening.race import Race
from cnnvit.study.finalists import of_finalists
from cnnvit.study.identity import plan_job
from cnnvit.study.stages import core_stages
from cnnvit.training import frozen, linear, teaching
from cnnvit.training.attempt import train_run

SCREENED = ROOT / "tests/screen.yaml"


@pytest.mark.parametrize("images", [40, 400])  # fewer than the features, and more
def test_a_head_is_scikit_learns_ridge_with_balanced_classes(images):
    rng = np.random.default_rng(0)
    labels = rng.choice(4, images, p=[0.6, 0, 0.3, 0.1])
    features = (rng.normal(size=(images, 60)) + labels[:, None] / 3) * rng.lognormal(size=60) + 5
    found = linear.cross_validate(features.astype("f"), labels, np.arange(images), 4, [60])
    head = {name: value.numpy() for name, value in found.head(np.arange(images)).items()}

    counts = np.bincount(labels)
    inputs = found.ridge.inputs.numpy().astype(float)
    theirs = Ridge(found.penalty, fit_intercept=False)
    theirs.fit(inputs, np.eye(4)[labels], images / 3 / counts[labels])
    ours = features @ head["weight"].T + head["bias"]
    np.testing.assert_allclose(ours, found.gain * theirs.predict(inputs), atol=2e-3)


@pytest.mark.parametrize("telling", [0, 1])
def test_cross_validation_reads_earlier_layers_only_where_they_help(telling):
    rng, labels = np.random.default_rng(0), np.arange(200) % 2
    blocks = [rng.normal(size=(200, width)).astype("f") for width in (10, 300)]
    blocks[telling] += 0.5 * labels[:, None]
    found = linear.cross_validate(np.hstack(blocks), labels, np.arange(200), 2, [10, 300])
    assert bool(found.head(np.arange(200))["weight"][:, 10:].any()) == bool(telling)


def test_folds_keep_families_together():
    """Each family has one picture and a random label, which only a leak could tell."""
    rng, families = np.random.default_rng(0), np.repeat(range(60), 4)
    features, labels = rng.normal(size=(60, 200)).astype("f")[families], families % 2
    found = [
        (linear.cross_validate(features, labels, own, 2, [200]).logits.argmax(1) == labels).mean()
        for own in (families, np.arange(240))
    ]
    assert found[0] < 0.7 and found[1] > 0.9


@pytest.mark.parametrize("name", ["test_resnet", "test_vit", "test_convnext", "test_efficientnet"])
def test_a_pooled_head_reads_the_models_own_features_first(name):
    model, images = timm.create_model(name, num_classes=3).eval(), torch.randn(2, 3, 160, 160)
    with torch.no_grad():
        own = model.forward_head(model.forward_features(images), pre_logits=True)
        pooled = with_pooling(model, 160, 3).eval()
        with frozen.passing(pooled.head):
            features = pooled(images)
    assert isinstance(pooled, Pooled) and features.shape[1] == sum(pooled.widths) > own.shape[1]
    torch.testing.assert_close(features[:, : own.shape[1]], own)


def noise_photos(folder, count, seed=0):
    """Their labels are random."""
    rng = np.random.default_rng(seed)
    for number in range(count):
        (own := folder / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        pixels = rng.integers(256, size=(16, 16, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(own / f"{seed}-{number}.png")
    return folder


def test_only_new_photos_get_their_features_computed(tmp_path):
    study, folder = cnnvit.load_study(SCREENED), noise_photos(tmp_path / "photos", 40, seed=5)
    model = cnnvit.build_model("cnn", 2, widths=[8], depths=[1])

    def opened():
        data = cnnvit.load_data(folder, study.recipe)
        job = plan_job(study, "cnn", 0, data.name)
        return frozen.Frozen(job, list(data.splits.values()), model, cpu())

    next(steps := opened().extend(np.arange(40)))
    steps.close()  # as an interrupt does
    assert opened().is_known.sum() == frozen.BATCH
    first = opened()
    by_key = dict(zip(first.keys, first.complete(), strict=True))

    noise_photos(folder, 6, seed=6)
    shutil.move(folder / "a/5-0.png", folder / "b")  # a corrected label
    second = opened()
    assert (~second.is_known).sum() == 6
    for key, features in zip(second.keys, second.features, strict=True):
        assert np.array_equal(features, by_key.get(key, 0 * features))

    with torch.no_grad():
        next(model.parameters()).neg_()
    assert not opened().is_known.any()


@pytest.fixture
def pretrained(tmp_path):
    """A study whose checkpoints are files of random weights, on photos with random labels."""
    models = {}
    for name in ("test_resnet", "test_convnext"):
        torch.manual_seed(0)
        model = timm.create_model(name)
        for weight in model.parameters():  # some start at zero, which would stop the gradients
            weight.data += 0.05 * torch.randn_like(weight)
        save_file(model.state_dict(), tmp_path / f"{name}.safetensors")
        models[name] = {"model": f"timm:{name}", "weights": f"{name}.safetensors"}
    keys = {"data": "photos", "seeds": [1], "screen": {}, "models": models}
    keys["recipe"] = {"image_size": 32, "epochs": 1, "crop_padding": 0, "validation_fraction": 0.3}
    keys["recipe"] |= {"mean": [0.5] * 3, "std": [0.5] * 3, "batch_size": 16, "lr": 0.003}
    study = cnnvit.load_study(write_study(tmp_path, str(keys)))
    data = cnnvit.load_data(noise_photos(tmp_path / "photos", 200), study.recipe)
    return study.on([data.name]), data, Store(tmp_path / "runs")


def trained(study, store, arch, **keys):
    (job,) = store.jobs(of_finalists(study, [arch], **keys))
    list(train_run(job, store.own(job), cpu()))
    return job, store.own(job)


def test_a_head_that_learnt_the_validation_images_is_not_scored_on_them(pretrained, monkeypatch):
    monkeypatch.setattr(linear, "PENALTIES", (0.01,))  # so that it learns them by heart
    study, data, store = pretrained
    job, run = trained(study, store, "test_resnet-frozen")
    validation = data["validation"]
    scorer = open_scorer(job, run, cpu())
    remembered = scorer.logits(validation.images)
    held_out = scorer.held_out(remembered, "validation", np.arange(len(validation)))
    np.testing.assert_allclose(held_out, run.folds().logits[-len(validation) :], atol=1e-3)
    assert (remembered.argmax(1) == validation.labels).mean() > 0.7

    stages = core_stages(job.study)
    list(evaluate([(job, run)], stages, cpu()))
    weights = run.completion().checksums["best.safetensors"]
    clean, noisy = (run.read_scores(stage, weights)[0] for stage in stages)
    assert (clean["base", "validation", "clean"]["rank"] == 1).mean() < 0.65
    assert (noisy["base", "validation", "noise"]["rank"] == 1).mean() < 0.65
    expected = scorer.logits(data["test"].images).argmax(1)
    assert np.array_equal(clean["base", "test", "clean"]["prediction"], expected)


def test_teaching_costs_nothing_only_where_the_student_tells_the_same_as_the_teacher():
    torch.manual_seed(0)
    student, head = torch.randn(100, 6), torch.nn.Linear(6, 2)
    loss = teaching.Teaching(head, student, student @ torch.randn(6, 20), smoothing=0)
    rows, labels = torch.arange(100), torch.arange(100) % 2
    logits = head(student)
    plain = torch.nn.functional.cross_entropy(logits, labels)
    assert 0 <= loss(logits, labels, rows) - plain < 0.05 * teaching.WEIGHT
    assert loss(logits, labels, rows.roll(1)) - plain > 0.8 * teaching.WEIGHT


def test_teaching_trains_only_the_last_half(pretrained, tmp_path):
    study, _, store = pretrained
    job, run = trained(study, store, "test_resnet-taught", teacher="test_convnext")
    assert len(run.history()) == 2 and run.folds() is None

    body = load_model(job, run).body
    before = load_file(tmp_path / "test_resnet.safetensors")
    moved = [not torch.equal(value, before[name]) for name, value in body.named_parameters()]
    half = len(moved) // 2
    assert not any(moved[:half]) and all(moved[half:])
    assert torch.equal(body.bn1.running_mean, before["bn1.running_mean"])

    (untaught,) = store.jobs(of_finalists(study, ["test_resnet"]))
    assert job.spec.teacher and untaught.spec.id != job.spec.id


@pytest.mark.parametrize("better", ["test_resnet", "test_convnext"])
def test_a_model_over_a_limit_teaches_only_if_it_is_the_better(pretrained, monkeypatch, better):
    whole, _, store = pretrained
    limit = cnnvit.measure_shelf(whole)["params"].min() + 5000
    keys = {"screen": {"larger_size": 48}, "selection": {"max_params": int(limit)}}
    study = cnnvit.load_study(whole.path, **keys).on(whole.datasets)
    (student,) = cnnvit.measure_shelf(study).query("ruled_out == ''").index

    def merit(race, *_):  # of the model that was scored last
        (arch,) = (a for a, own in race.found.items() if own.images and a not in race.merits)
        return {better: 0.8, f"{student}-48": 0.7}.get(arch, 0.6)

    monkeypatch.setattr(Race, "_merit", merit)
    cnnvit.screen_study(study, runs=store.folder, device="cpu")
    chosen = finalists(study, store)
    if better == student:
        assert list(chosen.models) == [f"{student}-frozen", student]
    else:
        assert list(chosen.models) == [f"{student}-48-frozen", f"{student}-48-taught"]
        assert chosen.models[f"{student}-48-taught"].teacher.model == f"timm:{better}"
        assert {job.spec.recipe.image_size for job in store.jobs(chosen)} == {48}
