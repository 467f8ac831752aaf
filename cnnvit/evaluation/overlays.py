"""Heat maps of a finished run's answers to its test images, for its report."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from PIL import Image

from cnnvit.evaluation.scorer import open_own_split, open_scorer
from cnnvit.heatmaps import heatmap, overlay
from cnnvit.metrics import Array
from cnnvit.records.run import RunFolder
from cnnvit.study.identity import Job
from cnnvit.training.device import choose_machine

GRID = 4  # 26 passes an image. An export's finer maps would make a report wait three times as long.


def overlays(
    job: Job, run: RunFolder, places: Sequence[int], answers: Sequence[int]
) -> list[Array]:
    """The test images at these places as uint8, each glowing where its answer's evidence is."""
    machine = choose_machine("auto")
    scorer = replace(open_scorer(job, run, machine), machine=machine)  # in the faster precision

    def logits(batch: Array) -> Array:
        return scorer.logits(batch.transpose(0, 2, 3, 1))

    drawn = []
    for image, answer in zip(open_own_split(job, run)["test"][places].images, answers, strict=True):
        evidence = heatmap(logits, image.transpose(2, 0, 1) / np.float32(255), answer, GRID)
        drawn.append(np.asarray(overlay(Image.fromarray(image), evidence)))
    return drawn
