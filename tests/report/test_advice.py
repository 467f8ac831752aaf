"""The engineer's page and answer: what to ship, which labels to check, and what to do next."""

import shlex
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import TINY, variant
from report_inputs import (
    EVEN,
    RARE,
    recast,
    run_notebook,
    said,
    staged,
    with_data,
    with_dataset,
    with_study,
    wrong,
)
from scipy.special import softmax

import cnnvit
from cnnvit.analysis.collect import collect
from cnnvit.cli import main
from cnnvit.errors import Refusal
from cnnvit.records.resolved import save_resolved
from cnnvit.records.run import Folds, RunFolder
from cnnvit.report import advice, style
from cnnvit.report.commands import compare_command, export_command, run_command
from cnnvit.report.report import Report
from cnnvit.study.load import with_flags
from cnnvit.study.schema import Candidate

COST = {"params": 9, "macs": 9, "latency_ms": 2.04, "file_mib": 31.2, "images": 9, "accuracy": 0.5}
PLANTED = [5, 300, 700]


@pytest.fixture(scope="module")
def real(study, trained):
    return collect(study, trained)[0]


def screened(runs, **files_mib):
    """As if a screen had picked its models, so that nothing else has timed them."""
    candidates = [
        Candidate(arch=a, label=a, fate="finalist", **COST | {"file_mib": files_mib.get(a, 31.2)})
        for a in runs.archs
    ]
    return with_study(replace(runs, timings=[]), candidates=candidates, note=None, budget=None)


def curve_of(errors, asked=2000):
    """Of one class and five equal folds, with these shares of errors."""
    rows = [
        (share, fold, 0, round(4 * asked * share), asked, round(asked * (1 - error)))
        for share, error in zip((0.125, 0.25, 0.5, 1.0), errors, strict=True)
        for fold in range(5)
    ]
    return pd.DataFrame(rows, columns=["share", "fold", "label", "taught", "asked", "right"])


@pytest.fixture
def frozen(real, monkeypatch):
    """One model with a curve, whose cross-validation gets all but three training labels right."""
    runs = screened(recast(real, {"A": "cnn"}, seeds=1))
    (run,) = runs.records["A"]
    labels = np.concatenate([Report([real]).images(s).labels for s in ("train", "validation")])
    answers = labels.copy()
    answers[PLANTED] = (answers[PLANTED] + 1) % 10
    logits = 9 * np.eye(10)[answers]
    logits[PLANTED] *= [[3], [5], [4]]
    run = replace(run, folds=Folds(logits, labels, np.arange(len(labels)), logits[:0]))
    monkeypatch.setattr(RunFolder, "curve", lambda _: curve_of([0.4, 0.3, 0.225, 0.16875]))
    return replace(runs, records={"A": [run]})


def test_every_image_is_ranked_by_the_held_out_probability_of_its_label(frozen, tmp_path):
    report, (run,) = Report([frozen], tmp_path), frozen.records["A"]
    suspects, train = report.suspects, report.images("train")
    columns = ["file", "label", "prediction", "confidence", "split", "label_probability"]
    assert list(suspects) == columns and suspects["label_probability"].is_monotonic_increasing
    assert suspects["split"].value_counts().to_dict() == report.data.counts
    assert list(suspects["file"][:3]) == train[[300, 700, 5]].paths
    assert list(suspects["label"][:3].astype(int)) == list(train.labels[[300, 700, 5]])

    own = report.held_out.query("split == 'train'").sort_values("image")
    expected = softmax(run.folds.logits / run.temperatures["base"], axis=1)
    expected = expected[np.arange(len(train)), train.labels]
    np.testing.assert_allclose(own["label_probability"], expected, rtol=1e-4)
    assert list(own.query("disputed")["image"]) == PLANTED

    run_notebook("photos", report)
    assert list(pd.read_csv(tmp_path / "suspects.csv")["file"]) == list(suspects["file"])
    first = report.figure("suspects").axes[0]
    assert (first.images[0].get_array() == train.images[300]).all()
    assert first.get_title() == str(train.labels[300])


def test_a_published_page_names_no_file_and_no_folder(frozen, tmp_path):
    runs = with_study(with_dataset(frozen, path="/home/me/scans"), is_public=True)
    report = Report([runs], tmp_path)
    told = said("photos", report) + str(report.shipping) + str(report.answer)
    assert "disputes" in told and "/home/me" not in told and str(runs.store.folder) not in told
    assert not list(tmp_path.glob("*.csv"))
    with pytest.raises(Refusal, match="Heat maps need the images"):
        report.heatmaps([0])
    with pytest.raises(Refusal, match="published report shows no image"):
        report.suspects  # noqa: B018


def test_the_answer_has_one_accuracy_and_three_steps_in_under_ten_lines(frozen):
    doubts = ("Pictures in two classes (3): a.jpg ~ b.jpg. Remove that copy.", "Odd. Very odd.")
    report = Report([with_dataset(frozen, doubts=doubts)])
    lines = str(report.answer).splitlines()
    right = report.chosen_predictions["correct"]
    assert lines[0].startswith(f"The best model is A. It got {right.mean():.1%} of 359 test photos")
    assert lines[1].startswith("Its file takes 31 MiB, and a photo takes about 2 ms.")
    assert lines[2] == "Warnings, explained at the report's end: Pictures in two classes (3); Odd."
    assert [line[:2] for line in lines[3:]] == ["1.", "2.", "3."]
    assert f"Check {report.held_out['disputed'].sum()} labels" in lines[3]
    assert f"gain {100 * report.forecast.gain:.1f} points" in lines[4]
    assert doubts[0] in said("photos", report)


def test_the_curve_is_drawn_with_its_forecast_or_is_called_flat(frozen, monkeypatch):
    report = Report([frozen])
    measured, ahead = (line.get_xydata() for line in report.figure("more-photos").axes[0].lines)
    assert measured[:3].tolist() == [[1000, 60], [2000, 70], [4000, 77.5]]
    assert ahead[1] == pytest.approx([16000, measured[-1, 1] + 100 * report.forecast.gain])

    monkeypatch.setattr(RunFolder, "curve", lambda _: curve_of([0.2] * 4))
    assert "the curve is flat" in said("photos", report)
    assert "more photos" not in str(report.next_steps)


@pytest.mark.parametrize(
    ("labels", "answers", "told"),
    [
        (EVEN, wrong(20), "so expect 92 to 97% on new photos like them. It is fit for use if"),
        (EVEN, wrong(20), "up to one wrong answer in 13."),
        (EVEN, wrong(20), "Ship A. It got 95.0% of 400 test photos right"),
        (EVEN, wrong(130), "It is not fit to work alone"),
        (RARE, np.where(np.arange(400) < 170, RARE, 0), 'but not for "1", which it mostly gets'),
        (RARE, wrong(40, RARE), "No model is ready to label images on its own."),
        (EVEN, wrong(200), "No model is shown to do better than guessing"),
    ],
)
def test_whether_it_is_fit_for_use_is_said(real, labels, answers, told):
    report = Report([screened(staged(real, {"A": (9, answers)}, labels))])
    assert told in report.shipping.paragraphs[0].text


def test_with_a_normal_class_the_page_has_both_rates_and_their_trade_off(real):
    answers = np.where(np.arange(400) < 40, 1, EVEN)  # 20 of the 200 normal photos are held back
    runs = screened(staged(real, {"A": (9, answers)}, normal="0"))
    logits = 3 * np.eye(10)[answers]
    logits[:, 0] += np.linspace(0, 1, 400) * (answers == 0)
    stored = dict.fromkeys([("base", "validation"), ("base", "test")], logits)
    records = {"A": [replace(run, logits=stored) for run in runs.records["A"]]}
    report = Report([with_dataset(replace(runs, records=records), digest="not here")])
    told = report.shipping.paragraphs[0].text
    assert 'Ship A. It passed 90.0% of 200 test photos of "0"' in told
    assert "missed 0.0% of the 200 others" in told and "set to miss at most 5%" in told
    curve, point, limit = (line.get_xydata() for line in report.figure("trade-off").axes[0].lines)
    assert point.tolist() == [[0, 90]] and limit[0, 0] == 5
    assert curve[[0, -1]].tolist() == [[0, 0], [100, 100]]
    strict = report.select(max_miss=0.001).shipping.paragraphs[0].text
    assert "are too few to promise at most 0.1% misses" in strict and "Ship" not in strict
    assert "They promise 1.5%" in strict  # 1 - 0.05 ** (1 / 200)


def test_photos_with_a_relative_in_training_do_not_count(real):
    runs = screened(staged(real, {"A": (9, wrong(20))}))
    runs = with_data(runs, with_relative={"test": tuple(range(100, 400))})
    assert "It got 80.0% of 100 test photos right (the others" in str(Report([runs]).shipping)


def test_the_small_alternative_has_its_own_accuracy_and_command(real):
    runs = screened(staged(real, {"Big": (9, wrong(8)), "Small": (9, wrong(60))}), Small=9.5)
    small = Report([runs]).shipping.paragraphs[2]
    assert "is Small, which got 85.0% right. Its file takes 9.5 MiB" in small.text
    assert "--arch Small" in small.command


def test_the_export_command_works_as_typed(store, tmp_path, monkeypatch, capsys):
    study = variant(tmp_path, "", "it's mine")
    runs = collect(study, store)[0]
    monkeypatch.chdir(tmp_path)
    _, *words = shlex.split(export_command(runs, "vit"))
    assert main(words) == 0 and (tmp_path / words[-1] / "model.onnx").is_file()
    assert f"Exported {runs.best_run('vit').job.title}" in capsys.readouterr().out


def test_the_run_command_gives_the_same_flags_again(real, monkeypatch):
    flags = {"label": "kind of", "exclude": ["-x", "Not sure"], "skip_broken": True}
    flags |= {"selection": {"max_params": 5000000, "max_file_mib": 1.5}}
    study = with_flags(cnnvit.load_study("photos"), flags | {"screen": {"quick": True}})
    dataset = real.dataset.with_(path="/my $photos")
    runs = replace(real, study=study.on([dataset]), dataset=dataset)
    asked = []

    def make_plan(study, data, runs, *_):
        asked.append((study.name, study.flags, data, runs))
        raise Refusal("Far enough.")

    monkeypatch.setattr("cnnvit.pipeline.run.make_plan", make_plan)
    monkeypatch.setattr("cnnvit.pipeline.execute.Kernels.first", lambda *_: [])
    for changes in ({}, {"quick": None}):
        main(shlex.split(run_command(runs, **changes))[1:])
    data, folder = [str(Path("/my $photos").absolute())], str(real.store.folder)
    assert asked == [("photos", study.flags, data, folder), ("photos", flags, data, folder)]
    assert "'/my $photos' --label 'kind of' --exclude -x" in compare_command(runs, "cnn")


def test_a_rerun_on_changed_data_is_not_comparable(real, store, monkeypatch):
    study = cnnvit.load_study(TINY)
    first = real.dataset.with_(path="/photos", digest="1", class_names=["a", "b"])
    other = first.with_(path="/other", digest="2", class_names=["x", "y"])
    mended = first.with_(path="/mended", digest="3")
    stopped = other.with_(digest="4")
    monkeypatch.setattr(advice, "is_trained", lambda study, _: study.datasets != (stopped,))
    for day, dataset in enumerate([stopped, first, other, mended]):
        monkeypatch.setattr("cnnvit.records.resolved.now", lambda day=day: f"2030-01-0{day + 1}")
        save_resolved(study.on([dataset]), store)

    def notes(dataset):
        choice = Report([replace(real, store=store)]).choices[0]
        choice = replace(choice, runs=replace(choice.runs, dataset=dataset))
        return [str(note) for note in advice.changed_data(choice)]

    assert notes(first) == notes(other) == []
    (note,) = notes(mended)
    assert "not comparable" in note and note.endswith(" /mended --against OLD-MODEL")


def test_the_surest_mistakes_have_heat_maps_where_the_weights_are(real, store):
    report = Report([screened(replace(real, store=store))])
    place = report.mistakes.index[0]
    sheet = report.figure("mistakes").axes[0].images[0].get_array()
    assert (sheet[:8] == report.images().images[place]).all()
    assert (sheet[9:] == report.heatmaps([place])[0]).all() and (sheet[9:] != sheet[:8]).any()

    for weights in store.folder.glob("*/best.safetensors"):
        weights.unlink()
    assert report.figure("mistakes").axes[0].images[0].get_array().shape == (8, 8, 3)


@pytest.mark.parametrize(
    "name", ["aggregate", "robustness", "select", "gallery", "explore", "tiers", "photos"]
)
def test_the_notebooks_take_a_study_without_noise(real, name, monkeypatch):
    monkeypatch.setattr(style, "png", lambda _: b"\x89PNG\r\n\x1a\n")

    def clean(by_key):
        return {key: value for key, value in by_key.items() if key[-1] != "noise"}

    runs = recast(real, {"A": "cnn", "B": "vit"}, seeds=1)
    records = {a: [replace(r, scores=clean(r.scores))] for a, (r,) in runs.records.items()}
    asked = runs.study.evaluation.model_copy(update={"noise_images": 0})
    runs = with_study(replace(runs, records=records, labels=clean(runs.labels)), evaluation=asked)
    _, shown = run_notebook(name, Report([runs]), figures=name != "photos")
    assert "Noisy" not in "".join(map(str, shown))
    if name == "photos":
        assert "random noise" not in "".join(map(str, shown))
        assert "With random noise on every pixel" in said(name, Report([real]))


def inspecting(real, answers):
    runs = screened(staged(real, {name: (9, own) for name, own in answers.items()}, normal="0"))
    records = {}
    for name, own in answers.items():
        logits = 3 * np.eye(10)[own]
        logits[:, 0] += np.linspace(0, 1, 400) * (own == 0)
        stored = dict.fromkeys([("base", "validation"), ("base", "test")], logits)
        records[name] = [replace(run, logits=stored) for run in runs.records[name]]
    return replace(runs, records=records)


def test_relatives_of_training_photos_set_no_threshold_and_count_in_no_rate(real):
    runs = inspecting(real, {"A": np.where(np.arange(400) < 40, 1, EVEN)})
    related = dict.fromkeys(["validation", "test"], tuple(range(100, 400)))
    found = Report([with_data(runs, with_relative=related)]).inspection
    assert (found.held_out_defects, found.passed.images, found.passed.share) == (50, 50, 0.6)


def test_with_too_few_defects_the_first_step_is_to_add_some(real):
    runs = with_dataset(inspecting(real, {"A": EVEN}), digest="not here")
    step = Report([runs]).select(max_miss=0.01).next_steps.paragraphs[0].text
    assert 'about 1.5 times as many photos that are not "0"' in step  # 299 for 200
    assert "To promise" not in str(Report([runs]).next_steps)


def test_a_model_that_can_promise_the_misses_goes_before_one_that_cannot(real):
    runs = inspecting(real, {"Tuned": EVEN, "Frozen": np.where(np.arange(400) < 10, 1, EVEN)})
    assert Report([runs]).choice == "Tuned"
    logits = runs.records["Frozen"][0].logits["base", "validation"]
    folds = Folds(logits, EVEN, np.arange(400), 0 * logits)
    frozen = [replace(run, folds=folds) for run in runs.records["Frozen"]]
    runs = replace(runs, records=runs.records | {"Frozen": frozen})
    few_left = with_data(runs, with_relative={"validation": tuple(range(100, 400))})
    assert Report([few_left]).choice == "Frozen"


def test_a_list_of_photos_with_accents_opens_right_in_excel(real, tmp_path):
    report = Report([real], out=tmp_path)
    for name, start in (("mâché", b"\xef\xbb\xbffile"), ("plain", b"file")):
        report.show(pd.DataFrame({"file": [name]}), "suspects", rows=0)
        assert (tmp_path / "suspects.csv").read_bytes().startswith(start)
