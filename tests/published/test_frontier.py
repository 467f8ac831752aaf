"""What params/frontier.yaml says of its networks and of their search, recomputed."""

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import ROOT
from report_inputs import said
from sklearn.datasets import load_sample_image

import cnnvit
from cnnvit.models.budget import build_arch

STUDY = cnnvit.load_study("frontier")
SEARCH = STUDY.appendix[0]
TOLD = " ".join(SEARCH.text.split())
TRIALS = pd.read_csv(ROOT / "examples/frontier/trials.csv", index_col="trial")


def test_both_are_matched_within_the_budget():
    costs = cnnvit.check_budget(STUDY)
    assert (costs[["params", "macs"]] <= [1_100_000, 70_000_000]).all(axis=None)
    assert (costs[["params_gap", "macs_gap"]] < 0.01).all(axis=None)


def test_the_share_of_macs_in_attention_blocks():
    stages = [(4, 64, 128, 176), (2, 16, 168, 224)]
    macs = sum(depth * n * w * (4 * w + 2 * n + 3 * hidden) for depth, n, w, hidden in stages)
    vit = build_arch(STUDY, "vit", 100)
    rest = cnnvit.count_macs(vit.tokenise) + 64 * 128 * 168 + 168 * 100
    assert macs + rest == cnnvit.count_macs(vit)
    assert f"{macs / (macs + rest):.0%} of its MACs" in TOLD


def test_each_gain_is_that_of_its_two_trials():
    for _, change, gain, trial, against, epochs in SEARCH.table[1:]:
        pair = TRIALS.loc[[trial, against]]
        assert gain == pytest.approx(-100 * pair["val_top1"].diff().iloc[1], abs=0.051), change
        assert set(pair["epochs"]) == {epochs}


def test_the_families_had_the_same_trials_and_the_compute_is_theirs():
    families = TRIALS.groupby(TRIALS.index.str[0])
    cnn, vit = (own["epochs"].tolist() for _, own in families)
    assert cnn == vit == [5] * 16 + [10] * 7
    tflops = families.apply(lambda own: (6 * own["macs"] * own["epochs"] * 45_000 / 1e12).sum())
    assert "{c:,.0f} TFLOPs for the CNN and {v:,.0f} for".format(**tflops) in TOLD
    assert f"as {tflops.sum() / (6 * 68e6 * 10 * 45_000 / 1e12):.0f} runs" in TOLD
    assert f"{TRIALS['seconds'].sum():.0f} seconds" in TOLD


def test_the_first_layer_takes_the_correlation_out_of_a_photo():
    photo = torch.tensor(load_sample_image("china.jpg")).permute(2, 0, 1)[None].float()
    photo = torch.nn.functional.avg_pool2d(photo, 4)
    filters = build_arch(STUDY, "cnn", 100).body[0].filters[:12].flatten(1)
    patches = torch.nn.functional.unfold(photo, 2)[0]
    before, after = (
        np.abs(np.corrcoef(x))[np.triu_indices(12, 1)] for x in (patches, filters @ patches)
    )
    assert before.mean() > 0.9 and after.mean() < 0.15


def test_faint_noise_costs_what_the_note_says_and_guessers_pass_nobody(tmp_path):
    report = cnnvit.load_report("frontier", tmp_path)
    sweep = report.tables["noise-sweep"]
    assert set((sweep["σ 0"] - sweep["σ 0.025"]).round(-1)) == {30} and "30 points" in STUDY.note
    crossings = [line for line in said("robustness", report).splitlines() if "passes" in line]
    assert crossings == ["The lead passes from CNN to ViT between σ = 0.05 and 0.075."]


def test_the_figures_of_50_epochs_are_those_of_the_records(tmp_path):
    for label, *given in STUDY.appendix[1].table[1:]:
        run = cnnvit.load_run("frontier-long", label.lower(), 11, runs=tmp_path)
        found = [100 * run.predictions(condition=c)["correct"].mean() for c in ("clean", "noise")]
        assert len(run.history) == 50 and found == pytest.approx(given)
