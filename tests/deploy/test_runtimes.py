"""Timing in each runtime and on another machine, and choosing by it."""

import json
import os
import shutil
import sys
from dataclasses import replace
from itertools import cycle

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import TINY, command, cpu, reseal, variant
from report_inputs import said
from sklearn.metrics import recall_score

from cnnvit import stopwatch
from cnnvit.analysis.collect import collect
from cnnvit.analysis.selection import broken_limits
from cnnvit.cli import main
from cnnvit.deploy import latency
from cnnvit.deploy.device_timings import take_timings
from cnnvit.errors import Refusal
from cnnvit.records.formats import ExportRecord, Hardware
from cnnvit.records.timings import noise, setting
from cnnvit.report.report import Report
from cnnvit.study.schema import Selection


@pytest.fixture(scope="module")
def evidence(study, trained):
    return collect(study, trained)[0]


def test_models_take_turns_and_only_samples_after_the_warm_up_count(monkeypatch):
    calls, clock = [], [0.0]
    monkeypatch.setattr(stopwatch.time, "perf_counter", lambda: clock[0])
    monkeypatch.setattr(stopwatch, "_gauge", lambda: 1)

    def opener(name, ms):
        def model(images):
            cold = calls[-1:] != [(name, len(images))]
            clock[0] += 9 if cold else ms / 1e3 * len(images) ** 0.5
            calls.append((name, len(images)))

        return lambda: model

    a, b = stopwatch.take_turns([opener("a", 2), opener("b", 5)], [8, 8], warmups=1, repeats=10)
    assert a == {"samples_ms": [2] * 10, "images_per_second": 2000}
    assert b == {"samples_ms": [5] * 10, "images_per_second": 800}
    assert calls == [(name, size) for name in "ab" for size in (1, 1, 1, 16, 16)] * 5


def time_on_a_machine(monkeypatch, is_slow, costs):
    """Models that cost their milliseconds in a cycle, and twice that while `is_slow(seconds)`."""
    clock = [0.0]

    def work(ms):
        clock[0] += (taken := ms / 1e3 * (1 + is_slow(clock[0])))
        return taken

    monkeypatch.setattr(stopwatch.time, "perf_counter", lambda: clock[0])
    monkeypatch.setattr(stopwatch, "_gauge", lambda: work(1))
    openers = [lambda own=own: lambda _: work(next(own)) for own in map(cycle, costs)]
    return [
        timing["samples_ms"] for timing in stopwatch.take_turns(openers, [8] * len(openers), 2, 50)
    ], clock[0]


def test_turns_that_met_a_slow_spell_are_taken_again(monkeypatch):
    samples, _ = time_on_a_machine(monkeypatch, lambda now: now % 1 < 0.6, [[4], [5]])
    assert samples == [[4] * 50, [5] * 50]


def test_a_models_own_slow_calls_are_kept(monkeypatch):
    (samples,), seconds = time_on_a_machine(monkeypatch, lambda _: False, [[4] * 14 + [40] * 14])
    assert samples == ([4] * 10 + [40] * 10) * 2 + [4] * 10
    assert seconds == pytest.approx(14 * (3 * 0.004 + 2 * 0.040) + 15 * 0.001)


@pytest.mark.parametrize(("ms", "waited"), [(4, 4 * 0.588), (400, 120)])
def test_waiting_for_a_machine_that_stays_slow_ends(monkeypatch, ms, waited):
    (samples,), seconds = time_on_a_machine(monkeypatch, lambda now: now > 0, [[ms]])
    assert samples == [2 * ms] * 50
    assert seconds - (140 * ms + 29) / 1e3 == pytest.approx(waited, abs=0.01)


def test_pytorch_is_timed_without_gradients_on_the_stated_threads(tmp_path, store, monkeypatch):
    study = variant(tmp_path, "evaluation: {timing: {threads: 2}, exports: []}")
    job, seen, model = store.jobs(study)[0], set(), torch.nn.Identity()
    model.forward = lambda _: seen.add((torch.is_grad_enabled(), torch.get_num_threads()))
    monkeypatch.setattr(latency, "load_model", lambda *_: model)
    latency.time_runs([(job, store.own(job))], cpu())
    assert seen == {(False, 2)} and torch.get_num_threads() == 1


@pytest.mark.skipif(sys.platform != "linux", reason="measured from /proc")
def test_memory_is_the_new_processes_own_and_sizes_are_the_files(evidence, study, trained):
    run, own = trained.own(trained.jobs(study)[0]), stopwatch.own_peak_mib()
    timings = {timing.runtime: timing for timing in run.timings()}
    assert 20 < timings["onnx"].memory_mib < min(own, timings["eager"].memory_mib) / 2
    assert timings["onnx"].file_bytes == run.export_file("onnx").stat().st_size
    assert timings["eager"].file_bytes == (run / "best.safetensors").stat().st_size


@pytest.mark.parametrize(
    ("vit", "busy", "told"),
    [
        ([2, 2, 9, 2, 2], 0, None),  # unsteady, but always slower
        ([1.01, 0.99, 1, 1, 1], 0, None),  # a true tie
        (
            [1.2, 0.8, 1.2, 1.2, 1.2],
            0,
            "times moved by 50% between turns, and models changed places",
        ),
        ([2] * 5, 0.9, "other programs used 0.9 cores"),
    ],
)
def test_noise_is_named_only_when_it_could_change_the_ranking(evidence, vit, busy, told):
    def timed(turns):
        change = {"samples_ms": np.repeat(turns, 3), "busy_cores": busy}
        return [setting(evidence.timed).model_copy(update=change)] * 2

    occasion = {"cnn": timed([1] * 5), "vit": timed(vit)}
    assert noise(occasion) == told
    report = Report([replace(evidence, timings=[occasion])])
    assert ("too noisy to rank" in said("select", report)) == bool(told)
    verdicts = report.differences.set_index("measure")["Verdict"]
    assert (verdicts["latency_ms"] == "too noisy") == bool(told)


def on_pi(occasion, cores):
    change = {"hardware": Hardware(cpu="Pi", cores=cores)}
    return {arch: [t.model_copy(update=change) for t in own] for arch, own in occasion.items()}


@pytest.mark.parametrize(
    ("typed", "name"),
    [("Pi, 1 core", "Pi, 1 core"), ("Pi, 1 cores", "Pi, 1 core"), ("4 Cores", "Pi, 4 cores")],
)
def test_hardware_is_named_and_found_by_its_cores(evidence, tmp_path, typed, name):
    study = variant(tmp_path, f"selection: {{hardware: '{typed}'}}")
    timings = [on_pi(evidence.timed, cores) for cores in (1, 4)]
    assert str(setting(replace(evidence, study=study, timings=timings).timed).hardware) == name


def test_a_machine_without_int8_timings_is_told_how_to_get_them(evidence, trained, tmp_path):
    def notes(evidence, *more):
        told = said("select", Report([replace(evidence, timings=[*evidence.timings, *more])]))
        return [line for line in told.splitlines() if "int8 was not timed" in line]

    there = {setting(each).runtime: on_pi(each, 4) for each in evidence.timings}
    (note,) = notes(evidence, there["eager"], there["onnx"])
    assert "not timed on Pi, 4 cores." in note and "--data" in note
    assert notes(evidence, *there.values()) == []
    never_asked = collect(variant(tmp_path, "evaluation: {exports: [onnx]}"), trained)[0]
    assert notes(never_asked, there["eager"], there["onnx"]) == []


def test_selection_uses_the_runtimes_own_accuracy_and_timing(evidence):
    def spoilt(record):
        scores = dict(record.scores)
        clean = scores["onnx", "validation", "clean"]
        scores["onnx", "validation", "clean"] = clean | {"correct": clean["prediction"] < 0}
        return replace(record, scores=scores)

    best = Report([evidence]).criteria["clean"].idxmax()
    records = {**evidence.records, best: list(map(spoilt, evidence.records[best]))}
    report = Report([replace(evidence, records=records)])
    under = report.select(runtime="onnx", hardware=str(setting(evidence.timed).hardware))
    assert under.criteria.at[best, "clean"] == 0 < report.criteria.at[best, "clean"]
    (occasion,) = (each for each in evidence.timings if setting(each).runtime == "onnx")
    p95 = np.mean([np.percentile(timing.samples_ms, 95) for timing in occasion[best]])
    assert under.criteria.at[best, "p95_ms"] == pytest.approx(p95)
    table = report.tables["verdicts"]
    assert under.choice not in (best, None)
    assert table["Choice"][1].startswith(evidence.label(under.choice))
    assert table["Margin"][1] == pytest.approx(100 * under.criteria["balanced"].max())
    drawn = report.figure("runtimes").axes[0].lines[evidence.archs.index(best)].get_xdata()
    assert drawn[1] == pytest.approx(under.criteria.at[best, "latency_ms"])


def test_worst_class_recall_is_scikit_learns(evidence):
    labels = evidence.labels["validation", "clean"]
    runs = evidence.scores("vit", "prediction", split="validation")
    worst = np.mean([recall_score(labels, run, average=None).min() for run in runs])
    assert Report([evidence]).criteria.at["vit", "worst_recall"] == pytest.approx(worst)


def test_each_limit_excludes_past_its_value_and_not_at_it():
    columns = {"p95_ms": [2, 3], "file_mib": [1, 4], "memory_mib": [60, np.nan]}
    figures = pd.DataFrame({"clean": 0.5, "worst_recall": [0.4, 0.1], **columns}, ["a", "b"])
    rule = Selection(max_p95_ms=2, max_file_mib=1, max_memory_mib=60, min_class_recall=0.4)
    assert {arch: broken_limits(row, rule) for arch, row in figures.iterrows()} == {
        "a": [],
        "b": [
            "a p95 latency of 3 ms, over max_p95_ms 2",
            "a file of 4 MiB, over max_file_mib 1",
            "no timing to hold against max_memory_mib 60",
            "a recall of 0.1 in its worst class, under min_class_recall 0.4",
        ],
    }


def test_a_selected_runtime_must_be_exported(tmp_path):
    with pytest.raises(Refusal, match=r"list it in evaluation\.exports"):
        variant(tmp_path, "selection: {runtime: int8}\nevaluation: {exports: onnx}")


@pytest.fixture(scope="module")
def brought_back(trained, tmp_path_factory):
    """Timings from a Python that can import neither torch nor cnnvit."""
    folder = tmp_path_factory.mktemp("device")
    out, file = folder / "all é", folder / "timings.json"
    assert (
        main(["export", str(TINY), "--runs", str(trained.folder), "--all", "--out", str(out)]) == 0
    )
    for name in ("torch", "cnnvit", "pandas", "onnx", "psutil"):
        (folder / f"{name}.py").write_text(f"raise SystemExit('{name} was imported')")
    words = [sys.executable, out / "predict.py", "--time", file, "--name", "Pi <5>"]
    code, told = command(*words, env={**os.environ, "PYTHONPATH": str(folder)}, cwd=folder)
    assert code == 0, told
    return file


def test_another_machines_timings_become_a_profile_to_choose_by(
    study, store, brought_back, tmp_path
):
    take_timings(study, store, brought_back)
    sent = json.loads(brought_back.read_bytes())["timings"]
    ids = [job.spec.id for job in store.jobs(study) if job.arch == "vit"]
    expected = [
        np.median(t["samples_ms"]) for t in sent if t["run"] in ids and t["runtime"] == "onnx"
    ]

    def under(keys):
        return Report(collect(variant(tmp_path, f"selection: {{{keys}}}"), store))

    there = under("runtime: onnx, hardware: pi <")
    assert there.criteria.at["vit", "latency_ms"] == pytest.approx(np.mean(expected))
    assert not setting(under("runtime: onnx").by_dataset[0].timed).imported
    table = there.tables["verdicts"]
    assert table["Hardware"].nunique() == 2
    for name in ("jetson", "cores"):  # none has that name, and both have this
        told = str(under(f"runtime: onnx, hardware: {name}").answer)
        assert f"no single timing fits ONNX Runtime fp32 on {name!r}" in told and "Pi <5>" in told


@pytest.mark.parametrize(
    ("change", "told"),
    [
        (lambda sent: sent["timings"][-1].update(sha256="0"), "times other weights than vit"),
        (lambda sent: sent["timings"][-1].update(run="0"), "times other weights"),
        (lambda sent: sent["timings"].pop(), "has no timing of vit"),
        (lambda sent: sent["settings"].update(threads=4), "other settings"),
        (lambda sent: sent["timings"][0].update(samples_ms=[]), "Copy that file again"),
        (lambda sent: sent.clear(), "Copy that file again"),
    ],
)
def test_other_timings_are_refused_whole(study, store, brought_back, tmp_path, change, told):
    before = sorted(store.folder.glob("*/timing/*"))
    change(sent := json.loads(brought_back.read_bytes()))
    (tmp_path / "sent.json").write_text(json.dumps(sent))
    with pytest.raises(Refusal, match=told):
        take_timings(study, store, tmp_path / "sent.json")
    assert sorted(store.folder.glob("*/timing/*")) == before


def test_records_without_exports_still_report(study, store):
    for job in store.jobs(study):
        shutil.rmtree(store.own(job) / "exports")
    report = Report(collect(study, store))
    assert set(report.timings["runtime"]) == {"eager"}
    assert "not been exported" in said("select", report)


@pytest.mark.parametrize(("runtime", "kept"), [("onnx", True), ("int8", False)])
def test_timings_outlive_a_new_fp32_file_but_not_a_new_int8_one(study, store, runtime, kept):
    """Another release of PyTorch writes other bytes, and exporting must not change the choice."""

    def is_timed():
        return runtime in {setting(each).runtime for each in collect(study, store)[0].timings}

    assert is_timed()
    for file in store.folder.glob(f"*/exports/{runtime}.json"):
        reseal(file, ExportRecord, checksum="0" * 64)
    assert is_timed() == kept
