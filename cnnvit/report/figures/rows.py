"""Figures with a row for each model, class, criterion or severity."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.ticker import MaxNLocator

from cnnvit.report.style import GREY, Figure, legend, looks, name_rows, panels, short

ROW_INCHES = 0.21
SHORT_LABEL = 8  # letters, with which four panels fit side by side
PHONE_INCHES = 4.4  # a figure of this width can be read on a phone
DOTTED: dict[str, Any] = {"color": GREY, "linestyle": ":", "linewidth": 1.2}


def answer_bars(table: pd.DataFrame, title: str, unit: str, mark: float = 0) -> Figure:
    """A bar for each row's Value, in its Colour, with a whisker from Low to High where given."""
    lines = sum(1 + name.count("\n") for name in table.index)
    height = 0.75 + 0.1 * len(table) + 0.12 * lines
    figure = Figure((PHONE_INCHES, height), layout="constrained")
    axis, rows = figure.subplots(), range(len(table))
    axis.barh(rows, table["Value"], 0.6, color=table["Colour"], alpha=0.7)
    axis.hlines(rows, table["Low"], table["High"], color="black", linewidth=1.5)
    axis.axvline(mark, **DOTTED)
    name_rows(axis, rows)
    axis.set_yticklabels(table.index)
    axis.set_xlabel(unit)
    axis.xaxis.set_major_locator(MaxNLocator(5))
    figure.suptitle(title, size=9.5, weight="bold")
    return figure


def seed_dots(
    tables: Mapping[str, pd.DataFrame], zero: bool = False, marks: Mapping[str, float] = {}
) -> Figure:
    """A panel for each table of seeds by models: a marker for each run, and a tick at their mean.

    `marks` has the place of a dotted line for some of the panels.
    """
    labels = list(next(iter(tables.values())))
    figure, axes = panels(len(tables), 0.55 + 1.6 * ROW_INCHES * len(labels), sharey=True)
    for axis, (title, table) in zip(axes, tables.items(), strict=True):
        apart = (np.arange(len(table)) - (len(table) - 1) / 2) * 0.45 / len(table)
        for row, (label, look) in enumerate(looks(labels).items()):
            axis.plot(table[label], row + apart, linestyle="none", alpha=0.85, **look)
            axis.vlines(table[label].mean(), row - 0.32, row + 0.32, color="black", linewidth=1.2)
        if title in marks:
            axis.axvline(marks[title], **DOTTED)
        name_rows(axis, labels)
        axis.set_title(title)
        axis.margins(x=0.1)
        if zero:
            axis.set_xlim(0, 1.1 * table.max(axis=None))
        axis.xaxis.set_major_locator(MaxNLocator(4))
    return figure


def forest(differences: pd.DataFrame, labels: list[str]) -> Figure:
    """A panel for each measure in a table of differences. A tie's marker is open."""
    measures, style = differences.groupby(["Measure", "Leader"], sort=False), looks(labels)
    rows = measures.size().max()
    narrow = rows == 1 and max(map(len, labels)) <= SHORT_LABEL
    figure, axes = panels(len(measures), 0.7 + ROW_INCHES * rows, 4 if narrow else 2)
    for axis, ((measure, leader), table) in zip(axes, measures, strict=True):
        axis.axvline(0, color=GREY, linewidth=1)
        for row, gap in enumerate(table.itertuples()):
            axis.hlines(row, gap.Low, gap.High, color=style[gap.Rival]["color"])
            face = "white" if gap.Verdict == "tie" else None
            axis.plot(gap.Gap, row, markerfacecolor=face, **style[gap.Rival])
        name_rows(axis, table["Rival"])
        axis.set_title(f"{measure}\n{short(leader)} minus", fontsize=8.5)
        axis.xaxis.set_major_locator(MaxNLocator(3 if narrow else 4))
    return figure


def row_dots(
    tables: Mapping[str, pd.DataFrame], labels: Sequence[str], unit: str, zero: bool = False
) -> Figure:
    """A panel for each table, whose rows are things and whose columns are models."""
    rows, style = next(iter(tables.values())).index, looks(labels)
    figure, axes = panels(len(tables), 0.7 + ROW_INCHES * len(rows), sharey=True)
    for axis, (title, table) in zip(axes, tables.items(), strict=True):
        places = np.arange(len(rows))
        axis.hlines(places, table.min(axis=1), table.max(axis=1), color="#BBBBBB", linewidth=1)
        for label in table:
            axis.plot(table[label], places, linestyle="none", **style[label])
        name_rows(axis, rows)
        axis.set(title=title, xlabel=unit, xlim=(0 if zero else None, None))
    legend(figure, style, linestyle="none")
    return figure


def top_bars(tables: dict[str, pd.DataFrame], unit: str, even: float) -> Figure:
    """A panel for each model. Its table has a row for each bar, and a column for each seed."""
    rows = max(map(len, tables.values()))
    figure, axes = panels(len(tables), 0.7 + ROW_INCHES * rows, sharex=True)
    for axis, (label, look) in zip(axes, looks(tables).items(), strict=True):
        table = tables[label]
        axis.barh(range(len(table)), table.mean(axis=1), color=look["color"], alpha=0.75)
        axis.plot(table.to_numpy(), range(len(table)), ".", color="black", markersize=3)
        axis.axvline(even, **DOTTED)
        name_rows(axis, table.index)
        axis.set(title=short(label), xlabel=unit)
    return figure


def stacked_bars(parts: pd.DataFrame) -> Figure:
    """A bar for each model, of its score's parts."""
    figure, (axis,) = panels(1, 0.4 + 1.6 * ROW_INCHES * len(parts))
    shades = colormaps["cividis"](np.linspace(0.1, 0.9, len(parts.columns)))
    starts, keys = parts.cumsum(axis=1) - parts, {}
    for criterion, shade in zip(parts, shades, strict=True):
        bars = axis.barh(range(len(parts)), parts[criterion], 0.6, starts[criterion], color=shade)
        keys[criterion] = {"color": shade}
    axis.bar_label(bars, [f"{score:.4f}" for score in parts.sum(axis=1)], padding=3)
    axis.set(xlabel="Score", xlim=(0, 1.1 * parts.sum(axis=1).max() or 1))
    name_rows(axis, parts.index)
    legend(figure, keys, linewidth=7)
    return figure


def heat_maps(tables: dict[str, pd.DataFrame], unit: str) -> Figure:
    """A panel for each table of differences (families down, severities across), on one scale."""
    figure, axes = panels(len(tables), 1.85, columns=1)
    reach = max(1e-9, *(np.abs(table.to_numpy()).max() for table in tables.values()))
    # Purple and green, which stand for no model.
    norm, colours = Normalize(-reach, reach), "PRGn"
    for axis, (title, table) in zip(axes, tables.items(), strict=True):
        cells = table.to_numpy().T
        axis.pcolormesh(cells, cmap=colours, norm=norm, edgecolors="white", linewidth=0.5)
        for (row, column), value in np.ndenumerate(cells):
            text = f"{value:+z.1f}".replace("-", "−")
            ink = "white" if abs(value) > 0.6 * reach else "black"
            centred: dict[str, Any] = {
                "ha": "center",
                "va": "center",
                "size": 7,
                "in_layout": False,
            }
            axis.text(column + 0.5, row + 0.5, text, color=ink, **centred)
        names = [name.removesuffix("_compression").replace("_", "\n") for name in table.index]
        axis.set_xticks(np.arange(len(names)) + 0.5, names, size=6.5)
        axis.set_yticks(np.arange(len(cells)) + 0.5, list(map(str, table.columns)))
        axis.set(title=title, ylabel="Severity", ylim=(len(cells), 0))
        axis.tick_params(length=0)
        axis.grid(False)
        axis.spines[:].set_visible(False)
    scale = ScalarMappable(norm, colours)
    figure.colorbar(scale, ax=axes[:1], label=unit, pad=0.01, aspect=14).outline.set_visible(False)
    return figure
