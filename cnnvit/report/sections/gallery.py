"""Test images that the models get wrong. The caller supplies the pixels."""

from collections.abc import Callable, Iterator

import numpy as np

from cnnvit.analysis.findings import Findings
from cnnvit.metrics import Array
from cnnvit.report.blocks import Block, Plot
from cnnvit.report.figures.pictures import COUNT, picture_pairs
from cnnvit.report.style import short
from cnnvit.report.words import CONDITIONS

Pictures = Callable[[Array], tuple[Array, Array]]  # rows of the test set -> clean and noisy, 0-1


def failures(findings: Findings, pictures: Pictures) -> Iterator[Block]:
    """For the two models with the best clean accuracy, from each one's first seed."""
    evidence = findings.evidence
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
            caption = f"{about} Seed {evidence.study.seeds[0]}; answers are clean | noisy."
            yield Plot(name, caption, picture_pairs(*pictures(rows), titles, notes))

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
