"""Each refusal of the protocol, by damaging a real record."""

import io
import shutil

import pandas as pd
import pytest
from helpers import complete_study, reseal, train, variant

from cnnvit.analysis.collect import collect
from cnnvit.errors import Refusal
from cnnvit.records import run as files
from cnnvit.records.files import write_atomic
from cnnvit.records.formats import Attempts, Completion, TimingRecord
from cnnvit.report.report import Report
from cnnvit.training import loop, probes


@pytest.fixture
def job(study, store):
    return store.jobs(study)[0]


@pytest.fixture
def run(job, store):
    return store.own(job)


def refused(study, store, told):
    with pytest.raises(Refusal, match=told) as refusal:
        collect(study, store)
    return str(refusal.value)


def test_whole_records_are_read_even_without_weights(study, store, run):
    (run / files.WEIGHTS).unlink()
    (evidence,) = collect(study, store)
    assert evidence.scores("cnn").shape == (2, 359)
    assert (list(evidence.timed), evidence.notes) == (["cnn", "vit"], [])


def test_every_missing_seed_is_listed(study, store, run):
    shutil.rmtree(run.folder)
    shutil.rmtree(store.own(store.jobs(study)[3]).folder)
    refused(study, store, r"(?s)cnn seed 11: missing seed.*vit seed 29: missing seed")


@pytest.mark.parametrize(
    ("change", "told"),
    [
        ("epochs: 1", "truncated run: 1 of 3 epochs"),
        ("split_seed: 5", "different split: split_seed"),
        ("mean: [0.1, 0.1, 0.1]", "different preprocessing: mean"),
    ],
)
def test_another_run_cannot_stand_in(tmp_path, study, store, run, change, told):
    other = train(store.jobs(variant(tmp_path, f"recipe: {{{change}}}"))[0], store)
    shutil.rmtree(run.folder)
    refused(study, store, f"missing seed.*does not count.*{told}")
    other.folder.rename(run.folder)
    refused(study, store, f"cnn seed 11: {told}")


def test_a_history_cut_short(study, store, run):
    text = pd.read_csv(io.BytesIO(run.checked(files.HISTORY))).head(2).to_csv(index=False)
    checksums = run.completion().checksums
    checksums[files.HISTORY] = write_atomic(run / files.HISTORY, text.encode())
    reseal(run / files.COMPLETE, Completion, checksums=checksums)
    refused(study, store, "truncated run: 2 of 3 epochs")


def test_a_partial_attempt(study, store, run):
    (run / files.COMPLETE).unlink()
    refused(study, store, "partial attempt")


def test_a_stale_attempt(study, store, run):
    (first,) = run.attempts()
    reseal(run / files.ATTEMPTS, Attempts, attempts=(first, first.model_copy(update={"number": 2})))
    refused(study, store, "stale attempt: completed by attempt 1, of 2")


def test_an_evaluation_of_other_weights(study, store, run):
    shutil.copytree(store.own(store.jobs(study)[1]) / "eval", run / "eval", dirs_exist_ok=True)
    refused(study, store, "stale attempt: .* is not an evaluation of these weights")


@pytest.mark.parametrize("damage", ["altered", "truncated", "removed"])
@pytest.mark.parametrize(
    "pattern",
    ["spec.json", "history.csv", "complete.json", "eval/sweep*.json", "eval/fog*.parquet"],
)
def test_a_damaged_file_is_named(study, store, run, pattern, damage):
    (path,) = run.folder.glob(pattern)
    content = path.read_bytes()
    if damage == "removed":
        path.unlink()
    else:
        path.write_bytes(content[:-9] if damage == "truncated" else content.replace(b"3", b"4", 1))
    told = refused(study, store, path.name)
    assert damage == "removed" or "bad checksum" in told


@pytest.mark.parametrize("pattern", ["best.safetensors", "timing/*eager.json", "exports/onnx.json"])
def test_damaged_weights_timings_or_exports_are_named(study, store, run, pattern):
    (path,) = run.folder.glob(pattern)
    path.write_bytes(path.read_bytes()[:-9])
    refused(study, store, f"cnn seed 11: bad checksum: .*{path.name}.*[Dd]elete")


def test_a_record_from_a_newer_format(study, store, run, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("cnnvit.records.files.FORMAT", 2)
        done = Completion.model_validate(run.completion())
        files.write_sealed(run / files.COMPLETE, done)
    refused(study, store, "written by a newer cnnvit")


def test_other_validation_images(study, store, run):
    data = run.completion().data.model_copy(update={"split_digest": "0"})
    reseal(run / files.COMPLETE, Completion, data=data)
    refused(study, store, "different split: it held out other validation images")


def test_a_changed_trainer_is_refused(tmp_path, store, run, monkeypatch):
    study = variant(tmp_path, "evaluation: {corruptions: false, exports: []}")
    shutil.rmtree(run.folder)
    monkeypatch.setattr(probes, "training_fingerprint", lambda: "edited")
    monkeypatch.setattr(loop, "learning_rate", lambda *_: 1e-3)
    complete_study(study, store)
    refused(study, store, r"different training source: cnn seed 11 \(edited\).*the trainer")


def test_a_refactored_trainer_is_noted(tmp_path, store, run, monkeypatch):
    study = variant(tmp_path, "evaluation: {corruptions: false, exports: []}")
    shutil.rmtree(run.folder)
    monkeypatch.setattr(probes, "training_fingerprint", lambda: "edited")
    (evidence,) = collect(study, complete_study(study, store))
    assert "2 versions of the training source" in evidence.notes[0]


def test_other_hardware_costs_the_runtime_figures_only(study, store, run):
    (attempt,) = run.completion().attempts
    other = attempt.hardware.model_copy(update={"cpu": "another"})
    attempts = (attempt.model_copy(update={"hardware": other}),)
    reseal(run / files.COMPLETE, Completion, attempts=attempts)
    for path in run.folder.glob("timing/*"):
        reseal(path, TimingRecord, hardware=other)
    (evidence,) = collect(study, store)
    assert not evidence.timed and "runtime" not in Report([evidence]).tables
    assert "different hardware" in evidence.notes[0] and evidence.scores("cnn").any()
