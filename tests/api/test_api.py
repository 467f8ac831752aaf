"""The Python API. Recorded runs, scikit-learn and plain PyTorch are its oracles."""

import ast
import copy
import doctest
import re
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import ROOT, TINY, command
from PIL import Image
from ruamel.yaml import YAML
from safetensors.torch import load_file, save
from sklearn.metrics import log_loss
from torch import nn

import cnnvit
from cnnvit.errors import Stopped
from cnnvit.metrics import per_image
from cnnvit.training.loop import seed_epoch

FUNCTIONS = [name for name in cnnvit.__all__ if callable(getattr(cnnvit, name))]


@pytest.fixture(autouse=True)
def _as_the_records_were_made(monkeypatch):
    monkeypatch.setenv("CNNVIT_PRECISION", "fp32")


@pytest.fixture
def data(study):
    return cnnvit.load_data("digits", study.recipe)


def linear():
    torch.manual_seed(0)
    return nn.Sequential(nn.Flatten(), nn.Linear(192, 10))


@pytest.mark.parametrize("name", [name for name in FUNCTIONS if name.islower()])
def test_each_public_function_has_an_example_that_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS)
    (found,) = doctest.DocTestFinder().find(getattr(cnnvit, name), globs={"cnnvit": cnnvit})
    failed, tried = runner.run(found)
    assert tried and not failed


def test_editors_see_every_public_name():
    tree = ast.parse((ROOT / "cnnvit/__init__.py").read_text())
    (block,) = (node for node in tree.body if isinstance(node, ast.If))
    seen = {alias.name: line.module for line in block.body for alias in line.names}
    assert sorted(seen) == sorted(cnnvit.__all__)
    assert all(seen[name] == getattr(cnnvit, name).__module__ for name in FUNCTIONS)
    page = (ROOT / "docs/api.md").read_text("utf-8")
    assert not [name for name in seen if not re.search(rf"`(cnnvit\.)?{name}", page)]


def test_reading_loads_no_torch():
    script = "import cnnvit, sys; cnnvit.load_report('paper').choice\n"
    script += "cnnvit.load_run('paper', 'vit', 29).predictions(); print('torch' in sys.modules)"
    assert command(sys.executable, "-c", script) == (0, "False\n")


def test_fit_and_evaluate_are_a_recorded_runs_own_path(study, data, trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = cnnvit.load_run(study, "vit", 29, runs=trained.folder)
    seed_epoch(29, 0)
    model = cnnvit.build_model("vit", 10, image_size=8, **study.models["vit"].args)
    history = cnnvit.fit(model, data, study.recipe, seed=29, device="cpu")
    same = ["epoch", "train_loss", "val_loss", "val_top1", "lr"]
    pd.testing.assert_frame_equal(history[same], run.history[same])
    torch.testing.assert_close(model.state_dict(), load_file(run.folder / "best.safetensors"))
    assert not model.training and not list(tmp_path.iterdir())

    for split, condition in (("test", "clean"), ("validation", "noise"), ("test", "fog:3")):
        stored = run.predictions(split, condition)
        for each in (model, run.model()):
            found = cnnvit.evaluate(each, data, study.recipe, split, condition, device="cpu")
            whole = condition != "fog:3"  # of which a subset of the rows and columns is stored
            assert found.attrs == stored.attrs and (found.shape == stored.shape) == whole
            pd.testing.assert_frame_equal(found.loc[stored.index, list(stored)], stored, rtol=5e-3)


def test_evaluate_agrees_with_plain_pytorch_and_changes_nothing(study, data):
    model = nn.Sequential(nn.BatchNorm2d(3), *linear()).train()
    before = copy.deepcopy(model.state_dict())
    scores = cnnvit.evaluate(model, data, study.recipe, device="cpu")
    torch.testing.assert_close(model.state_dict(), before)
    assert model.training
    pixels = torch.from_numpy(data["test"].images).permute(0, 3, 1, 2) / 255
    p = model.eval()((pixels - 0.3) / 0.3).softmax(1).detach().numpy()
    assert scores["prediction"].tolist() == p.argmax(1).tolist()
    assert scores["nll"].mean() == pytest.approx(log_loss(data["test"].labels, p), rel=1e-5)


def test_fit_keeps_the_best_epoch_and_takes_a_loss_and_an_augmentation(study, data):
    model, seen, batches = linear(), [], []

    def turning(logits, labels):
        return nn.functional.cross_entropy(logits, labels) * (-1 if seen else 1)

    def augment(images):
        batches.append(images)
        return images.flip(1)  # the channels of a grey image

    state = torch.get_rng_state()
    history = cnnvit.fit(
        model, data, study.recipe, loss=turning, augment=augment, on_epoch=seen.append
    )
    assert list(map(len, seen)) == [1, 2, 3] and history["val_top1"].idxmax() == 0
    kept = cnnvit.evaluate(model, data, study.recipe, "validation")["correct"].mean()
    assert kept == history["val_top1"][0] > history["val_top1"][2]
    assert batches[-2].shape == (64, 3, 8, 8) and (batches[-2].min(), batches[-2].max()) == (0, 1)
    assert torch.equal(state, torch.get_rng_state())
    blind = cnnvit.fit(linear(), data, study.recipe, augment=torch.zeros_like)
    assert blind["train_loss"].min() > 2.2


def test_an_interrupted_fit_leaves_a_model_that_can_be_saved(study, data):
    def stop(history):
        raise KeyboardInterrupt

    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Flatten(), nn.Dropout(), nn.LazyLinear(10))
    with pytest.raises(Stopped, match="best weights so far"):
        cnnvit.fit(model, data, study.recipe, on_epoch=stop)
    assert save(model.state_dict()) and not any("forward" in vars(m) for m in model.modules())


def test_an_interrupted_run_lets_go_of_its_lock_and_resumes(study, trained, tmp_path):
    def stop(history):
        raise KeyboardInterrupt

    run = cnnvit.plan_run(study, "cnn", 11, runs=tmp_path)
    with pytest.raises(Stopped, match="finished epochs are saved") as _kept_as_a_kernel_would:
        run.train(device="cpu", on_epoch=stop)
    run.train(device="cpu")
    assert run.history["attempt"].tolist() == [1, 2, 2] and run.learnt
    expected = cnnvit.load_run(study, "cnn", 11, runs=trained.folder)
    pd.testing.assert_frame_equal(run.scores, expected.scores)


def test_a_pretrained_module_is_fed_its_own_pair(study, data, trained):
    run = cnnvit.load_run(study, "cnn", 11, runs=trained.folder)
    other = study.recipe.model_copy(update={"mean": (1, 1, 1), "std": (0.01,) * 3})
    found = cnnvit.evaluate(run.model(), data, other, device="cpu")
    assert found["prediction"].equals(run.predictions()["prediction"])
    args = study.models["cnn"].args
    model = cnnvit.build_model("cnn", 10, weights=run.folder / "best.safetensors", **args)
    assert model.normalisation == study.recipe.normalisation


def test_own_images_keep_their_files_and_names(study, tmp_path):
    rng = np.random.default_rng(0)
    for name in ("<b>", "dog"):
        (tmp_path / name).mkdir()
        for i in range(15):
            Image.fromarray(rng.integers(0, 255, (8, 8, 3), np.uint8)).save(
                f"{tmp_path}/{name}/{i}.png"
            )
    data = cnnvit.load_data(tmp_path, study.recipe)
    assert data.classes == ["<b>", "dog"] and "<b>" not in data._repr_html_()
    assert data.counts.sum(axis=1).tolist() == [15, 15]
    for split in (data["train"], data["test"][[4, 1]]):
        for path, image, label in zip(split.paths, split.images, split.labels, strict=True):
            assert (np.asarray(Image.open(path)) == image).all() and data.classes[label] in path
    figure = cnnvit.show_images(data["test"][:2].images, ["$a$", 7])
    assert [axis.get_title() for axis in figure.axes[:2]] == ["$a$", "7"]
    assert (figure.axes[1].images[0].get_array() == data["test"][1].images[0]).all()


def test_keywords_make_another_study_as_extends_would(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    keys = {"seeds": np.arange(2), "recipe": {"lr": "1e-5"}, "models": {"vit": None}, "data": "my"}
    study = cnnvit.load_study("paper", **keys)
    (tmp_path / "same.yaml").write_text(
        "extends: paper\nseeds: [0, 1]\nrecipe: {lr: 1e-5}\nmodels: {vit: null}\ndata: my"
    )
    assert study.model_copy(update={"path": tmp_path / "same.yaml"}) == cnnvit.load_study(
        "same.yaml"
    )
    assert study.name.startswith("paper-") and cnnvit.load_study(study.name) == study


def test_a_file_that_a_notebook_wrote_beside_itself_is_found(tmp_path, monkeypatch):
    (folder := tmp_path / "notebooks").mkdir()
    (folder / "train.ipynb").touch()
    (folder / "nets.py").write_text("from cnnvit.models.cnn import CNN")
    monkeypatch.chdir(folder)
    study = cnnvit.load_study("demo", models={"mine": {"model": "nets.py:CNN"}})
    assert study.models["mine"].model == f"{folder}/nets.py:CNN"
    assert cnnvit.build_model("nets.py:CNN", 3).head.out_features == 3


@pytest.mark.parametrize(("block", "drawn"), [(False, [1, 2, 3]), (True, [3])])
def test_live_curves_end_with_every_epoch(monkeypatch, block, drawn):
    figures, history = [], cnnvit.load_run("paper", "cnn", 11).history
    monkeypatch.setattr("cnnvit.api.live._in_place", lambda: figures.append)
    curves = cnnvit.live_curves()
    with curves if block else nullcontext():
        for epoch in (1, 2, 3):
            curves(history.head(epoch))
    lines = [figure.axes[0].lines[0].get_ydata() for figure in figures]
    assert list(map(len, lines)) == drawn and list(lines[-1]) == list(history["train_loss"][:3])


def test_parameters_are_coerced_by_type(tmp_path):
    typed = cnnvit.plan_run(str(TINY), "cnn", "29", epochs=2.0, runs=str(tmp_path))
    assert typed == cnnvit.plan_run(TINY, "cnn", 29, epochs=2, runs=tmp_path)


@pytest.mark.parametrize(
    ("call", "told"),
    [
        ("load_study('demo', sedes=1)", "Did you mean 'seeds'"),
        ("load_study('demo', models={'a': {'model': model}})", "%%writefile nets.py"),
        ("load_data('digits', study)", r"(?s)must be a Recipe, not Study.*\)\.recipe\)"),
        ("load_data('digits', recipe)['val']", "train, validation, test"),
        (
            "fit(type(model), data, recipe)",
            r"(?s)must be a Module, not the class.*cnnvit\.fit\(model",
        ),
        ("fit(model, data, recipe, sead=1)", "Did you mean 'seed'"),
        ("fit(model, data, recipe, epochs=1)", "epochs belongs to the recipe"),
        ("load_study('demo', epochs=1)", "belongs to the recipe"),
        ("fit(model, data, recipe, augment=lambda x: (x - 0.5) / 0.5)", "leave out .*Normalize"),
        ("fit(model, data, recipe, augment=lambda x: x[..., 1:])", "keep the batch's shape"),
        ("fit(model, data, recipe, loss=nn.CrossEntropyLoss)", r"as nn.CrossEntropyLoss\(\) does"),
        ("fit(model, data, recipe, loss=nn.CrossEntropyLoss(reduction='none'))", "one number"),
        ("evaluate(model.append(nn.Softmax(1)), data, recipe)", "Remove its softmax"),
        ("compare(dict(a=floats, b=floats))", "a class, not a probability"),
        ("fit(model, data)", "missing a required argument: 'recipe'"),
        ("fit(model[:1], data, recipe)", r"must give \(2, 10\) logits"),
        ("fit(model, data, cnnvit.load_study('demo').recipe)", "Give load_data the same recipe"),
        ("evaluate(model, data, recipe, condition='fog:9')", "Did you mean 'fog:3'"),
        ("load_run('paper', 'cnm', 11)", "Did you mean 'cnn'"),
        ("load_run('paper', 'cnn', 12)", r"finished seeds are \[11, 29, 47\]"),
        ("load_run('paper', 'cnn', 11).predictions(condition='nois')", "Did you mean 'noise'"),
        ("load_run('lightweight-small', 'resnet18', 42)", "Give dataset= one of"),
        ("load_run('tuned', 'cnn', 11).model()", "published without weights"),
        ("plan_run('demo', 'cnn', 11, epochs=0)", "epochs cannot be 0"),
        ("show_images(data['test'].images)", "1 to 64 images"),
    ],
)
def test_a_wrong_argument_is_answered_with_what_to_type(study, data, call, told):
    known = {"study": study, "recipe": study.recipe, "data": data, "model": linear(), "nn": nn}
    known["floats"] = pd.DataFrame({"label": [0, 1], "prediction": [0.1, 0.9]})
    with pytest.raises(cnnvit.Refusal, match=told):
        eval(f"cnnvit.{call}", {"cnnvit": cnnvit, **known})


def test_a_run_that_names_the_largest_class_has_not_learnt(study, trained, monkeypatch):
    labels = np.repeat([0, 1], [95, 5])
    run = cnnvit.load_run(study, "cnn", 11, runs=trained.folder)
    for answers, learnt in ((labels, True), (0 * labels, False)):
        frame = pd.DataFrame(per_image(np.eye(10)[answers], labels)).assign(
            correct=answers == labels
        )
        monkeypatch.setattr(type(run), "predictions", lambda *_, frame=frame: frame)
        assert run.learnt == learnt
    shown = run.scores.loc[("clean", "test")][["top1", "majority_baseline", "balanced_top1"]]
    assert shown.tolist() == pytest.approx([0.95, 0.95, 0.5])


def test_parallel_jobs_may_load_one_changed_study(monkeypatch):
    def slowly(self, keys, file):
        file.touch()
        time.sleep(0.3)
        real(self, keys, file)

    real = YAML.dump
    monkeypatch.setattr(YAML, "dump", slowly)

    def load(wait):
        time.sleep(wait)
        return cnnvit.load_study("demo", seeds=[8128]).seeds

    with ThreadPoolExecutor() as pool:
        assert list(pool.map(load, [0, 0.15])) == [(8128,)] * 2


@pytest.mark.parametrize("page", ["api.md", "models.md"])
def test_the_examples_in_the_docs_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "nets.py").write_text("from cnnvit.models.cnn import CNN as make")
    monkeypatch.setattr(cnnvit, "run_study", cnnvit.check_budget)  # its own example runs it
    blocks = re.findall(r"(?s)```python\n(.*?)```", (ROOT / "docs" / page).read_text("utf-8"))
    names = {}
    for block in blocks:
        exec(block, names)
    assert isinstance(names["model"], nn.Module)
