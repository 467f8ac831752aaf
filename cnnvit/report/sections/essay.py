"""The sentences of essay.ipynb that hold a number."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from cnnvit.analysis import robustness
from cnnvit.analysis.claims import TIMED, checks
from cnnvit.analysis.findings import Findings
from cnnvit.analysis.story import CNN, PAIR, VIT, lead, untrue
from cnnvit.errors import Refusal, counted
from cnnvit.records.timings import setting
from cnnvit.report.blocks import Block, Plot, Prose, Table
from cnnvit.report.sections import deployment, mistakes
from cnnvit.report.sections.robustness import noise_sweep
from cnnvit.report.verdict import in_short
from cnnvit.report.words import MEASURES, RUNTIMES, listing
from cnnvit.study.schema import Claim

POINTS = MEASURES["clean"]


def _pictures(blocks: Iterator[Block]) -> Iterator[Block]:
    return (block for block in blocks if isinstance(block, Plot))


def question(findings: Findings) -> Iterator[Block]:
    evidence, study = findings.evidence, findings.evidence.study
    if reasons := untrue(findings):
        raise Refusal(
            f"The essay says that {listing(reasons)}. That is not so in {study.name}: "
            "read its report instead."
        )
    cnn, vit = (evidence.records[arch][0].completion for arch in PAIR)
    yield Prose(
        f"Our CNN has {cnn.params:,} parameters and needs {cnn.macs / 1e6:.1f} million "
        f"multiply-accumulates for an image. The ViT has {vit.params:,} and needs "
        f"{vit.macs / 1e6:.1f} million. Each learned {len(evidence.data.classes)} classes from "
        f"{evidence.data.counts['train']:,} images for {counted(study.recipe.epochs, 'epoch')}, "
        f"under one recipe, and did so with {counted(len(study.seeds), 'seed')}. Then each met "
        f"{evidence.data.counts['test']:,} images that it had never seen."
    )
    if study.note:
        yield Prose(study.note, "note")


def answer(findings: Findings) -> Iterator[Block]:
    evidence, study = findings.evidence, findings.evidence.study
    clean, noisy = (
        {arch: evidence.scores(arch, condition=condition).mean() for arch in PAIR}
        for condition in ("clean", "noise")
    )
    yield Prose(
        f"On clean images the CNN is right {clean[CNN]:.1%} of the time and the ViT "
        f"{clean[VIT]:.1%}, a lead of {POINTS.gap(lead(findings, 'clean', CNN, VIT))}. With noise "
        f"of σ = {study.evaluation.noise_sigma:g} the CNN falls to {noisy[CNN]:.1%} and the ViT to "
        f"{noisy[VIT]:.1%}, which puts the ViT ahead by "
        f"{POINTS.gap(lead(findings, 'noise', VIT, CNN))}.",
        "answer",
    )
    for sigma, _, after in robustness.crossings(robustness.sweep(evidence))[:1]:
        yield Prose(
            f"The {'CNN' if after == CNN else 'ViT'} takes the lead near σ = {sigma:.3f}, which is "
            f"{255 * sigma:.0f} of a pixel's 255 levels."
        )
    yield from _pictures(noise_sweep(findings))
    if study.published:
        yield from _published(findings, study.published.claims)


def _published(findings: Findings, claims: tuple[Claim, ...]) -> Iterator[Block]:
    """Latency and the score are left to `runtime`, which introduces them."""
    untimed = tuple(c for c in claims if c.models[1:] and c.measure not in (*TIMED, "other_parts"))
    names: dict[str, list[str]] = {}
    for check in checks(findings, untimed):
        names.setdefault(check.verdict, []).append(MEASURES[check.claim.measure].name)
    if names:
        told = " ".join(f"{verdict.capitalize()}: {listing(n)}." for verdict, n in names.items())
        yield Prose(
            "This study repeats a published one. The report sets each published difference "
            f"between the two beside ours, with a likely cause where they part. {told}"
        )


def collapse(findings: Findings) -> Iterator[Block]:
    evidence = findings.evidence
    lost, top = {}, {}
    for arch in PAIR:
        lost[arch] = (robustness.class_accuracy(evidence, arch, "noise") == 0).sum(axis=1).mean()
        top[arch] = robustness.prediction_shares(evidence, arch, "noise").max(axis=1).mean()
    yield Prose(
        f"Under noise, an average run of the CNN never gets {lost[CNN]:.0f} of the "
        f"{evidence.dataset.classes} classes right, and gives {top[CNN]:.0%} of all its answers to "
        f"one class. For the ViT, it is {lost[VIT]:.0f} classes and {top[VIT]:.0%}."
    )
    yield from _pictures(mistakes.collapse(findings))


def batch_norm(findings: Findings) -> Iterator[Block]:
    evidence, (gain,) = findings.evidence, robustness.adaptation_gains(findings.evidence)
    clean, noisy = (evidence.scores(CNN, condition=c).mean() for c in ("clean", "noise"))
    control = evidence.scores(CNN, condition="noise", variant="bn-control").mean()
    rival = evidence.scores(VIT, condition="noise").mean()
    yield Prose(
        f"The control has {control:.1%} under noise, where the CNN as trained has {noisy:.1%}. "
        f"With noisy statistics it has {gain.adapted:.1%}, a gain over the control of "
        f"{POINTS.gap(gain.over_control)}. That wins back "
        f"{(gain.adapted - noisy) / (clean - noisy):.0%} of what the noise cost, and "
        f"{'passes' if gain.overtakes else 'does not clearly pass'} the ViT's {rival:.1%}. On "
        f"clean images the same statistics give "
        f"{evidence.scores(CNN, variant='bn-adapted').mean():.1%}, against {clean:.1%} before."
    )


def other_faults(findings: Findings) -> Iterator[Block]:
    evidence = findings.evidence
    cnn, vit = (robustness.corruption_grid(evidence, arch).mean(axis=1) for arch in PAIR)
    behind = [family.replace("_", " ") for family in cnn.index[(cnn - vit).round(9) < 0]]
    yield Prose(
        f"Over {len(cnn)} kinds of corruption the CNN averages {cnn.mean():.1%} and the ViT "
        f"{vit.mean():.1%}, a difference of {POINTS.gap(lead(findings, 'corruption', CNN, VIT))}. "
        f"The ViT has the higher mean in {len(behind)} of them"
        + (f": {listing(behind)}." if behind else ".")
    )


def runtime(findings: Findings) -> Iterator[Block]:
    rows = []
    for timing in map(setting, deployment.occasions(findings)):
        under = findings.under(timing.runtime, str(timing.hardware))
        parts, timed = under.choice.components, under.evidence
        if len(parts) == 2:
            gaps = parts.loc[CNN] - parts.loc[VIT]
            rows.append(
                [
                    *(str(timing.hardware), RUNTIMES[timing.runtime]),
                    timed.latency_ms(VIT).mean() / timed.latency_ms(CNN).mean(),
                    *(gaps.sum(), gaps.get("latency", np.nan)),
                    in_short(under),
                ]
            )
    figures = {"ViT's latency ÷ CNN's": ".2f", "CNN's margin": "+z.4f", "From latency": "+z.4f"}
    table = pd.DataFrame(rows, columns=["Hardware", "Runtime", *figures, "Choice"])
    ratio, margin, part = (table[column] for column in figures)
    yield Prose(
        f"Across {counted(len(table), 'timing')} of the same networks, the ViT takes from "
        f"{ratio.min():.1f} to {ratio.max():.1f} times as long as the CNN. The CNN's margin moves "
        f"with it, from {margin.min():.4f} to {margin.max():.4f}. Without latency it would lie "
        f"between {(margin - part).min():.4f} and {(margin - part).max():.4f}.".replace("-", "−")
    )
    if published := findings.evidence.study.published:
        for claim in published.claims:
            if (claim.measure, claim.models) == ("latency_ratio", (VIT, CNN)) and claim.figure:
                yield Prose(
                    f"In the publication ({published.setting}) the ViT took about "
                    f"{np.mean(claim.figure):.1f} times as long."
                )
    caption = "Batch 1, as means over seeds. Each runtime is scored with its own accuracy."
    yield Table("essay-runtimes", caption, table, figures)
