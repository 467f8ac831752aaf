"""Groups and uneven classes, from the split to the report and the export."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import TINY, audit, picture, write_study
from hypothesis import given, strategies as st
from PIL import Image
from scipy.stats import binomtest
from sklearn.metrics import confusion_matrix, precision_recall_fscore_support

import cnnvit
from cnnvit.analysis.intervals import balanced_sample, difference, mean_interval, share_interval
from cnnvit.cli import main
from cnnvit.data.split import divide_groups
from cnnvit.study.recipe import Recipe


def clustered(rng, groups, seeds=3):
    """Two equally good models, each with its own luck in a group. Groups differ in size."""
    own = np.repeat(range(groups), rng.geometric(1 / 8, groups))
    chances = 0.7 + 0.25 * rng.choice([-1, 1], (2, 1, groups))[..., own]
    return own, rng.random((2, seeds, len(own))) < chances


@pytest.mark.parametrize(("groups", "seeds"), [(15, 3), (60, 3), (60, 1)])
def test_intervals_cover_with_groups_and_would_not_without(groups, seeds):
    rng, covered = np.random.default_rng(0), []
    for _ in range(400):
        own, (a, b) = clustered(rng, groups, seeds)
        labels = (rng.random(groups) < 0.3).astype(int)[own]
        labels[[0, -1]] = 0, 1
        samples = [balanced_sample(each, labels, own) for each in (a, b)]
        found = [cnnvit.difference_interval(a, b, own), difference(*samples)]
        found.append(cnnvit.difference_interval(a, b))
        low, high = share_interval(a[0], own)
        mean = mean_interval(samples[0])
        covered.append(
            [low < 0.7 < high, mean.low < 0.7 < mean.high, *(f.low < 0 < f.high for f in found)]
        )
    *grouped, ignored = np.mean(covered, axis=0)
    assert all((0.92 if groups > 15 else 0.88) < share < 0.99 for share in grouped), grouped
    assert ignored < 0.75


@given(st.integers(0, 30), st.integers(1, 30))
def test_a_share_without_groups_has_wilsons_interval(right, wrong):
    wanted = binomtest(right, right + wrong).proportion_ci(method="wilson")
    assert share_interval(np.arange(right + wrong) < right) == pytest.approx(tuple(wanted))


@given(st.integers(0, 1000))
def test_groups_stay_whole_and_every_class_reaches_every_side(seed):
    rng = np.random.default_rng(seed)
    groups = np.repeat(range(120), rng.integers(1, 9, 120))
    labels = rng.choice(4, len(groups), p=[0.55, 0.3, 0.1, 0.05])
    sides = divide_groups(
        labels, [bytes([*divmod(n, 256)]) for n in range(len(labels))], groups, [0.2, 0.1], seed
    )
    assert pd.Series(sides).groupby(groups).nunique().max() == 1
    assert pd.crosstab(labels, sides).min(axis=None) > 0
    assert np.bincount(sides) / len(sides) == pytest.approx([0.7, 0.2, 0.1], abs=0.04)


@pytest.fixture(scope="module")
def patients(tmp_path_factory):
    """One image in eight is redder, and rare. The two classes overlap."""
    root, rng, rows = tmp_path_factory.mktemp("patients"), np.random.default_rng(0), []
    for n in range(640):
        rare = n % 8 == 0
        pixels = (
            np.asarray(picture(n).resize((16, 16)), float)
            + np.r_[
                14 * rare + rng.normal(0, 5),
                0,
                0,
            ]
        )
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(root / f"={n}.png")
        rows.append((f"={n}.png", "=rare" if rare else "usual", f"p{n // 5}", n % 2))
    pd.DataFrame(rows, columns=["file", "finding", "patient", "side"]).to_csv(
        root / "t.csv", index=False
    )
    return root


def test_an_unnamed_group_is_pointed_out_and_a_named_one_is_kept_together(patients):
    plain = audit(patients, label="finding")
    assert "--group patient" in plain["notes"][-1] and "side" not in "".join(plain["notes"])
    data = cnnvit.load_data(patients, Recipe(), label="finding", group="patient")
    owners = [{int(p.rpartition("=")[2][:-4]) // 5 for p in s.paths} for s in data.splits.values()]
    assert sum(map(len, owners)) == len(set().union(*owners)) == 128
    assert data.name.digest != plain["digest"]  # so the two splits never share a run


def test_a_rare_class_is_learnt_and_its_probability_is_its_real_one(patients):
    recipe = Recipe(image_size=8, epochs=30, lr=0.05, crop_padding=0, batch_size=64, weight_decay=0)
    data, found = cnnvit.load_data(patients, recipe, label="finding"), {}
    for name, loss in (("default", None), ("plain", torch.nn.functional.cross_entropy)):
        torch.manual_seed(0)
        model = torch.nn.Sequential(
            torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten(), torch.nn.Linear(3, 2)
        )
        cnnvit.fit(model, data, recipe, loss=loss)
        found[name] = cnnvit.evaluate(model, data, recipe, "train")
    recalls = {name: own["correct"][own["label"] == 0].mean() for name, own in found.items()}
    assert recalls["default"] > 0.65 and recalls["plain"] < recalls["default"] - 0.15
    own = found["default"]
    rare = own["confidence"].where(own["prediction"] == 0, 1 - own["confidence"])
    assert rare.mean() == pytest.approx(1 / 8, abs=0.04)
    assert own["confidence"].mean() == pytest.approx(own["correct"].mean(), abs=0.05)


def test_flags_last_from_the_run_to_its_mistakes_and_its_export(patients, tmp_path, capsys):
    keys = "seeds: [1]\nbudget: null\nmodels: {vit: null}\nrecipe: {epochs: 3}\n"
    keys += "evaluation: {corruptions: false, sweep: [], adaptation_images: 0, exports: []}"
    study, runs = (
        write_study(tmp_path, f"extends: '{TINY}'\n{keys}"),
        ["--runs", str(tmp_path / "r")],
    )
    zipped = shutil.make_archive(tmp_path / "patients", "zip", patients)
    flags = ["--data", zipped, "--label", "finding", "--group", "patient"]
    assert main(["run", str(study), *flags, *runs, "--out", str(tmp_path / "out")]) == 0
    assert "The 128 groups are from the column 'patient'" in capsys.readouterr().out

    report = cnnvit.load_report(study, tmp_path / "r")
    scores = cnnvit.load_run(study, "cnn", 1, runs=tmp_path / "r").predictions()
    assert scores["group"].nunique() == pytest.approx(26, abs=4)
    true, answers = scores["label"], scores["prediction"]
    assert (
        report.tables["confusion"].iloc[:, 1:].to_numpy().tolist()
        == confusion_matrix(true, answers).tolist()
    )
    table = report.tables["recall"].sort_values("Class").fillna(0)
    precision, recall, _, count = precision_recall_fscore_support(true, answers, zero_division=0)
    wanted = np.c_[100 * precision, 100 * recall, count]
    np.testing.assert_allclose(table[["Precision (%)", "Recall (%)", "Images"]], wanted)

    mistakes, saved = report.mistakes, pd.read_csv(tmp_path / "out/mistakes.csv")
    assert len(saved) == (true != answers).sum() > 0 and saved["confidence"].is_monotonic_decreasing
    assert list(saved["file"]) == [f"'{name}" for name in mistakes["file"]]
    given_labels = pd.read_csv(patients / "t.csv").set_index("file")["finding"]
    assert list(given_labels[mistakes["file"]]) == list(mistakes["label"])
    assert 'alt="The surest mistakes' in (tmp_path / "out/report.html").read_text("utf-8")

    assert main(["export", str(study), *runs, "--arch", "cnn", "--out", str(tmp_path / "m")]) == 0
    capsys.readouterr()
    files = [str(patients / name) for name in mistakes["file"]]
    assert main(["predict", str(tmp_path / "m"), *files, "--json"]) == 0
    told = pd.DataFrame(json.loads(capsys.readouterr().out))
    assert list(told["label"]) == list(mistakes["prediction"])
    log_prior = json.loads((tmp_path / "m/model.json").read_bytes())["log_prior"]
    real = pd.DataFrame(list(told["probabilities"])) * np.exp(log_prior)
    of_labels = [real.at[row] / real.loc[row[0]].sum() for row in told["label"].items()]
    np.testing.assert_allclose(of_labels, mistakes["confidence"], atol=2e-3)
