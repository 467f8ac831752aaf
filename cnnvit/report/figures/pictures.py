"""Test images, clean beside noisy."""

import numpy as np
from matplotlib.figure import Figure

from cnnvit.metrics import Array
from cnnvit.report.style import panels

COUNT = 8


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
