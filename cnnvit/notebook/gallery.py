"""Joins a report to the cached test images, where this machine has them."""

from collections.abc import Iterator

from cnnvit.analysis.findings import Findings
from cnnvit.data.corruptions import add_noise
from cnnvit.data.dataset import is_cached, open_dataset
from cnnvit.metrics import Array
from cnnvit.report.blocks import Block, Prose
from cnnvit.report.sections.gallery import failures


def gallery(findings: Findings) -> Iterator[Block]:
    study, dataset = findings.evidence.study, findings.evidence.dataset
    if not is_cached(dataset.digest, study.recipe):
        yield Prose(f"The images of {dataset.name} are not on this machine, so none is shown.")
        return
    today = open_dataset(dataset.digest, study.recipe)
    if today.split_digest != findings.evidence.data.split_digest:
        yield Prose("These runs held out other images than today's split does, so none is shown.")
        return
    test = today.splits["test"]

    def pictures(rows: Array) -> tuple[Array, Array]:
        clean = test[rows].images
        return clean / 255, add_noise(clean, study.evaluation.noise_sigma)

    yield from failures(findings, pictures)
