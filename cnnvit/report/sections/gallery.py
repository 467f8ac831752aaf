"""Test images that the models get wrong, where this machine has them."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from cnnvit.analysis.findings import Findings
from cnnvit.metrics import Array
from cnnvit.report.blocks import Block, Plot, Prose
from cnnvit.report.style import Figure, panels, short
from cnnvit.report.words import CONDITIONS

COUNT = 8


def failures(findings: Findings) -> Iterator[Block]:
    """For the two models with the best clean accuracy, from each one's first seed."""
    # No other part of a report reads images, or should wait for what does.
    from cnnvit.data.corruptions import add_noise
    from cnnvit.data.dataset import is_cached, open_dataset

    evidence, study, dataset = findings.evidence, findings.evidence.study, findings.evidence.dataset
    if not is_cached(dataset.digest, study.recipe):
        yield Prose(f"The images of {dataset.name} are not on this machine, so none is shown.")
        return
    today = open_dataset(dataset.digest, study.recipe)
    if today.split_digest != evidence.data.split_digest:
        yield Prose("These runs held out other images than today's split does, so none is shown.")
        return
    archs = sorted(evidence.archs, key=lambda arch: -evidence.scores(arch).mean())[:2]
    runs = {
        (arch, condition): evidence.records[arch][0].scores["base", "test", condition]
        for arch in archs
        for condition in CONDITIONS
    }
    names, labels = [name[:14] for name in evidence.data.classes], evidence.labels["test", "clean"]

    def plot(name: str, about: str, among: Array, confidence: Array) -> Iterator[Block]:
        rows = np.flatnonzero(among)[np.argsort(-confidence[among], kind="stable")[:COUNT]]
        notes = [
            "\n".join(
                f"{evidence.label(arch)[:12]}: "
                + " | ".join(names[runs[arch, c]["prediction"][row]] for c in CONDITIONS)
                for arch in archs
            )
            for row in rows
        ]
        if len(rows):
            titles = [short(evidence.data.classes[label]) for label in labels[rows]]
            caption = f"{about} Seed {study.seeds[0]}; answers are clean | noisy."
            clean = today["test"][rows].images
            noisy = add_noise(clean, study.evaluation.noise_sigma)
            yield Plot(name, caption, partial(picture_pairs, clean / 255, noisy, titles, notes))

    for place, arch in enumerate(archs, 1):
        own = runs[arch, "clean"]
        about = f"{evidence.label(arch)}'s most confident mistakes on clean images."
        yield from plot(f"gallery-confident-{place}", about, ~own["correct"], own["confidence"])
    for place, (right, wrong) in enumerate((archs, archs[::-1]) if len(archs) > 1 else (), 1):
        for condition, title in CONDITIONS.items():
            first, second = runs[right, condition], runs[wrong, condition]
            about = (
                f"{title} images that {evidence.label(right)} gets right and "
                f"{evidence.label(wrong)} wrong, most confidently wrong first."
            )
            among = first["correct"] & ~second["correct"]
            yield from plot(f"gallery-{condition}-{place}", about, among, second["confidence"])


def picture_pairs(clean: Array, noisy: Array, titles: list[str], notes: list[str]) -> Figure:
    """Each image (0-1) beside its noisy twin, with its class above and the answers below."""
    figure, axes = panels(max(len(titles), COUNT // 2), 1.45, COUNT // 2)
    for axis, left, right, title, note in zip(axes, clean, noisy, titles, notes, strict=False):
        gap = np.ones((len(left), max(1, len(left) // 16), 3))
        axis.imshow(np.hstack([left, gap, right]), interpolation="nearest")
        axis.set(xticks=[], yticks=[])
        axis.set_title(title, size=8.5)
        axis.set_xlabel(note, size=7)
        axis.spines[:].set_visible(False)
    for unused in axes[len(titles) :]:
        unused.set_visible(False)
    return figure
