"""Learning curves."""

import pandas as pd
from matplotlib.ticker import MaxNLocator

from cnnvit.report.style import Figure, legend, looks, panels

CURVES = {
    "train_loss": ("Training loss", 1),
    "val_loss": ("Validation loss", 1),
    "val_top1": ("Validation top-1 (%)", 100),
}


def learning_curves(histories: dict[str, list[tuple[pd.DataFrame, int]]]) -> Figure:
    """A line for each run, given with the epoch whose weights were kept, which gets a marker."""
    figure, axes = panels(len(CURVES), 2.4)
    style = looks(histories)
    for axis, (column, (title, scale)) in zip(axes, CURVES.items(), strict=True):
        for label, runs in histories.items():
            for run, kept in runs:
                line = {"linewidth": 1, "alpha": 0.8, "markevery": [kept - 1], **style[label]}
                axis.plot(run["epoch"], scale * run[column], **line)
        axis.set(title=title, xlabel="Epoch")
        axis.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
    legend(figure, style)
    return figure
