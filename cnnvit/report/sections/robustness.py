"""Accuracy as noise grows, under corruptions, and after BatchNorm has seen the noise."""

from collections.abc import Iterator

import pandas as pd

from cnnvit.analysis import robustness
from cnnvit.analysis.findings import Findings
from cnnvit.report.blocks import Block, Plot, Prose, Table
from cnnvit.report.figures.curves import lines
from cnnvit.report.figures.heat import heat_maps
from cnnvit.report.style import short
from cnnvit.report.words import MEASURES
from cnnvit.study.stages import family_condition, sigma_condition

POINTS = MEASURES["noise"]


def noise_sweep(findings: Findings) -> Iterator[Block]:
    evidence = findings.evidence
    if not (sigmas := evidence.study.evaluation.sweep):
        yield Prose("This study has no noise sweep.")
        return
    means, low, high = (
        100 * robustness.sweep(evidence, summary).rename(columns=evidence.label)
        for summary in ("mean", "min", "max")
    )
    crossings = robustness.crossings(means)
    for sigma, before, after in crossings:
        yield Prose(f"The lead passes from {before} to {after} near σ = {sigma:.3f}.")
    if not crossings and len(evidence.archs) > 1:
        span = f"from σ = {min(sigmas):g} to {max(sigmas):g}"
        yield Prose(f"No model passes {means.mean().idxmax()} {span}.")
    images = len(evidence.labels["test", sigma_condition(sigmas[0])])
    names = ("Noise σ, on a 0–1 scale", "Top-1 (%)")
    marks = {"": [sigma for sigma, *_ in crossings]}
    caption = (
        f"On {images:,} test images. Bands span the seeds, and a dotted line marks a crossing of "
        "the means; where the bands overlap, its place is uncertain."
    )
    yield Plot(
        "noise-sweep", caption, lines({"": means}, evidence.names, names, marks, (low, high))
    )
    table = means.T.rename(columns="σ {:g}".format)
    formats = dict.fromkeys(table, ".2f")
    yield Table("noise-sweep", "Mean top-1 (%).", table.rename_axis("Model").reset_index(), formats)


def corruptions(findings: Findings) -> Iterator[Block]:
    evidence = findings.evidence
    if not (families := evidence.families()):
        yield Prose("This study has no corruptions.")
        return
    grids = {
        evidence.label(arch): 100 * robustness.corruption_grid(evidence, arch)
        for arch in evidence.archs
    }
    images = len(evidence.labels["test", family_condition(families[0], 1)])
    source = "Made in CIFAR-C's style, so not comparable with its leaderboard."
    if evidence.study.evaluation.official_corruptions:
        source = "Read from the official files."
    about = f"On {images:,} test images, as means over seeds. {source}"
    best = max(grids, key=lambda label: grids[label].to_numpy().mean())
    gaps = {
        f"{short(best)} minus {short(label)}": grids[best] - grid
        for label, grid in grids.items()
        if label != best
    }
    if gaps:
        caption = f"Green where {best} is ahead, purple where it is behind. {about}"
        yield Plot("corruptions", caption, heat_maps(gaps, "Top-1 gap (points)"))
    table = pd.DataFrame({label: grid.mean(axis=1) for label, grid in grids.items()})
    table.loc["mean"] = table.mean()
    table = table.add_suffix(" (%)")
    formats = dict.fromkeys(table, ".2f")
    caption = f"Top-1, averaged over the five severities. {about}"
    yield Table("corruptions", caption, table.rename_axis("Family").reset_index(), formats)


def adaptation(findings: Findings) -> Iterator[Block]:
    evidence, rows = findings.evidence, []
    if not (gains := robustness.adaptation_gains(evidence)):
        yield Prose("No model of this study has re-estimated BatchNorm statistics.")
        return
    for gain in gains:
        text = (
            f"{evidence.label(gain.arch)} has {gain.adapted:.2%} under noise with statistics from "
            f"noisy images. Its gain over the control is {POINTS.gap(gain.over_control)}."
        )
        if gain.rival and gain.over_rival:
            rival = evidence.label(gain.rival)
            text += f" Its lead over {rival} as trained is {POINTS.gap(gain.over_rival)}."
        yield Prose(text)
    variants = {"base": "as trained", "bn-control": "clean (control)", "bn-adapted": "noisy"}
    for arch in evidence.archs:
        for variant, name in variants.items():
            if evidence.has(arch, variant):
                means = (
                    evidence.scores(arch, "correct", c, "test", variant) for c in ("clean", "noise")
                )
                rows.append([evidence.label(arch), name, *(100 * m.mean() for m in means)])
    numbers = [MEASURES["clean"].title, MEASURES["noise"].title]
    count = min(evidence.study.evaluation.adaptation_images, evidence.data.counts["train"])
    caption = (
        f"Statistics from {count:,} training images, without labels; no weight changes. Means over "
        "seeds. These intervals are outside Holm's correction, and no variant enters the score."
    )
    table = pd.DataFrame(rows, columns=["Model", "BatchNorm statistics", *numbers])
    yield Table("batchnorm", caption, table, dict.fromkeys(numbers, ".2f"))
