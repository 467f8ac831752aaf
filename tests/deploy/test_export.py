"""ONNX files, int8, `cnnvit export` and `cnnvit predict`."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from helpers import CNNVIT, TINY, complete_study, reseal, variant
from PIL import Image
from report_inputs import said
from torch import nn

import cnnvit
from cnnvit.analysis.collect import collect
from cnnvit.cli import main
from cnnvit.data.dataset import open_dataset
from cnnvit.data.pixels import decode, normalised, resize
from cnnvit.data.sources.detect import read_digits
from cnnvit.deploy import convert, exports, script
from cnnvit.records.formats import Completion, ExportRecord
from cnnvit.records.timings import setting
from cnnvit.report.report import Report
from cnnvit.study.load import load_study
from cnnvit.study.recipe import Recipe
from cnnvit.study.stages import export_stages

MODELS = [
    *("cnn", "vit", "examples/mixer/mixer.py:Mixer"),
    *dict.fromkeys(entry.model for entry in load_study("lightweight").models.values()),
]
NETS = """
from torch import nn

class Branching(nn.Linear):
    def forward(self, x):
        return super().forward(x.flatten(1) if x.sum() < 1e9 else -x.flatten(1))

def branching(num_classes):
    return Branching(192, num_classes)
"""


def export(store, out, *words, study=TINY):
    return main(["export", str(study), "--runs", str(store.folder), "--out", str(out), *words])


def predicted(capsys, *words):
    capsys.readouterr()
    try:
        status = main(["predict", *map(str, words), "--json"])
    except SystemExit as stop:
        status = stop.code
    told = capsys.readouterr()
    return status, json.loads(told.out or "null"), told.err


@pytest.mark.parametrize("name", MODELS)
def test_each_model_exports_for_any_batch_size(name):
    torch.manual_seed(0)
    model, images = (
        cnnvit.build_model(name, num_classes=7).eval(),
        torch.rand(64, 3, 32, 32) * 2 - 1,
    )
    with torch.no_grad():
        for norm in (m for m in model.modules() if isinstance(m, nn.BatchNorm2d)):
            norm.train().momentum = 1  # with fresh statistics, all images get the same logits
        model(images)
        expected = model.eval()(images[:3]).numpy()
    content = convert.to_onnx(model, images[3:8].numpy())
    assert np.ptp(expected, axis=0).max() > 0.01 and b'.py", line' not in content
    found = script.open_model(content)(images[:3].numpy())
    np.testing.assert_allclose(found, expected, atol=1e-3 * max(1, np.abs(expected).max()))


@pytest.mark.parametrize(("name", "count"), [("cnn", 1), ("vit", 1), ("unsaved", 2)])
def test_one_trace_serves_other_weights_with_the_same_file(name, count, monkeypatch):
    class Unsaved(nn.Linear):
        def forward(self, x):
            return super().forward(x.flatten(1)) + self.drawn

    def make(seed):
        torch.manual_seed(seed)
        if name == "unsaved":
            (model := Unsaved(192, 3)).drawn = 1e-4 * torch.rand(3)  # too small for the check
            return model.eval()
        args = load_study(TINY).models[name].args
        model = cnnvit.build_model(name, 3, image_size=8, **args)
        model(torch.rand(4, 3, 8, 8))  # BatchNorm's statistics differ too
        return model.eval()

    images, traces, traced = np.random.default_rng(0).random((3, 3, 8, 8), "f"), {}, []
    alone, trace = convert.to_onnx(make(2), images), convert._trace
    monkeypatch.setattr(convert, "_trace", lambda *given: traced.append(1) or trace(*given))
    first, second = (convert.to_onnx(make(seed), images, traces, "key") for seed in (1, 2))
    assert first != second == alone and len(traced) == count


def test_a_file_with_other_logits_is_refused():
    class Drifting(nn.Linear):
        def forward(self, x):
            return super().forward(x.flatten(1)) + (0.02 if torch.compiler.is_exporting() else 0)

    with pytest.raises(convert.Unconvertible, match=r"differ from PyTorch's by 0\.02"):
        convert.to_onnx(Drifting(192, 3).eval(), np.ones((3, 3, 8, 8), "f"))


@pytest.mark.parametrize("has_data", [True, False])
def test_a_file_is_checked_on_real_images(study, trained, has_data):
    class WrongWhenSmooth(nn.Linear):
        """Noise never shows its fault."""

        def forward(self, x):
            middle = x[..., 1:-1, :].flatten(2)
            smooth = x.diff(dim=2).abs().mean() < 0.8 * middle.std()
            grey = x.std(dim=1).mean() < 0.5 * middle.std()
            return super().forward(x.flatten(1)) + (smooth | grey) * torch.compiler.is_exporting()

    model, job = WrongWhenSmooth(192, 3).eval(), trained.jobs(study)[0]
    dataset = open_dataset(job.dataset, study.recipe) if has_data else None
    assert convert.to_onnx(model, np.random.default_rng(0).random((16, 3, 8, 8), "f"))
    with pytest.raises(convert.Unconvertible, match="differ from PyTorch's by 1"):
        convert.to_onnx(model, exports.real_inputs(dataset, study.recipe))


@pytest.fixture(scope="module")
def saved(study, trained, tmp_path_factory):
    """The test images, as files in stored order."""
    folder, job = tmp_path_factory.mktemp("test images é"), trained.jobs(study)[0]
    images = open_dataset(job.dataset, study.recipe).splits["test"].images
    for place, image in enumerate(images):
        Image.fromarray(image).save(folder / f"{place:03}.png")
    return folder


@pytest.mark.parametrize("runtime", ["onnx", "int8"])
def test_predict_gives_the_recorded_predictions(study, trained, saved, tmp_path, capsys, runtime):
    (evidence,) = collect(study, trained)
    record = next(run for run in evidence.all_records if not run.exports[runtime].failure)
    words = ["--arch", record.job.arch, "--seed", str(record.job.seed)]
    assert export(trained, tmp_path / "out", *words, *["--int8"] * (runtime == "int8")) == 0
    status, rows, _ = predicted(capsys, tmp_path / "out", saved)
    assert status == 0 and list(rows[0]) == [
        "path",
        "label",
        "confidence",
        "probabilities",
        "status",
    ]
    for name in {"onnx": ["temperature", "onnx-temperature"]}.get(runtime, ["int8-temperature"]):
        stored = record.scores[name, "test", "clean"]
        assert [row["label"] for row in rows] == list(map(str, stored["prediction"]))
        assert [row["confidence"] for row in rows] == pytest.approx(stored["confidence"], abs=1e-4)
    top1 = record.scores[runtime, "test", "clean"]["correct"].mean()
    assert f"{top1:.2%}" in (tmp_path / "out/README.md").read_text("utf-8")


def test_predict_resizes_as_the_cache_does(tmp_path, trained):
    from cnnvit.data.cache import prepare

    cached = open_dataset(prepare("digits", 12), Recipe(image_size=12)).splits["test"]
    Image.fromarray(next(iter(read_digits().parts["test"].loaders))()).save(tmp_path / "one.png")
    pixels = resize(decode(tmp_path / "one.png"), 12)
    assert (cached.images == pixels).all(axis=(1, 2, 3)).sum() == 1


def test_a_bad_file_is_named_and_the_rest_are_labelled(trained, saved, tmp_path, capsys):
    out = tmp_path / "out"
    assert export(trained, out) == 0
    (photos := tmp_path / "photos/inner").mkdir(parents=True)
    (tmp_path / "none").mkdir()
    turned, exif = Image.open(saved / "000.png").rotate(90), Image.Exif()
    exif[274] = 6
    turned.save(photos / "turned.PNG", exif=exif)
    (photos / "cut.png").write_bytes((saved / "001.png").read_bytes()[:60])
    for name in ("empty.jpg", "._turned.PNG", "notes.txt"):
        (photos / name).touch()
    given = [tmp_path / "gone.png", photos.parent, tmp_path / "none", saved / "000.png"]
    status, (turned, upright), told = predicted(capsys, out, *given)
    assert status == 1 and {**turned, "path": upright["path"]} == upright
    named = [line.split(": ")[0] for line in told.splitlines()]
    bad = [given[0], photos / "cut.png", photos / "empty.jpg", given[2]]
    assert named == list(map(str, bad))

    shutil.copy(saved / "000.png", out / "model.onnx")
    assert "is damaged" in predicted(capsys, out, saved)[0]
    assert "has no model.json" in predicted(capsys, saved, saved)[0]


def test_the_default_is_the_selected_model_with_its_best_validation_seed(store, tmp_path):
    for criterion in ("clean", "params"):
        weights = {**dict.fromkeys(["clean", "noise", "calibration", "latency"], 0), "params": 0}
        study = variant(tmp_path, f"selection: {{weights: {weights | {criterion: 1}}}}")
        runs = collect(study, store)[0].records
        top1 = {a: [run.history["val_top1"].max() for run in runs[a]] for a in runs}
        arch = min(runs, key=lambda a: runs[a][0].completion.params)
        arch = max(runs, key=lambda a: sum(top1[a])) if criterion == "clean" else arch
        for job in store.jobs(study):  # as on a fresh clone, where the files are made again
            store.own(job).export_file("onnx").unlink(missing_ok=True)
        assert export(store, tmp_path / criterion, study=study.path) == 0
        about = json.loads((tmp_path / criterion / "model.json").read_bytes())
        assert about["arch"] == arch
        assert top1[arch][study.seeds.index(about["seed"])] >= max(top1[arch]) - 0.015  # bf16


@pytest.mark.parametrize(
    ("words", "told"),
    [
        (["--arch", "vti"], "Did you mean 'vit'?"),
        (["--seed", "1"], "no seed 1"),
        (["--dataset", "digit"], "Did you mean 'digits'?"),
        (["--all", "--seed", "0"], "leave out the other choices"),
    ],
)
def test_wrong_choices_are_refused(trained, tmp_path, capsys, words, told):
    assert export(trained, tmp_path / "out", *words) == 1
    assert told in capsys.readouterr().err and not any(tmp_path.iterdir())


def test_an_export_overwrites_nothing(trained, tmp_path, capsys):
    (tmp_path / "README.md").write_text("mine")
    assert export(trained, tmp_path) == 1 and "not an empty folder" in capsys.readouterr().err
    assert (tmp_path / "README.md").read_text() == "mine"


def test_a_model_that_cannot_be_exported_is_reported_and_excluded(store, tmp_path, capsys):
    (tmp_path / "nets.py").write_text(NETS)
    keys = "seeds: 11\nmodels: {odd: {model: 'nets.py:branching'}}\nselection: {runtime: onnx}"
    study = variant(tmp_path, keys)
    report = Report(collect(study, complete_study(study, store)))
    assert report.standings.query("standing == 'excluded'").index.tolist() == ["odd"]
    assert set(report.timings.query("chooses")["arch"]) == {"cnn", "vit"}
    for told in (str(report.answer), said("select", report)):
        assert "with seed 11, it cannot be exported to ONNX" in told
    excluded = report.tables["verdicts"].set_index("Runtime")["Excluded"]
    assert (excluded["eager PyTorch"], excluded["ONNX Runtime fp32"]) == ("", "odd")
    assert export(store, tmp_path / "out", "--arch", "odd", study=study.path) == 1
    assert "cannot be exported" in capsys.readouterr().err and not (tmp_path / "out").exists()


@pytest.mark.fault
@pytest.mark.parametrize("cause", [KeyboardInterrupt(), OSError(28, "No space left on device")])
def test_an_interrupted_conversion_is_not_stored_as_the_models_failure(monkeypatch, cause):
    def wrapping(*_, **__):
        raise RuntimeError("Failed to export the model") from cause

    monkeypatch.setattr(torch.onnx, "export", wrapping)
    with pytest.raises(type(cause)):
        convert.to_onnx(nn.Flatten(), np.ones((3, 3, 8, 8), "f"))


def test_a_plain_predict_does_what_typer_would_without_it(store, tmp_path):
    assert export(store, tmp_path / "model", "--arch", "cnn") == 0
    Image.new("RGB", (40, 30), "red").save(tmp_path / "a.jpg")
    timed = [sys.executable, "-X", "importtime", *CNNVIT[1:], "predict"]
    plain, parsed = (
        subprocess.run([*timed, *words, "model", "a.jpg"], cwd=tmp_path, capture_output=True)
        for words in (["--json"], ["--json", "--"])
    )
    assert json.loads(plain.stdout)[0]["path"] == "a.jpg" and plain.stdout == parsed.stdout
    assert b"typer" in parsed.stderr and b"typer" not in plain.stderr


@pytest.mark.parametrize("same", [True, False])
def test_a_lost_int8_file_is_scored_again_only_if_it_comes_out_otherwise(study, store, same):
    job, run = next((j, r) for j in store.jobs(study) if (r := store.own(j)).has_file("int8"))
    marks = [run / f"eval/{stage.name}.json" for stage in export_stages(study, "int8")]
    for mark in marks:
        os.utime(mark, (0, 0))
    run.export_file("int8").unlink()
    if not same:
        reseal(run / "exports/int8.json", ExportRecord, checksum="0" * 64)
    list(exports.export_runs([(job, run)]))
    assert run.has_file("int8") and {mark.stat().st_mtime == 0 for mark in marks} == {same}


def test_the_script_takes_a_flag_between_paths_and_ends_quietly_when_unread(store, tmp_path):
    assert export(store, tmp_path / "model", "--arch", "cnn") == 0
    Image.new("RGB", (40, 30), "red").save(tmp_path / "a.jpg")
    words = [sys.executable, "model/predict.py", "a.jpg", "--json", "a.jpg"]
    assert len(json.loads(subprocess.check_output(words, cwd=tmp_path))) == 2
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run(
        words + ["a.jpg"] * 300, cwd=tmp_path, stdout=writer, stderr=subprocess.PIPE
    )
    os.close(writer)
    assert (done.returncode, done.stderr) == (1, b"")


@pytest.mark.parametrize("lacking", ["images", "split"])
def test_a_run_is_exported_without_its_data(study, store, tmp_path, monkeypatch, lacking):
    job = store.jobs(study)[0]
    run = store.own(job)
    images = open_dataset(job.dataset, study.recipe).splits["test"].images
    inputs = normalised(images, study.recipe.mean, study.recipe.std)
    expected = script.open_model(run.export_file("onnx"))(inputs)
    shutil.rmtree(run / "exports")
    stages = export_stages(study, "onnx")
    for stage in stages:
        (run / f"eval/{stage.name}.json").unlink()
    if lacking == "images":
        monkeypatch.setenv("CNNVIT_CACHE", str(tmp_path / "empty"))
    else:
        data = run.completion().data.model_copy(update={"split_digest": "0" * 16})
        reseal(run / "complete.json", Completion, data=data)
    list(exports.export_runs([(job, run)]))
    assert run.has_file("onnx") and run.export("int8") is None
    assert not any(map(run.has_stage, stages))
    np.testing.assert_array_equal(script.open_model(run.export_file("onnx"))(inputs), expected)


def test_a_new_fp32_file_keeps_the_scores_and_timings(study, store):
    job = store.jobs(study)[0]
    run = store.own(job)
    files = [*run.folder.glob("eval/*"), *run.folder.glob("timing/*")]
    for file in files:
        os.utime(file, (0, 0))
    reseal(run / "exports/onnx.json", ExportRecord, checksum="0" * 64)
    list(exports.export_runs([(job, run)]))
    assert run.has_file("onnx") and {file.stat().st_mtime for file in files} == {0}
    (evidence,) = collect(study, store)
    assert "onnx" in {setting(occasion).runtime for occasion in evidence.timings}


@pytest.mark.parametrize(("ratio", "offered"), [(9.49 / 9.52, False), (0.35, True)])
def test_an_earlier_releases_int8_file_is_judged_by_its_size(study, store, ratio, offered):
    job, run = next((j, r) for j in store.jobs(study) if (r := store.own(j)).has_file("int8"))
    size = round(ratio * run.export("onnx").file_bytes)
    as_stored = {"method": "dynamic", "int8_share": None, "file_bytes": size}
    reseal(run / "exports/int8.json", ExportRecord, **as_stored)
    assert run.has_file("int8") == offered
    assert offered or "100% of its fp32 size" in run.export("int8").failure
    list(exports.export_runs([(job, run)]))
    assert run.has_file("int8") and (run.export("int8").int8_share is None) == offered
