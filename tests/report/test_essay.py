"""The essay is told only of a study that bears it out. nbval pins its numbers."""

from dataclasses import replace

import pandas as pd
import pytest
from helpers import ROOT, run_cells

from cnnvit.analysis.collect import collect
from cnnvit.analysis.findings import Findings
from cnnvit.errors import Refusal
from cnnvit.pipeline.publish import NOT_BORNE_OUT
from cnnvit.records.store import Store
from cnnvit.report.report import Report
from cnnvit.study.load import load_study

STUDY = "paper"


@pytest.fixture(scope="module")
def evidence(tmp_path_factory):
    (found,) = collect(load_study(STUDY), Store(tmp_path_factory.mktemp("runs")))
    return found


def with_cnn_scores(evidence, key, taken_from):
    """As if each CNN run had scored in `key` what the runs of (arch, key) did."""
    arch, source = taken_from
    runs = [
        replace(run, scores=run.scores | {key: other.scores[source]})
        for run, other in zip(evidence.records["cnn"], evidence.records[arch], strict=True)
    ]
    return Findings(replace(evidence, records=evidence.records | {"cnn": runs}))


CLEAN, NOISE = ("base", "test", "clean"), ("base", "test", "noise")
ADAPTED, CONTROL = ("bn-adapted", "test", "noise"), ("bn-control", "test", "noise")


@pytest.mark.parametrize(
    ("key", "taken_from", "premise"),
    [
        (CLEAN, ("vit", CLEAN), "the CNN leads on clean images"),
        (NOISE, ("vit", NOISE), "the ViT leads under noise"),
        (ADAPTED, ("cnn", CONTROL), "noisy BatchNorm statistics help the CNN"),
    ],
)
def test_a_claim_that_the_records_deny_is_refused(evidence, key, taken_from, premise, monkeypatch):
    denied = with_cnn_scores(evidence, key, taken_from)
    with pytest.raises(Refusal, match=f"^{NOT_BORNE_OUT} {premise}. That is not so"):
        run_cells("essay", Report([denied]), monkeypatch)


def test_other_models_get_no_essay(study, store, monkeypatch):
    with pytest.raises(Refusal, match=NOT_BORNE_OUT):
        run_cells("essay", Report([Findings(*collect(study, store))]), monkeypatch)


def test_its_figures_are_those_of_the_csv_files(evidence, monkeypatch):
    study = evidence.study.model_copy(update={"note": "<b>"})
    _, shown = run_cells("essay", Report([Findings(replace(evidence, study=study))]), monkeypatch)
    told, folder = " ".join(html.data for html in shown), ROOT / "reports" / STUDY
    assert "&lt;b&gt;" in told and "names CNN" in told
    assert "Does not hold: ECE. Holds: Clean top-1, Noisy top-1, NLL, Brier score." in told
    results = pd.read_csv(folder / "results.csv").query("split == 'test'")
    mean = results.groupby(["arch", "variant", "condition", "metric"])["value"].mean()
    clean, noisy = (mean["cnn", "base", condition, "top1"] for condition in ("clean", "noise"))
    regained = (mean["cnn", "bn-adapted", "noise", "top1"] - noisy) / (clean - noisy)
    assert f"wins back {regained:.0%} of" in told
    lost = mean["cnn", "base", "noise", "classes_at_zero"]
    assert f"CNN never gets {lost:.0f} of" in told

    timings = pd.read_csv(folder / "timing.csv")
    latency = timings.pivot_table("p50_ms", ["hardware", "runtime"], "arch")
    ratio = latency["vit"] / latency["cnn"]
    assert f"from {ratio.min():.1f} to {ratio.max():.1f} times" in told
