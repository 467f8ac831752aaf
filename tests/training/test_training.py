import copy
import math

import numpy as np
import pytest
import torch
from helpers import cpu, examples, interrupt, train, variant
from safetensors.torch import load_file
from torch import nn

import cnnvit
from cnnvit.data.dataset import open_dataset
from cnnvit.errors import Refusal
from cnnvit.evaluation.scorer import open_scorer
from cnnvit.records import provenance, run as files
from cnnvit.records.provenance import disagreements
from cnnvit.records.store import Store
from cnnvit.study.load import load_study
from cnnvit.study.recipe import Recipe
from cnnvit.training import device, loop, probes
from cnnvit.training.attempt import train_run

PAPER = load_study("paper").recipe


def test_paper_has_35200_steps_and_only_a_singleton_is_merged():
    assert PAPER.epochs * len(loop.batch_sizes(45_000, PAPER.batch_size)) == 35_200
    assert loop.batch_sizes(33, 32) == [33]
    assert loop.batch_sizes(66, 32) == [32, 32, 2]


def test_the_schedule_by_hand():
    rates = [loop.learning_rate(step, 35_200, PAPER) for step in (0, 1759, 1760, 18_480, 35_199)]
    assert rates == pytest.approx([3e-4 / 1760, 3e-4, 3e-4, 1.5e-4, 0], abs=1e-12)


@pytest.mark.parametrize("arch", ["cnn", "vit"])
def test_the_loop_is_the_textbook_one(study, arch):
    """Against plain modules, unfused AdamW and torch's scheduler, on whole-set batches."""
    recipe = Recipe(epochs=6, image_size=8, crop_padding=0, flip=False, lr=0.01, clip_norm=0.3)
    args = {**study.models[arch].args, **({"dropout": 0} if arch == "vit" else {})}
    torch.manual_seed(0)
    ours = cnnvit.build_model(arch, 3, image_size=8, **args).double()
    plain, (pixels, labels) = copy.deepcopy(ours), examples(24)
    state = loop.start(ours, recipe, cpu("fp64"))
    list(loop.fit(state, recipe, 0, (pixels, labels), (pixels, labels), cpu("fp64")))

    optimiser = torch.optim.AdamW(plain.parameters(), lr=0.01, weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, 6)
    for row in state.history:
        x = (pixels.permute(0, 3, 1, 2).double() / 255 - 0.5) / 0.25
        loss = nn.functional.cross_entropy(plain(x), labels)
        assert row["train_loss"] == pytest.approx(loss.item(), abs=1e-8)
        optimiser.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(plain.parameters(), 0.3)
        optimiser.step()
        schedule.step()


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("place", [0, 2], ids=["cnn", "vit"])
def test_a_run_interrupted_inside_warm_up_is_the_same_run(tmp_path, trained, place, precision):
    study = variant(tmp_path, "recipe: {warmup_fraction: 0.5, validation_fraction: 0.5}")
    whole, broken, machine = Store(tmp_path / "a"), Store(tmp_path / "b"), cpu(precision)
    job = whole.jobs(study)[place]
    expected = train(job, whole, machine)
    interrupt(job, broken, machine, 1)
    assert not broken.own(job).is_complete
    before = torch.load(broken.own(job) / files.CHECKPOINT, weights_only=True)["history"][0]
    torch.manual_seed(5)
    run = train(job, broken, machine)
    assert run.checked(files.WEIGHTS) == expected.checked(files.WEIGHTS)
    history, same = run.history(), ["train_loss", "val_loss", "val_top1", "lr"]
    assert history[same].equals(expected.history()[same])
    assert history["attempt"].tolist() == [1, 2, 2]
    assert history["train_seconds"][0] == pytest.approx(before["train_seconds"], rel=1e-12)
    ends = [torch.load(r / files.CHECKPOINT, weights_only=True)["scaler"] for r in (run, expected)]
    assert ends[0] == ends[1] and bool(ends[0]) == (precision == "fp16")


def test_peak_memory_carries_across_a_resume(tmp_path, study, trained, monkeypatch):
    store, peaks = Store(tmp_path), iter([900, 100, 950])
    monkeypatch.setattr(device.Machine, "peak_memory_mib", lambda _: next(peaks))
    interrupt(job := store.jobs(study)[0], store, cpu(), 1)
    assert train(job, store).history()["peak_memory_mib"].tolist() == [900, 900, 950]


@pytest.mark.fault
def test_a_full_disk_leaves_the_last_checkpoint(tmp_path, study, trained, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    store = Store(tmp_path)
    job = store.jobs(study)[0]
    attempt = train_run(job, store.own(job), cpu())
    next(p for p in attempt if 3 * p.step >= p.steps)
    saved = (store.own(job) / files.CHECKPOINT).read_bytes()
    with monkeypatch.context() as patch, pytest.raises(Refusal, match="No space left"):
        patch.setattr("os.fsync", full)
        list(attempt)
    assert (store.own(job) / files.CHECKPOINT).read_bytes() == saved
    assert train(job, store).checked(files.WEIGHTS) == trained.own(job).checked(files.WEIGHTS)


def test_a_damaged_checkpoint_is_refused_and_kept(tmp_path, study, trained):
    store = Store(tmp_path)
    interrupt(job := store.jobs(study)[0], store, cpu(), 1)
    path = store.own(job) / files.CHECKPOINT
    path.write_bytes(path.read_bytes()[:-200])
    with pytest.raises(Refusal, match=r"checkpoint\.pt is damaged"):
        train(job, store)
    assert path.exists()


@pytest.mark.fault
def test_the_same_run_twice_at_once_is_refused(tmp_path, study, trained, monkeypatch):
    monkeypatch.setattr("cnnvit.lock.WAIT_SECONDS", 0)
    store = Store(tmp_path)
    job = store.jobs(study)[0]
    next(first := train_run(job, store.own(job), cpu()))
    with pytest.raises(Refusal, match="Another process is working on cnn seed 11"):
        train(job, store)
    first.close()


def test_a_nan_loss_is_never_a_completed_run(tmp_path, study, trained, monkeypatch):
    monkeypatch.setattr(loop, "learning_rate", lambda *_: math.inf)
    store = Store(tmp_path)
    with pytest.raises(Refusal, match="stopped being a number in epoch 1"):
        train(job := store.jobs(study)[0], store)
    assert not store.own(job).is_complete


def test_the_best_epoch_is_kept_and_a_tie_keeps_the_earlier(study, trained):
    history = [{"epoch": epoch, "val_top1": top1} for epoch, top1 in enumerate([1, 3, 3, 2], 1)]
    assert loop.State(None, None, None, history).best_epoch == 2
    for job in trained.jobs(study):
        run, held = trained.own(job), open_dataset(job.dataset, study.recipe).splits
        logits = open_scorer(job, run, cpu()).logits(held["validation"].images)
        top1 = np.mean(logits.argmax(axis=1) == held["validation"].labels)
        assert top1 == pytest.approx(run.history()["val_top1"].max())
        assert all(value.isfinite().all() for value in load_file(run / files.WEIGHTS).values())


def test_no_step_waits_for_the_device(monkeypatch):
    """A tensor on the meta device has no value, so reading one inside an epoch would raise."""
    recipe, machine = (
        Recipe(image_size=8, batch_size=4),
        device.Machine(torch.device("meta"), "fp32"),
    )
    model = cnnvit.build_model("vit", 3, image_size=8, depth=1).to("meta")
    scaler = torch.amp.GradScaler("cpu", enabled=False)
    state = loop.State(model, torch.optim.SGD(model.parameters()), scaler)
    steps = loop.fit(state, recipe, 0, examples(16), examples(4), machine)
    assert [next(steps) for _ in range(3)] == [(1, False), (2, False), (3, False)]
    with pytest.raises(RuntimeError, match="meta"):
        next(steps)  # the epoch's end


def test_the_probes_tell_a_change_from_a_refactor(tmp_path):
    def probe(keys=""):
        job = Store(tmp_path).jobs(variant(tmp_path, keys))[-1]
        return probes.describe_job(job, 1000)

    first = probe()
    assert disagreements(first, probe(), same_model=True) == []
    for change in ("weight_decay: 0", "clip_norm: 100", "flip: true", "crop_padding: 2"):
        changed = probe(f"recipe: {{{change}}}")
        assert "the trainer" in disagreements(first, changed, same_model=False)[0]
    other_model = probe("models: {vit: {args: {heads: 4}}}")
    assert disagreements(first, other_model, same_model=False) == []
    assert "the model" in disagreements(first, other_model, same_model=True)[0]


def test_a_changed_trainer_may_not_resume(tmp_path, study, trained, monkeypatch):
    store = Store(tmp_path)
    interrupt(job := store.jobs(study)[0], store, cpu(), 1)
    monkeypatch.setattr(provenance, "training_fingerprint", lambda: "edited")
    with monkeypatch.context() as patch, pytest.raises(Refusal, match="trainer behaves differ"):
        patch.setattr(loop, "learning_rate", lambda *_: 1e-3)
        train(job, store)
    assert train(job, store).checked(files.WEIGHTS) == trained.own(job).checked(files.WEIGHTS)


@pytest.mark.parametrize(("native", "precision"), [(True, "bf16"), (False, "fp32")])
def test_bf16_only_where_the_cpu_has_it(monkeypatch, native, precision):
    monkeypatch.delenv("CNNVIT_PRECISION", raising=False)
    monkeypatch.setattr(device, "cpu_has_bf16", lambda: native)
    assert device.choose_machine("cpu").precision == precision


@pytest.mark.parametrize("name", ["gpu", "cuda:99"])
def test_an_absent_device_is_refused(name):
    with pytest.raises(Refusal, match=name):
        device.choose_machine(name)


def scripted(monkeypatch, recipe, predictions):
    """A run whose validation images, labelled 0, 0, 1, 1, get these predictions by epoch."""
    answers = iter(predictions)
    monkeypatch.setattr(loop, "predict", lambda *_: torch.eye(2)[list(next(answers))])
    model = nn.Sequential(nn.Flatten(), nn.Linear(192, 3))
    state, validation = loop.start(model, recipe, cpu()), (None, torch.tensor([0, 0, 1, 1]))
    list(loop.fit(state, recipe, 0, examples(4), validation, cpu()))
    return state


@pytest.mark.parametrize(("tie_break", "best"), [("earlier", 2), ("macro_f1", 3)])
def test_patience_counts_from_the_best_epoch(monkeypatch, tie_break, best):
    # Top-1 is 1/4, then always 1/2. Macro F1 is 1/5, 1/3, then always 1/2.
    predictions = [(1, 1, 0, 1), (0, 0, 0, 0), *[(0, 1, 0, 1)] * 18]
    recipe = Recipe(epochs=20, patience=5, tie_break=tie_break, image_size=8)
    state = scripted(monkeypatch, recipe, predictions)
    assert (state.best_epoch, len(state.history)) == (best, best + 5)
    if tie_break == "macro_f1":
        scores = [row["val_macro_f1"] for row in state.history[:3]]
        assert scores == pytest.approx([1 / 5, 1 / 3, 1 / 2])


def test_label_smoothing_by_hand():
    model = nn.Sequential(nn.Flatten(), nn.Linear(192, 3))
    nn.init.zeros_(model[1].weight)
    model[1].bias.data = torch.tensor([0.5, 0.25, 0.25]).log()
    recipe = Recipe(epochs=1, image_size=8, label_smoothing=0.3)
    data = examples(2)[0], torch.tensor([0, 0])
    list(loop.fit(state := loop.start(model, recipe, cpu()), recipe, 0, data, data, cpu()))
    assert state.history[0]["train_loss"] == pytest.approx(0.8 * math.log(2) + 0.2 * math.log(4))


def test_a_streamed_distorted_run_that_stops_early_resumes_to_the_same_end(tmp_path, monkeypatch):
    keys = "resized_crop: {scale: [0.8, 1], ratio: [0.9, 1.1]}, jitter: {contrast: 0.1, hue: 0.1}"
    study = variant(tmp_path, f"recipe: {{epochs: 40, lr: 0.1, patience: 2, {keys}}}")
    whole, broken = Store(tmp_path / "whole"), Store(tmp_path / "broken")
    job = whole.jobs(study)[0]
    done = train(job, whole).completion()
    epochs = len(whole.own(job).history())
    assert epochs == done.best_epoch + 2 < 40 and done.steps == 21 * epochs
    monkeypatch.setattr("cnnvit.training.examples.RESIDENT_BYTES", 0)
    for stop in (epochs - 1, epochs):  # with patience half spent, and just before completion
        interrupt(job, broken, cpu(), stop)
    again = train(job, broken)
    assert again.completion().checksums[files.WEIGHTS] == done.checksums[files.WEIGHTS]
    assert len(again.history()) == epochs
    assert open_scorer(job, again, cpu())  # which verifies the record
