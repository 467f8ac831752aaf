"""Test images that the models get wrong, where this machine has them."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from cnnvit.analysis.findings import Findings
from cnnvit.errors import Refusal
from cnnvit.metrics import Array
from cnnvit.report.blocks import Block, Plot, Prose
from cnnvit.report.figures.pictures import captioned
from cnnvit.report.sections.mistakes import held_images, is_own, mistakes
from cnnvit.report.style import short
from cnnvit.report.words import CONDITIONS

COUNT = 8


def failures(findings: Findings) -> Iterator[Block]:
    """For the two models with the best clean accuracy, from each one's first seed."""
    evidence, study = findings.evidence, findings.evidence.study
    try:
        images = held_images(evidence)
    except Refusal as absent:
        yield Prose(str(absent))
        return
    from cnnvit.data.corruptions import add_noise  # only this section waits for the data's code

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
            clean = images[rows].images
            gap = np.ones((len(rows), clean.shape[1], max(1, clean.shape[1] // 16), 3))
            noisy = add_noise(clean, study.evaluation.noise_sigma)
            pairs = np.concatenate([clean / 255, gap, noisy], axis=2)
            yield Plot(name, caption, partial(captioned, pairs, titles, notes, COUNT // 2))

    if len(evidence.labels["test", "noise"]) < len(labels):  # most have no noisy twin
        archs = []
    paired = len(archs) > 1
    if is_own(evidence):
        yield from mistakes(findings)
    for place, arch in enumerate([] if is_own(evidence) else archs, 1):
        own = runs[arch, "clean"]
        about = f"{evidence.label(arch)}'s most confident mistakes on clean images."
        yield from plot(f"gallery-confident-{place}", about, ~own["correct"], own["confidence"])
    for place, (right, wrong) in enumerate((archs, archs[::-1]) if paired else (), 1):
        for condition, title in CONDITIONS.items():
            first, second = runs[right, condition], runs[wrong, condition]
            about = (
                f"{title} images that {evidence.label(right)} gets right and "
                f"{evidence.label(wrong)} wrong, most confidently wrong first."
            )
            among = first["correct"] & ~second["correct"]
            yield from plot(f"gallery-{condition}-{place}", about, among, second["confidence"])
