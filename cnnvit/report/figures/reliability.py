"""Reliability diagrams."""

import pandas as pd
from matplotlib.figure import Figure

from cnnvit.metrics import ECE_BINS
from cnnvit.report.style import GREY, legend, looks, panels, short

DASHED = {"linestyle": "--", "markerfacecolor": "white"}
LEAST_SHARE = 0.002  # a bin of a few images would only show their luck


def reliability_diagrams(models: dict[str, dict[str, pd.DataFrame]]) -> Figure:
    """A panel for each model, from `analysis.calibration.reliability` of "clean" and "noise"."""
    height = 3.0 if len(models) < 3 else 2.1
    figure, axes = panels(len(models), height, 4, sharex=True, sharey=True)
    for axis, (label, look) in zip(axes, looks(models).items(), strict=True):
        clean, noisy = models[label]["clean"], models[label]["noise"]
        centres = (clean.index + 0.5) / ECE_BINS
        axis.bar(centres, clean["share"], 0.9 / ECE_BINS, color="#D5D5D5")
        axis.plot([0, 1], [0, 1], color=GREY, linewidth=0.8)
        for bins, line in ((clean, look), (noisy, look | DASHED)):
            filled = bins[bins["share"] >= LEAST_SHARE]
            axis.plot(filled["confidence"], filled["accuracy"], clip_on=False, **line)
        axis.set(title=short(label), xlim=(0, 1), ylim=(0, 1), xlabel="Confidence")
        axis.set_box_aspect(1)
        if axis.get_subplotspec().is_first_col():  # type: ignore[union-attr]
            axis.set_ylabel("Accuracy")
    line = {"color": GREY, "marker": "o"}
    bars = {"color": "#D5D5D5", "linewidth": 7}
    legend(figure, {"Clean": line, "Noisy": line | DASHED, "Share of clean images": bars})
    return figure
