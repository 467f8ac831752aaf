"""Accuracy against cost, with each model named beside its marker."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from matplotlib.ticker import EngFormatter, LogLocator, NullFormatter

from cnnvit.report.figures.rows import PHONE_INCHES
from cnnvit.report.style import COLOURS, GREY, WIDTH_INCHES, Figure, short

LINES = 24  # of names that fit one above another


def shelf_map(table: pd.DataFrame, measure: str, best: Mapping[str, pd.Series]) -> Figure:
    """A panel for each cost in `best`, which tells the unbeaten. `table` is sorted, best first."""
    figure = Figure((PHONE_INCHES if len(best) == 1 else WIDTH_INCHES, 3.4), layout="constrained")
    axes, values = figure.subplots(1, len(best), sharey=True, squeeze=False)[0], table[measure]
    step = max(2, np.ptp(values)) / LINES * 1.25
    heights = np.minimum.accumulate(values + step * np.arange(len(table))) - step * np.arange(
        len(table)
    )
    for axis, (cost, unbeaten) in zip(axes, best.items(), strict=True):
        front = table[unbeaten].sort_values(cost)
        axis.step(front[cost], front[measure], where="post", color=GREY, linewidth=1)
        for (_, row), height in zip(table.iterrows(), heights, strict=True):
            chosen, early = row["Fate"] == "chosen", np.isnan(row["Low"])
            colour = COLOURS[1] if chosen else COLOURS[0]
            axis.plot(row[cost], row[measure], "o", color=colour, mfc="white" if early else colour)
            axis.annotate(
                short(row["Model"].removesuffix(" (frozen)")),
                (row[cost], row[measure]),
                (1.12 * row[cost], height),
                va="center",
                size=7.5,
                weight="bold" if chosen else None,
                in_layout=False,
            )
        low, high = table[cost].min(), table[cost].max()
        reach = max(2, high / low) ** 0.75
        axis.set(xscale="log", xlabel=cost, xlim=(low / 1.2, high * reach))
        axis.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
        axis.xaxis.set_major_formatter(EngFormatter(sep="") if low >= 1 else "{x:g}")
        axis.xaxis.set_minor_formatter(NullFormatter())
    axes[0].set(ylabel=measure, ylim=(min(heights) - step, max(values) + step))
    return figure
