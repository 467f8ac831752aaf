"""Files that earlier releases wrote, which every later one must open. Never edit tests/stored/."""

import json
import shutil
from zipfile import ZipFile

import pandas as pd
import pytest
from helpers import CNNVIT, ROOT, command, train
from PIL import Image
from safetensors.torch import load

import cnnvit
from cnnvit.cli import main
from cnnvit.evaluation.scorer import load_model
from cnnvit.records import run as files
from cnnvit.records.store import Store
from cnnvit.study.load import load_study


@pytest.fixture(params=sorted(path.name for path in (ROOT / "tests/stored").glob("format-*")))
def stored(request, tmp_path):
    return shutil.copytree(ROOT / "tests/stored" / request.param, tmp_path / "stored")


@pytest.mark.fault
def test_records_report_as_they_did_and_the_users_code_is_not_run(stored, monkeypatch):
    monkeypatch.setenv("NETS_MUST_NOT_RUN", "1")
    flags = ["--runs", "runs", "--timings", "timings.json", "--out", "report"]
    code, told = command(*CNNVIT, "report", "stored.yaml", *flags, cwd=stored)
    assert code == 0, told
    then, now = (pd.read_csv(folder / "results.csv") for folder in (stored, stored / "report"))
    both = then.merge(now, how="left", on=list(then)[:-1])
    assert both["value_x"].tolist() == pytest.approx(both["value_y"].tolist(), abs=1e-9)
    assert len(pd.read_csv(stored / "report/timing.csv")) == 6


def test_weights_load_and_a_checkpoint_resumes(stored):
    study, done = load_study(stored / "stored.yaml"), Store(stored / "runs")
    cnn, own = done.jobs(study)
    assert load_model(own, done.own(own))[1].weight.shape == (10, 192)
    run = train(cnn, Store(stored / "unfinished"))
    assert run.history()["attempt"].tolist() == [1, 1, 2]
    expected = load(done.own(cnn).checked(files.WEIGHTS))
    for name, value in load(run.checked(files.WEIGHTS)).items():  # other CPUs round otherwise
        assert value.numpy() == pytest.approx(expected[name].numpy(), abs=5e-3)


def test_an_export_predicts_as_it_did(stored, monkeypatch, capsys):
    monkeypatch.chdir(stored)
    assert main(["predict", "export", "digit.png", "--json"]) == 0
    (now,), (then,) = map(
        json.loads, (capsys.readouterr().out, (stored / "prediction.json").read_text())
    )
    assert now == pytest.approx(then, abs=1e-4)


def test_an_export_with_statuses_answers_as_it_did():
    stored = ROOT / "tests/stored/export-format-2"
    (then,) = json.loads((stored / "prediction.json").read_text())
    blank = Image.new("RGB", (8, 8))
    now, other = cnnvit.Classifier(stored / "export").predict([stored / "digit.png", blank])
    assert now["probabilities"] == pytest.approx(then["probabilities"], abs=1e-4)
    assert (now["status"], other["status"]) == (then["status"], "unfamiliar")


def test_a_screened_study_reports_and_exports_without_its_images(tmp_path, capsys):
    stored = shutil.copytree(ROOT / "tests/stored/format-1-release-0.4.0", tmp_path / "stored")
    study, runs = stored / "funnel.yaml", stored / "funnel-runs"
    report = cnnvit.load_report(study, runs)
    then = pd.read_csv(stored / "funnel-results.csv")
    pd.testing.assert_frame_equal(report.results, then, check_dtype=False, atol=1e-9)
    assert report.choice == "small-frozen" and report.study.exclude == ("other",)
    assert "Related photos were not looked for" in str(report.answer)
    fates = [candidate.fate for candidate in report.study.candidates]
    assert fates == ["finalist", "behind", "over a limit"]
    assert main(["export", str(study), "--runs", str(runs), "--out", str(tmp_path / "model")]) == 0
    with ZipFile(stored / "photos.zip") as photos:
        files = [photos.extract(f"photos/{name}/0.png", tmp_path) for name in ("red", "blue")]
    capsys.readouterr()
    assert main(["predict", str(tmp_path / "model"), *files, "--json"]) == 0
    assert [row["label"] for row in json.loads(capsys.readouterr().out)] == ["red", "blue"]
