"""A study's search, from its file to its report."""

import shutil

import pandas as pd
import pytest
from helpers import complete_study, reseal, train, variant
from report_inputs import said

from cnnvit.analysis.collect import collect
from cnnvit.api.studies import plan_run
from cnnvit.cli import main
from cnnvit.errors import Refusal
from cnnvit.pipeline import run as driver, steps
from cnnvit.pipeline.execute import Kernels
from cnnvit.pipeline.plan import Plan, resolve
from cnnvit.records import run as files
from cnnvit.records.files import write_atomic
from cnnvit.records.formats import Completion
from cnnvit.records.store import Store
from cnnvit.report.report import Report

SEARCH = """
search: {lr: [1e-7, 1e-2]}
evaluation: {corruptions: false, exports: [], sweep: [], adaptation_images: 0}
"""


@pytest.fixture(scope="module")
def searched(trained, tmp_path_factory):
    """The second trials are the tiny study's own runs, so only the first ones train."""
    folder = tmp_path_factory.mktemp("searched")
    study, store = variant(folder, SEARCH), Store(shutil.copytree(trained.folder, folder / "runs"))
    for trial in store.trials(study):
        train(trial, store)
    return study, complete_study(study, store)


def test_every_model_gets_every_combination_with_the_first_seed(tmp_path):
    study = variant(tmp_path, "search: {lr: [1e-3, '0.01'], weight_decay: [0, 0.1, 0.2]}")
    found = [(t.arch, t.seed, t.spec.recipe) for t in Store(tmp_path).trials(study)]
    assert [(arch, seed, r.lr, r.weight_decay) for arch, seed, r in found] == [
        (arch, 11, lr, decay)
        for arch in ("cnn", "vit")
        for lr in (1e-3, 0.01)
        for decay in (0, 0.1, 0.2)
    ]


@pytest.mark.parametrize(
    ("typed", "told"),
    [
        ("search: {epochs: [1, 2]}", "epochs is the same for all runs"),
        ("search: {lrr: [0.1]}", "unknown key lrr. Did you mean"),
        ("search: {lr: [0.1, 1e-1]}", "search"),
        ("search: {lr: [0.1, -1]}", "search.lr"),
        ("search: {crop_padding: [1, 8]}", "crop_padding must be smaller"),
        (f"search: {{batch_size: {list(range(2, 67))}}}", "65 trials"),
        ("search: {lr: [0.1]}\nmodels: {cnn: {recipe: {lr: 0.2}}}", "which search varies"),
        ("models: {cnn: {recipe: {split_seed: 2}}}", "split_seed is the same for all runs"),
    ],
)
def test_an_unfair_or_mistyped_search_is_refused(tmp_path, typed, told):
    with pytest.raises(Refusal, match=told):
        variant(tmp_path, typed)


def test_the_winner_runs_on_every_seed_and_no_loser_meets_a_test_image(searched, study):
    tuned, store = searched
    assert [job.spec for job in store.jobs(tuned)] == [job.spec for job in store.jobs(study)]
    losers = [store.own(trial) for trial in store.trials(tuned) if trial.trial == 1]
    assert [(run.is_complete, (run / "eval").exists()) for run in losers] == [(True, False)] * 2


def test_validation_accuracy_alone_picks_the_winner(searched, tmp_path):
    study, store = searched[0], Store(shutil.copytree(searched[1].folder, tmp_path / "runs"))
    first, second = map(store.own, store.trials(study)[:2])
    history = first.history().assign(val_top1=second.history()["val_top1"].max())  # a tie
    changed = {files.HISTORY: write_atomic(first / files.HISTORY, history.to_csv().encode())}
    reseal(first / files.COMPLETE, Completion, checksums=first.completion().checksums | changed)
    assert [job.spec.recipe.lr for job in store.jobs(study)] == [1e-7, 1e-7, 1e-2, 1e-2]


def test_an_unfinished_search_names_every_models_missing_trials(searched, tmp_path):
    study, store = searched[0], Store(shutil.copytree(searched[1].folder, tmp_path / "runs"))
    for trial in store.trials(study)[::3]:
        shutil.rmtree(store.own(trial).folder)
    with pytest.raises(Refusal, match=r"lacks cnn trial 1, vit trial 2\."):
        store.jobs(study)


def test_a_run_trains_the_missing_trial_and_then_the_winners_seeds(searched, tmp_path, monkeypatch):
    study, store = searched[0], Store(shutil.copytree(searched[1].folder, tmp_path / "runs"))
    for job in (store.jobs(study)[3], store.trials(study)[0]):
        shutil.rmtree(store.own(job).folder)
    with pytest.raises(Refusal, match=r"lacks cnn trial 1.*-p trial NUMBER"):
        plan_run(study, "cnn", 11, runs=store.folder)
    rounds, real = [], steps.train

    def watched(plan, *arguments):
        rounds.append([job.title for job in plan.to_train()])
        real(plan, *arguments)

    monkeypatch.setattr(steps, "train", watched)
    monkeypatch.setattr(steps, "time_models", lambda *_: None)
    monkeypatch.setattr(driver, "report", lambda *_: None)
    with Kernels() as kernels:
        driver.run_here(Plan(resolve(study, [], store), store), None, kernels)
    assert rounds == [["cnn trial 1"], ["vit seed 29"]]
    assert not (store.own(store.trials(study)[0]) / "eval").exists()
    assert len(collect(study, store)[0].all_records) == 4


def test_the_report_shows_every_trial_and_the_compute(searched):
    study, store = searched
    report = Report(collect(study, store))
    table = report.tables["trials"]
    runs = [store.own(trial) for trial in store.trials(study)]
    assert table["Validation top-1 (%)"].tolist() == [
        100 * run.history()["val_top1"].max() for run in runs
    ]
    assert table["Winner"].tolist() == ["", "yes"] * 2
    flops = [6 * r.completion().macs * 3 * r.completion().data.counts["train"] for r in runs]
    assert (1e12 * table["TFLOPs"]).tolist() == pytest.approx(flops)
    seconds = pd.concat(run.history() for run in runs)["train_seconds"].sum()
    assert table["Seconds"].sum() == pytest.approx(seconds)
    assert "ends there for lr" in said("search", report)


def test_trials_are_published_during_the_search_and_no_record_twice(
    searched, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    store = Store(shutil.copytree(searched[1].folder, tmp_path / "runs"))
    shutil.rmtree(store.own(store.trials(searched[0])[0]).folder)
    for name, count in (("first", 3), ("second", 0)):
        assert (
            main(
                ["report", str(variant(tmp_path, SEARCH, name).path), "--publish", "--runs", "runs"]
            )
            == 1
        )
        assert len(list(tmp_path.glob(f"reports/{name}/records/*/complete.json"))) == count


def test_a_published_search_goes_on_elsewhere_with_its_leaders_weights(
    searched, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    study = variant(tmp_path, SEARCH + "publish_weights: true")
    here, there = (
        Store(shutil.copytree(searched[1].folder, tmp_path / "runs")),
        Store(tmp_path / "b"),
    )
    trials = here.trials(study)
    shutil.move(here.own(trials[2]).folder, tmp_path / "unfinished")
    assert main(["report", str(study.path), "--publish", "--runs", "runs"]) == 1
    assert [(there.find(t) / files.WEIGHTS).exists() for t in trials] == [False, True, False, True]
    shutil.move(tmp_path / "unfinished", there.own(trials[2]).folder)
    plan = Plan(study, there)
    assert [job.title for job in plan.to_train()] == ["cnn seed 29", "vit seed 29"]
    assert all((there.find(job) / files.WEIGHTS).exists() for job in plan.jobs[::2])
