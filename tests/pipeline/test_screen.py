"""The screen: its heads, its rules, and the whole of it from a folder to an export."""

import json
import os
import shutil
import socket

import numpy as np
import pytest
from helpers import CNNVIT, ROOT, command, write_study
from PIL import Image

import cnnvit
from cnnvit.analysis import screening
from cnnvit.cli import main
from cnnvit.errors import Refusal
from cnnvit.records.formats import Cost
from cnnvit.study.finalists import of_finalists
from cnnvit.study.identity import plan_job
from cnnvit.study.stages import core_stages

SCREENED = ROOT / "tests/screen.yaml"


def test_early_rounds_seldom_drop_the_best_and_soon_drop_the_hopeless():
    rng, true = np.random.default_rng(0), {"best": 0.9, "a": 0.88, "b": 0.87, "c": 0.86, "d": 0.7}
    dropped = []
    for _ in range(300):
        hardness = rng.random(160)  # half of each model's mistakes are every model's
        draws = {a: np.where(rng.random(160) < 0.7, hardness, rng.random(160)) for a in true}
        correct = {arch: draws[arch] < true[arch] for arch in true}
        left = screening.survivors(correct, np.arange(160) % 4, [list(true)], 2, is_first=True)
        dropped.append(true.keys() - left)
    assert np.mean(["best" in each for each in dropped]) < 0.05
    assert np.mean(["d" in each for each in dropped]) > 0.98
    assert [screening.rounds(n, 5) for n in (100, 230, 2000)] == [
        [100],
        [230],
        [160, 400, 1000, 2000],
    ]


def admission(**limits):
    study = cnnvit.load_study("photos", selection=limits)
    costs = {
        arch: Cost(
            params=mib * 2**18,
            params_a_class=0,
            macs=1,
            latency_ms=ms,
            batched_ms=1,
            download_mib=0,
        )
        for arch, mib, ms in (("mobilenet", 6, 3), ("resnet", 43, 18), ("dinov2", 83, 60))
    }
    return screening.admit(study, costs)


@pytest.mark.parametrize("limits", [{"max_file_mib": 15}, {"max_latency_ms": 10}])
def test_a_model_that_fits_only_as_int8_stays_in_beside_one_that_is_sure_to_fit(limits):
    found = admission(**limits)
    assert (found.as_int8, list(found.ruled_out)) == (["resnet"], ["dinov2"])
    merits = {"mobilenet": 0.8, "resnet": 0.85, "dinov2": 0.9}
    assert screening.winners(merits, found.contests) == ["resnet", "mobilenet"]


def test_without_limits_a_small_model_stays_however_far_behind():
    found, labels = admission(), np.arange(400) % 2
    shares = {"mobilenet": 0.6, "resnet": 0.7, "dinov2": 0.95}
    correct = {arch: np.arange(400) < 400 * share for arch, share in shares.items()}
    assert screening.survivors(correct, labels, found.contests, 2, False) == {"mobilenet", "dinov2"}
    assert screening.worth_tuning(shares, found.eligible, 2) == ["dinov2"]
    assert screening.worth_tuning(shares | {"dinov2": 0.995}, found.eligible, 2) == []


def test_a_fine_tuned_run_of_the_last_release_is_found_under_todays_recipe(tmp_path):
    stored = shutil.copytree(ROOT / "tests/stored/format-1-release-0.4.0", tmp_path / "stored")
    study, runs = stored / "funnel.yaml", stored / "funnel-runs"
    then = cnnvit.load_report(study, runs).results
    study.write_text(study.read_text().replace("epochs: 2", "epochs: 3, lr: 0.01"))
    now = cnnvit.load_report(study, runs).results
    assert "small" in set(now["arch"]) and now.equals(then)


def test_photos_measures_noise_only_if_something_asks_for_it():
    asks = [{}, {"evaluation": {"noise_images": 9}}, {"selection": {"weights": {"noise": 1}}}]
    stages = [core_stages(cnnvit.load_study("photos", **keys)) for keys in asks]
    assert [[stage.images for stage in own[1:]] for own in stages] == [[], [9], [None]]


def test_more_seeds_come_only_where_they_could_change_the_choice():
    assert screening.is_close({"a": 0.9, "b": 0.897, "frozen": 0.8}, {"a", "b"}, 1)
    assert not screening.is_close({"a": 0.9, "b": 0.897, "frozen": 0.8}, {"a", "b"}, 2)
    assert not screening.is_close({"a": 0.9, "frozen": 0.899}, {"a"}, 1)
    assert not screening.is_close({"a": 0.8, "b": 0.8, "frozen": 0.9}, {"a", "b"}, 1)


def test_a_class_that_cross_validation_cannot_teach_is_not_scored():
    labels, families = np.array([0, 0, 1, 1, 2, 3, 3]), np.array([0, 1, 2, 3, 4, 5, 5])
    assert list(labels[screening.can_be_scored(labels, families)]) == [0, 0, 1, 1]


def test_from_a_folder_to_an_export_first_quickly_and_then_in_full(tmp_path, capsys):
    digits = cnnvit.load_data("digits", cnnvit.load_study(SCREENED).recipe)["train"]
    for place, (image, label) in enumerate(zip(digits.images, digits.labels, strict=True)):
        label = (label + 1) % 4 if place % 20 == 0 and label < 4 else label  # or nothing is tuned
        if label < 4:
            (folder := tmp_path / f"photos/{label}").mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(folder / f"{place}.png")
    gone = "models: {gone: {model: 'timm:mobilenetv3_small_050', weights: no_such_tag}}"
    study = write_study(tmp_path, f"extends: '{SCREENED}'\nseeds: [1]\n{gone}")
    where = [str(study), "--runs", str(runs := tmp_path / "runs")]
    given = [*where, "--data", str(tmp_path / "photos"), "--max-params", "7e5"]
    given += ["--max-file-mib", "5", "--max-latency-ms", "500"]
    assert main(["status", *given]) == 0
    assert f"3 models to screen on {(digits.labels < 4).sum()} images" in (
        told := capsys.readouterr().out
    )
    assert "large is ruled out" in told and not runs.exists()

    assert main(["run", *given, "--quick", "--out", str(tmp_path / "out")]) == 0
    assert "gone is left out" in capsys.readouterr().out
    report = cnnvit.load_report(study, runs)
    fates = {each.arch: (each.fate, each.reason) for each in report.study.candidates}
    assert report.choice == "cnn-frozen" and report.study.screen is None
    assert fates["vit"] == ("behind", "") and "over max_params 700,000" in fates["large"][1]
    assert fates["gone"][0] == "not loaded" and "no_such_tag" in fates["gone"][1]
    (kept,) = runs.glob("*-seed*/complete.json")
    before, quick = kept.read_bytes(), cnnvit.load_run(study, "cnn-frozen", 1, runs=runs)
    assert main(["export", *where, "--out", str(tmp_path / "model")]) == 0
    told = capsys.readouterr().out
    assert f"trained on {tmp_path / 'photos'}" in told
    card = (tmp_path / "model/README.md").read_text("utf-8")
    assert "Choose CNN (frozen)" in told and "Choose CNN (frozen)" in card
    assert "quick run" in told
    assert main(["export", *where, "--out", str(tmp_path / "no"), "--arch", "large"]) == 1
    assert "over max_params" in capsys.readouterr().err
    assert "(MIT)" not in (tmp_path / "model/README.md").read_text("utf-8")  # it has no checkpoint
    test = cnnvit.load_data(tmp_path / "photos", report.study.recipe)["test"]
    capsys.readouterr()
    assert main(["predict", str(tmp_path / "model"), *test.paths, "--json"]) == 0
    answers = [int(row["label"]) for row in json.loads(capsys.readouterr().out)]
    assert (
        answers == list(quick.predictions()["prediction"])
        and np.mean(answers == test.labels) > 0.85
    )

    report = cnnvit.run_study(study, tmp_path / "photos", runs, tmp_path / "out")
    assert list(report.study.models) == ["cnn-frozen", "cnn"] and kept.read_bytes() == before

    # A quick run afterwards hides nothing.
    again = ["--data", str(tmp_path / "photos"), "--quick", "--out", str(tmp_path / "out")]
    assert main(["run", *where, *again]) == 0
    assert list(cnnvit.load_report(study, runs).study.models) == ["cnn-frozen", "cnn"]


def test_a_frozen_model_is_one_run_for_all_seeds_and_all_recipes():
    data = cnnvit.load_data("digits", cnnvit.load_study(SCREENED).recipe).name
    ids = [
        [
            plan_job(
                of_finalists(cnnvit.load_study(SCREENED, recipe=keys), [arch]), arch, seed, data
            ).spec.id
            for arch in ("cnn-frozen", "cnn")
        ]
        for seed, keys in (
            (1, {"lr": 0.1}),
            (2, {"lr": 0.1}),
            (1, {"epochs": 9}),
            (1, {"split_seed": 9}),
        )
    ]
    assert [len(set(own)) for own in zip(*ids, strict=True)] == [2, 4]


@pytest.mark.parametrize("keys", [{"budget": {"tolerance": 1}}, {"selection": {"split": "test"}}])
def test_what_a_screen_cannot_honour_is_refused(keys):
    with pytest.raises(Refusal, match="a screen does not go with"):
        cnnvit.load_study(SCREENED, **keys)


def test_without_any_checkpoint_it_says_how_to_work_offline(tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        hub = {
            "HF_ENDPOINT": f"http://127.0.0.1:{closed.getsockname()[1]}",
            "no_proxy": "127.0.0.1",
        }
        environment = os.environ | hub | {"HF_HOME": str(tmp_path), "HF_HUB_CACHE": str(tmp_path)}
        one = "{model: 'timm:mobilenetv3_small_050', weights: lamb_in1k, args: null}"
        keys = f"selection: null\nmodels: {{cnn: {one}, vit: null, large: null}}"
        study = write_study(tmp_path, f"extends: '{SCREENED}'\n{keys}")
        code, told = command(*CNNVIT, "run", study, env=environment, cwd=tmp_path)
    assert code == 1 and "To work offline" in told


def test_every_checkpoint_on_the_shelf_has_the_licence_that_timm_gives():
    timm = pytest.importorskip("timm", "1.0.32", "an old timm records few licences")
    for entry in cnnvit.load_study("photos").models.values():
        assert timm.get_pretrained_cfg(entry.repository[5:]).license == entry.licence.lower()


def test_records_of_the_first_releases_photos_open_through_photos_plain(tmp_path):
    """The ids are those that d8597da gives these runs."""
    study = cnnvit.load_study(write_study(tmp_path, "extends: photos-plain", "photos"))
    data = cnnvit.load_data("digits", cnnvit.load_study(SCREENED).recipe).name
    assert [plan_job(study, arch, 1, data).spec.id for arch in study.models] == [
        "cb865db9923f",
        "ececf5e6ed3e",
        "7cbd71763229",
    ]
