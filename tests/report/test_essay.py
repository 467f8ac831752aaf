"""The essay is told only of a study that bears it out. nbval pins its numbers."""

from dataclasses import replace

import pandas as pd
import pytest
from helpers import ROOT
from report_inputs import run_notebook, text

import cnnvit
from cnnvit.analysis.collect import collect
from cnnvit.errors import Refusal
from cnnvit.report.display import Table
from cnnvit.report.report import Report

STUDY, REFUSAL = "paper", "The essay says that"


@pytest.fixture(scope="module")
def paper():
    return cnnvit.load_report(STUDY).by_dataset[0]


def with_cnn_scores(paper, key, taken_from):
    """As if each CNN run had scored in `key` what the runs of (arch, key) did."""
    arch, source = taken_from
    runs = [
        replace(run, scores=run.scores | {key: other.scores[source]})
        for run, other in zip(paper.records["cnn"], paper.records[arch], strict=True)
    ]
    return replace(paper, records=paper.records | {"cnn": runs})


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
def test_a_claim_that_the_records_deny_is_refused(paper, key, taken_from, premise):
    denied = with_cnn_scores(paper, key, taken_from)
    with pytest.raises(Refusal, match=f"^{REFUSAL} {premise}. That is not so"):
        run_notebook("essay", Report([denied]))


def test_other_models_get_no_essay(study, store):
    with pytest.raises(Refusal, match=REFUSAL):
        run_notebook("essay", Report(collect(study, store)))


def test_its_figures_are_those_of_the_csv_files(paper):
    study = paper.study.model_copy(update={"note": "<b>"})
    _, shown = run_notebook("essay", Report([replace(paper, study=study)]))
    told, folder = text(shown), ROOT / "reports" / STUDY
    assert "<b>" in told and "names CNN" in told
    tables = [each for each in shown if isinstance(each, Table)]
    differing = tables[-1].frame["Figure"].str.split(r"[:,]").str[0]
    assert {"ECE", "ViT's latency", "Score"} <= set(differing)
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
