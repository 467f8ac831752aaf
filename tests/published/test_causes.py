"""The figures that params/paper.yaml gives in its causes, recomputed from models and records."""

import numpy as np
import pandas as pd
import torch
from helpers import ROOT
from torch.utils._python_dispatch import TorchDispatchMode

import cnnvit
from cnnvit.analysis.collect import collect
from cnnvit.records.store import Store
from cnnvit.study.load import load_study

STUDY = load_study("paper")
CLAIMS = STUDY.published.claims
CAUSES = {claim.measure: claim.cause for claim in CLAIMS}


class Launches(TorchDispatchMode):
    """Counts the operators that do work: a view or an allocation launches nothing on a GPU."""

    count = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        free = operator.is_view or operator.__name__.startswith(("empty", "_unsafe_view"))
        self.count += not free
        return operator(*args, **kwargs or {})


def test_the_operators_that_each_model_launches():
    counts = {}
    for arch in STUDY.models:
        model, image = cnnvit.build_model(arch, 100).eval(), torch.zeros(1, 3, 32, 32)
        with torch.no_grad(), torch.autocast("cpu"), Launches() as launches:
            model(image)
        counts[arch] = launches.count
    assert "runs {vit} operators to the CNN's {cnn}".format(**counts) in CAUSES["latency_ratio"]
    assert f"{counts['vit'] / counts['cnn']:.1f} times as many" in CAUSES["latency_ratio"]


def test_the_rise_in_validation_loss(tmp_path):
    (evidence,) = collect(STUDY, Store(tmp_path))
    rise = {}
    for arch, runs in evidence.records.items():
        losses = [run.history.set_index("epoch")["val_loss"] for run in runs]
        kept = [loss[run.completion.best_epoch] for loss, run in zip(losses, runs, strict=True)]
        rise[arch] = np.mean(kept) - np.mean([loss.min() for loss in losses])
        if arch == "vit":
            least = np.mean([loss.idxmin() for loss in losses])
            assert f"near epoch {least.round(-1):.0f}" in CAUSES["ece"]
    assert "about {vit:.2f} at the kept epoch, against {cnn:.2f}".format(**rise) in CAUSES["ece"]


def test_the_ece_at_each_dropout_and_the_ratio_in_a_graph():
    ece = pd.read_csv(ROOT / "reports/dropout/runs.csv").groupby("arch")["ece"].mean()
    told = "{vit-0:.3f} without dropout, {vit:.3f} at 0.1, and {vit-3:.3f} at 0.3 (one seed), "
    assert (told + "against the CNN's {cnn:.3f}").format(**ece) in CAUSES["ece"]
    timings = pd.read_csv(ROOT / "reports/paper/tables/runtimes.csv")
    cnn, vit = timings.loc[timings["Runtime"] == "a CUDA graph", "p50 (ms)"]
    assert f"brings the ratio to {vit / cnn:.1f}" in CAUSES["latency_ratio"]


def test_the_bins_hardly_move_ece_and_its_gap_moves_the_score():
    results = cnnvit.load_results(ROOT / "reports/paper")
    results = results.query("variant == 'base' and split == 'test' and condition == 'clean'")
    ece = results.pivot(index=["arch", "seed"], columns="metric", values="value")
    assert len(ece) == 6 and (ece["ece"] - ece["ece_equal_mass"]).abs().max() < 0.002
    ours, (claim,) = ece["ece"].groupby("arch").mean(), (c for c in CLAIMS if c.measure == "ece")
    moved = STUDY.selection.weights.calibration * (claim.figure[0] - (ours["cnn"] - ours["vit"]))
    assert f"accounts for {moved:.4f} of" in CAUSES["other_parts"]


def test_a_score_is_not_given_for_a_machine_that_did_not_time_it(tmp_path):
    survival = cnnvit.load_report("tuned", tmp_path).tables["survival"].set_index("Figure")
    assert survival["In paper"].isna().to_dict()["Score: CNN minus ViT"]
    assert survival.at["The score without latency: CNN minus ViT", "In paper"] == 0.0119
