"""Accuracy against cost, with the models named down the right-hand side."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from matplotlib.ticker import EngFormatter, LogLocator, NullFormatter

from cnnvit.report.figures.rows import PHONE_INCHES
from cnnvit.report.style import COLOURS, GREY, WIDTH_INCHES, Figure, short

LINES = 18  # of names that fit one above another
LEADER = {"color": "#BBBBBB", "linewidth": 0.6}


def shelf_map(table: pd.DataFrame, measure: str, best: Mapping[str, pd.Series]) -> Figure:
    """A panel for each cost in `best`, which tells the unbeaten. `table` is sorted, best first."""
    figure = Figure((PHONE_INCHES if len(best) == 1 else WIDTH_INCHES, 3.2), layout="constrained")
    axes, values = figure.subplots(1, len(best), sharey=True, squeeze=False)[0], table[measure]
    chosen, step = table["Fate"] == "chosen", max(2, np.ptp(values)) / LINES
    colours = np.where(chosen, COLOURS[1], COLOURS[0])
    faces = np.where(table["Low"].isna(), "white", colours)
    for axis, (cost, unbeaten) in zip(axes, best.items(), strict=True):
        front, low, high = table[unbeaten].sort_values(cost), table[cost].min(), table[cost].max()
        axis.step(front[cost], front[measure], where="post", color=GREY, linewidth=1.2)
        axis.hlines(values, table[cost], 1.5 * high, zorder=1, **LEADER)  # type: ignore[arg-type]
        axis.scatter(table[cost], values, 26, faces, edgecolors=colours, zorder=3)
        axis.set(xscale="log", xlabel=cost, xlim=(low / 1.5, 1.5 * high))
        axis.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
        axis.xaxis.set_major_formatter(EngFormatter(sep="") if low >= 2 else "{x:g}")
        axis.xaxis.set_minor_formatter(NullFormatter())
        axis.grid(False)
    places = step * np.arange(len(table))
    heights = np.minimum.accumulate(values + places) - places  # each pushes the next one down
    for name, value, height, bold in zip(table["Model"], values, heights, chosen, strict=True):
        axes[-1].annotate(
            short(name.removesuffix(" (frozen)")),
            (1, value),
            (1.05, height),
            ("axes fraction", "data"),
            arrowprops={"arrowstyle": "-", "relpos": (0, 0.5), "shrinkB": 0, **LEADER},
            annotation_clip=False,
            va="center",
            size=8,
            weight="bold" if bold else None,
        )
    axes[0].set(ylabel=measure, ylim=(min(heights) - step, max(values) + step))
    return figure
