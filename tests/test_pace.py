"""Training time for a study and its baseline, wherever their runs were trained."""

from dataclasses import replace

import pytest
from helpers import cpu, variant
from test_comparing import named
from test_report import blocks, text

from cnnvit import places
from cnnvit.analysis.collect import collect
from cnnvit.analysis.findings import Findings
from cnnvit.deploy import pace
from cnnvit.errors import Refusal
from cnnvit.notebook.parameters import read_parameters
from cnnvit.notebook.torch_steps import time_study
from cnnvit.pipeline.publish import _publish_records
from cnnvit.records.pace import PACE, find_pace, lacks_pace, to_pace
from cnnvit.records.store import Store
from cnnvit.report.blocks import Plot, Table
from cnnvit.report.sections import baseline
from cnnvit.study.load import load_study
from cnnvit.training import loop, muon


@pytest.fixture(autouse=True)
def few_turns(monkeypatch):
    monkeypatch.setattr(pace, "TURNS", 2)


def against(folder, other):
    variant(folder, other, "other")
    return variant(folder, "baseline: other.yaml")


def timed(study, store):
    time_study(read_parameters(study=str(study.path), runs=str(store.folder), device="cpu"))
    return find_pace(study, store)


def test_models_take_turns_and_the_optimiser_counts(tmp_path, trained, monkeypatch):
    jobs, clock, order = to_pace(against(tmp_path, "recipe: {optimiser: muon}"), trained), [0], []
    monkeypatch.setattr(loop.time, "perf_counter", lambda: clock[0])

    def step(optimiser, *_):
        clock[0] += 0.064 if optimiser in order else 99
        order.append(optimiser)

    monkeypatch.setattr(muon.Muon, "step", step)
    measured = pace.measure_pace(jobs, cpu()).ms_per_image
    assert [measured[name] for name in jobs] == [(0, 0), (0, 0), (1, 1), (1, 1)]
    assert order == order[:2] * 3 and order[0] is not order[1]


def test_runs_from_two_machines_share_a_time_axis(tmp_path, store):
    study = against(tmp_path, "")
    (other,) = collect(load_study(study.baseline), store)

    def elsewhere(run):
        attempts = [a.model_copy(update={"precision": "fp16"}) for a in run.completion.attempts]
        return replace(run, completion=run.completion.model_copy(update={"attempts": attempts}))

    records = {arch: list(map(elsewhere, runs)) for arch, runs in other.records.items()}
    other = Findings(replace(other, records=records))

    def section():
        return blocks(collect(study, store)[0], lambda own: baseline.compute(own, other))

    assert len(named(section())[Plot, "compute"].figure.axes) == 1
    for file in store.folder.glob("*/best.safetensors"):
        file.unlink()
    measured, made = timed(study, store), section()
    images = 3 * other.evidence.data.counts["train"]
    seconds = [images * sum(ms) / 2 / 1e3 for ms in measured.ms_per_image.values()]
    assert named(made)[Table, "compute"].data["Training seconds"].tolist() == pytest.approx(
        seconds * 2
    )
    assert len(named(made)[Plot, "compute"].figure.axes) == 2
    assert "100% of the time" in text(made)
    assert timed(study, store) == measured


def test_a_pace_is_published_and_serves_only_its_own_recipes(tmp_path, store, monkeypatch):
    study = against(tmp_path, "recipe: {lr: 0.5e-2}")
    measured, folder = timed(study, store), tmp_path / "reports" / study.name / "records"
    _publish_records(study, store, folder)
    monkeypatch.setattr(places, "roots", lambda roots=places.roots: [tmp_path, *roots()])
    fresh = Store(tmp_path / "fresh")
    assert find_pace(study, fresh) == measured is not None
    (store.study_folder(study) / PACE).write_text("{")
    with pytest.raises(Refusal, match="measures it again"):
        find_pace(study, store)
    assert lacks_pace(against(tmp_path, "recipe: {batch_size: 32}"), fresh)


def test_a_baseline_that_cannot_be_built_stops_nothing(tmp_path, store, capsys):
    study = against(tmp_path, "models: {cnn: {args: {colour: red}}}")
    assert timed(study, store) is None
    assert "No training steps were timed" in capsys.readouterr().out
