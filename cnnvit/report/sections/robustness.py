"""Accuracy under noise and corruptions, what BatchNorm has to do with it, and where mistakes go."""

from collections.abc import Iterator
from functools import partial

import pandas as pd

from cnnvit.analysis import robustness
from cnnvit.analysis.comparisons import MEASURES
from cnnvit.analysis.findings import Findings
from cnnvit.report.blocks import Block, Plot, Prose, Table
from cnnvit.report.figures.curves import lines
from cnnvit.report.figures.rows import heat_maps, row_dots, top_bars
from cnnvit.report.style import short
from cnnvit.report.words import CLEAN, CONDITIONS, NOISY, listing, side_by_side
from cnnvit.study.stages import family_condition, sigma_condition

POINTS = MEASURES["noise"]
NEAR_GUESSING = 2  # points, within which a lead means nothing
BARS, NAMED, PAIRS = 8, 3, 5
STATISTICS = {"base": "as trained", "bn-control": "clean (control)", "bn-adapted": "noisy"}


def _falling(values: pd.Series) -> pd.Index:
    """Rounded first, so that equal counts keep their order on any machine."""
    return values.round(9).sort_values(ascending=False, kind="stable").index


def noise_sweep(findings: Findings) -> Iterator[Block]:
    evidence = findings.evidence
    if not (sigmas := sorted(evidence.study.evaluation.sweep)):
        return
    runs = 100 * pd.concat({s: findings.by_seed("top1", sigma_condition(s)) for s in sigmas})
    by_sigma = runs.groupby(level=0)
    means = by_sigma.mean().round(10)  # so that equal counts give equal means
    above = means.max(axis=1) > 100 * findings.chance + NEAR_GUESSING
    telling = means[above] if above.any() else means
    crossings = robustness.crossings(telling)
    for sigma, before, after in crossings:
        yield Prose(f"The lead passes from {before} to {after} near σ = {sigma:.3f}.")
    if not crossings and len(evidence.archs) > 1:
        span = f"from σ = {telling.index[0]:g} to {telling.index[-1]:g}"
        yield Prose(f"No model passes {telling.mean().idxmax()} {span}.")
    caption = (
        f"On {len(evidence.labels['test', sigma_condition(sigmas[0])]):,} test images. Bands span "
        "the seeds, and a dotted line marks a crossing of the means; where the bands overlap, its "
        "place is uncertain."
    )
    names = "Noise σ, on a 0–1 scale", "Top-1 (%)"
    marks, bands = {"": [sigma for sigma, *_ in crossings]}, {"": (by_sigma.min(), by_sigma.max())}
    yield Plot(
        "noise-sweep", caption, lambda: lines({"": means}, evidence.names, names, marks, bands)
    )
    yield Table("noise-sweep", "Mean top-1 (%).", means.T.rename(columns="σ {:g}".format))


def corruptions(findings: Findings) -> Iterator[Block]:
    evidence = findings.evidence
    if not (families := evidence.families()):
        return
    grids = {
        evidence.label(a): 100 * robustness.corruption_grid(evidence, a) for a in evidence.archs
    }
    images = len(evidence.labels["test", family_condition(families[0], 1)])
    source = "Made in CIFAR-C's style, so not comparable with its leaderboard."
    if evidence.study.evaluation.official_corruptions:
        source = "Read from the official files."
    about = f"On {images:,} test images, as means over seeds. {source}"
    table = pd.DataFrame({label: grid.mean(axis=1) for label, grid in grids.items()})
    best = table.mean().idxmax()
    gaps = {f"{short(best)} minus {short(k)}": grids[best] - grids[k] for k in grids if k != best}
    if gaps:
        caption = f"Green where {best} is ahead, purple where it is behind. {about}"
        yield Plot("corruptions", caption, lambda: heat_maps(gaps, "Top-1 gap (points)"))
    table.loc["mean"] = table.mean()
    caption = f"Top-1, averaged over the five severities. {about}"
    yield Table("corruptions", caption, table.add_suffix(" (%)").rename_axis("Family"))


def adaptation(findings: Findings) -> Iterator[Block]:
    evidence = findings.evidence
    if not (gains := robustness.adaptation_gains(evidence)):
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
    rows = [
        {"Model": evidence.label(arch), "BatchNorm statistics": name}
        | {
            title: 100 * evidence.scores(arch, condition=condition, variant=variant).mean()
            for title, condition in ((CLEAN, "clean"), (NOISY, "noise"))
        }
        for arch in evidence.archs
        for variant, name in STATISTICS.items()
        if evidence.has(arch, variant)
    ]
    count = min(evidence.study.evaluation.adaptation_images, evidence.data.counts["train"])
    caption = (
        f"Statistics from {count:,} training images, without labels; no weight changes. Means over "
        "seeds. These intervals are outside Holm's correction, and no variant enters the score."
    )
    over_control = {
        (evidence.label(gain.arch), "noisy"): POINTS.columns(
            gain.over_control, "Gain over the control"
        )
        for gain in gains
    }
    table = pd.DataFrame(rows).join(
        pd.DataFrame(over_control).T, on=["Model", "BatchNorm statistics"]
    )
    yield Table("batchnorm", caption, table)


def collapse(findings: Findings) -> Iterator[Block]:
    evidence, tables = findings.evidence, {}
    named = min(NAMED, max(1, evidence.dataset.classes // 3))
    gets = "they get" if named > 1 else "it gets"
    for arch, label in evidence.study.labels.items():
        clean, noisy = (
            pd.DataFrame(100 * robustness.prediction_shares(evidence, arch, condition).T)
            for condition in CONDITIONS
        )
        top = _falling(noisy.mean(axis=1))[:BARS]
        tables[label] = noisy.loc[top].rename(index=evidence.data.classes.__getitem__)
        under_noise, without = (t.loc[top[:named]].sum().mean() for t in (noisy, clean))
        yield Prose(
            f"Under noise, {label} gives {under_noise:.1f}% of its answers to "
            f"{listing(tables[label].index[:named])}. On clean images {gets} {without:.1f}%.",
            "item",
        )
    caption = (
        "The commonest answers on noisy test images: bars are means, and dots are seeds. The "
        "dotted line is an even share."
    )
    even = 100 / evidence.dataset.classes
    yield Plot("collapse", caption, lambda: top_bars(tables, "Share of answers (%)", even))


def coarse_groups(findings: Findings) -> Iterator[Block]:
    evidence = findings.evidence
    if not evidence.data.groups:
        return
    tables = {
        title: 100 * evidence.by_model(partial(robustness.group_accuracy, evidence, condition))
        for condition, title in CONDITIONS.items()
    }
    order = _falling(tables["Clean"].mean(axis=1))
    tables = {title: table.loc[order].rename_axis("Group") for title, table in tables.items()}
    caption = "Top-1 (%) of the fine class, among each group's test images; means over seeds."
    yield Plot("groups", caption, lambda: row_dots(tables, evidence.names, "Top-1 (%)"))
    yield Table("groups", caption, side_by_side(tables), ".1f")


def confusions(findings: Findings) -> Iterator[Block]:
    evidence, names = findings.evidence, findings.evidence.data.classes
    rows = [
        (title, evidence.label(arch), names[pair.label], names[pair.prediction], 100 * pair.share)
        for condition, title in CONDITIONS.items()
        for arch in evidence.archs
        for pair in robustness.confused_pairs(evidence, arch, condition, PAIRS).itertuples()
    ]
    header = ["Images", "Model", "Class", "Taken for", "Share of the class (%)"]
    caption = "The wrong answers that take most of a class's test images, over all seeds."
    yield Table("confusions", caption, pd.DataFrame(rows, columns=header), ".1f")
