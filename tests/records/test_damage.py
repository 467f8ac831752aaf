"""Records that are damaged, or that come from someone else."""

import os
import shutil
from random import Random

import pytest
import torch
from helpers import CNNVIT, command, cpu, train, variant
from PIL import Image

import cnnvit
from cnnvit.analysis.collect import collect
from cnnvit.analysis.results import results_table, timing_table
from cnnvit.cli import main
from cnnvit.errors import Refusal
from cnnvit.records import run as files
from cnnvit.records.store import Store
from cnnvit.training.attempt import train_run

pytestmark = pytest.mark.fault
DAMAGES = ("truncated", "altered", "removed")


def damage(path, how, random):
    content = bytearray(path.read_bytes())
    at = random.randrange(len(content))
    content[at] ^= 1 << random.randrange(8)
    if how == "removed":
        path.unlink()
    else:
        path.write_bytes(content if how == "altered" else content[:at])


def cases(run, options, few):
    random = Random(options.fault_seed)
    paths = sorted(path for path in run.folder.rglob("*") if path.is_file() and path.stat().st_size)
    every = [(path.relative_to(run.folder), how, random) for path in paths for how in DAMAGES]
    return every if options.all_faults else random.sample(every, few)


def figures(study, store):
    (evidence,) = collect(study, store)
    return {*map(tuple, [*results_table(evidence).values, *timing_table(evidence).values[:, :9]])}


def check_refusal(error, name):
    told = str(error)
    assert name.name in told and any(word in told for word in ("Delete", "`cnnvit run`")), told


def test_a_damaged_record_is_refused_by_name_or_gives_no_wrong_figure(tmp_path, store, request):
    study = variant(tmp_path, "seeds: 11\nmodels: {vit: null}")
    run, whole, refused = store.own(store.jobs(study)[0]), figures(study, store), 0
    for name, how, random in (every := cases(run, request.config.option, few=12)):
        content = (run / name).read_bytes()
        damage(run / name, how, random)
        try:
            assert figures(study, store) <= whole, (name, how)
        except Refusal as error:
            check_refusal(error, name)
            refused += 1
        (run / name).write_bytes(content)
    print(f"finished run: {len(every)} damages, {refused} refused")
    assert refused


def interrupted(study, folder):
    job = Store(folder).jobs(study)[0]
    attempt = train_run(job, Store(folder).own(job), cpu())
    next(progress for progress in attempt if progress.step == 42)
    attempt.close()
    return job, Store(folder).own(job)


def test_a_damaged_unfinished_run_still_ends_with_its_weights(tmp_path, study, trained, request):
    job, kept = interrupted(study, tmp_path / "kept")
    store, refused = Store(tmp_path / "runs"), 0
    for name, how, random in (every := cases(kept, request.config.option, few=4)):
        run = store.own(job)
        shutil.copytree(kept.folder, run.folder)
        damage(run / name, how, random)
        try:
            train(job, store)
        except Refusal as error:
            check_refusal(error, name)
            refused += 1
            (run / name).unlink()  # as it advises
            train(job, store)
        assert run.checked(files.WEIGHTS) == trained.own(job).checked(files.WEIGHTS), (name, how)
        shutil.rmtree(run.folder)
    print(f"unfinished run: {len(every)} damages, {refused} refused")


class Planted:
    """Unpickling it makes a folder."""

    def __init__(self, mark):
        self.mark = mark

    def __reduce__(self):
        return os.mkdir, (str(self.mark),)


def test_no_pickle_in_a_checkpoint_or_weights_file_is_run(tmp_path, study, trained):
    job, run = interrupted(study, tmp_path)
    torch.save({"model": Planted(mark := tmp_path / "mark")}, run / files.CHECKPOINT)
    with pytest.raises(Refusal, match=r"checkpoint\.pt is damaged"):
        train(job, Store(tmp_path))
    with pytest.raises(Refusal, match="holds more than tensors"):
        cnnvit.build_model("cnn", 10, weights=run / files.CHECKPOINT)
    assert not mark.exists()
    torch.load(run / files.CHECKPOINT, weights_only=False)
    assert mark.exists()


def test_predict_does_not_run_an_exports_own_script(tmp_path, study, trained):
    out, mark = tmp_path / "model", tmp_path / "mark"
    assert main(["export", str(study.path), "--runs", str(trained.folder), "--out", str(out)]) == 0
    for name in ("predict.py", "numpy.py"):
        (out / name).write_text(f"open({str(mark)!r}, 'w')")
    Image.new("RGB", (8, 8)).save(out / "a.png")
    code, told = command(CNNVIT[0], "-P", *CNNVIT[1:], "predict", ".", "a.png", cwd=out)
    assert code == 0 and "a.png" in told and not mark.exists(), told
