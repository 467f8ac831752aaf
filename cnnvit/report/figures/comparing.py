"""Figures with a row for each model, group or variant, so that they grow downwards."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from cnnvit.metrics import Array
from cnnvit.report.style import GREY, legend, looks, name_rows, panels, short

ROW_INCHES = 0.26


def seed_dots(
    measures: dict[str, dict[str, Array]],
    labels: list[str],
    zero: bool = False,
    marks: Mapping[str, float] = {},
) -> Figure:
    """A panel for each measure: a marker for each run, and a black tick at their mean.

    `marks` has the place of a dotted line for some of the measures.
    """
    figure, axes = panels(len(measures), 0.55 + 1.3 * ROW_INCHES * len(labels), sharey=True)
    style = looks(labels)
    for axis, (title, by_label) in zip(axes, measures.items(), strict=True):
        for label, runs in by_label.items():
            row = labels.index(label)
            apart = (np.arange(len(runs)) - (len(runs) - 1) / 2) * 0.45 / len(runs)
            axis.plot(runs, row + apart, linestyle="none", alpha=0.85, **style[label])
            axis.vlines(np.mean(runs), row - 0.32, row + 0.32, color="black", linewidth=1.2)
        if title in marks:
            axis.axvline(marks[title], color=GREY, linestyle=":", linewidth=1.2)
        name_rows(axis, labels)
        axis.set_title(title)
        axis.margins(x=0.1)
        if zero:
            axis.set_xlim(0, 1.1 * max(map(np.max, by_label.values())))
        axis.xaxis.set_major_locator(MaxNLocator(4))
    return figure


def forest(measures: dict[str, pd.DataFrame], labels: list[str]) -> Figure:
    """Each table has a row for each rival, with gap, low, high and tie. A tie's marker is open."""
    rows = max(map(len, measures.values()))
    figure, axes = panels(len(measures), 0.7 + 0.8 * ROW_INCHES * rows, 4 if rows == 1 else 2)
    style = looks(labels)
    for axis, (title, table) in zip(axes, measures.items(), strict=True):
        axis.axvline(0, color=GREY, linewidth=1)
        for row, (rival, gap, low, high, tie) in enumerate(table.itertuples()):
            axis.hlines(row, low, high, color=style[rival]["color"])
            axis.plot(gap, row, markerfacecolor="white" if tie else None, **style[rival])
        name_rows(axis, table.index)
        axis.set_title(title, fontsize=8.5)
        axis.xaxis.set_major_locator(MaxNLocator(3 if rows == 1 else 5))
    return figure


def row_dots(tables: dict[str, pd.DataFrame], labels: list[str], unit: str) -> Figure:
    """A panel for each table, whose rows are things and whose columns are models."""
    rows = next(iter(tables.values())).index
    figure, axes = panels(len(tables), 0.7 + 0.8 * ROW_INCHES * len(rows), sharey=True)
    style = looks(labels)
    for axis, (title, table) in zip(axes, tables.items(), strict=True):
        places = np.arange(len(rows))
        axis.hlines(places, table.min(axis=1), table.max(axis=1), color="#BBBBBB", linewidth=1)
        for label in table:
            axis.plot(table[label], places, linestyle="none", **style[label])
        name_rows(axis, rows)
        axis.set(title=title, xlabel=unit)
    legend(figure, {label: {**look, "linestyle": "none"} for label, look in style.items()})
    return figure


def top_bars(tables: dict[str, pd.DataFrame], unit: str, even: float) -> Figure:
    """A panel for each model. Its table has a row for each bar, and a column for each seed."""
    rows = max(map(len, tables.values()))
    figure, axes = panels(len(tables), 0.7 + 0.75 * ROW_INCHES * rows, sharex=True)
    for axis, (label, look) in zip(axes, looks(tables).items(), strict=True):
        table = tables[label]
        axis.barh(range(len(table)), table.mean(axis=1), color=look["color"], alpha=0.75)
        axis.plot(table.to_numpy(), range(len(table)), ".", color="black", markersize=3)
        axis.axvline(even, color=GREY, linestyle=":", linewidth=1)
        name_rows(axis, table.index)
        axis.set(title=short(label), xlabel=unit)
    return figure
