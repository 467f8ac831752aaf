"""Figures with one quantity across and another up."""

from collections.abc import Mapping
from itertools import cycle
from typing import Any, TypeAlias

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter, LogLocator, MaxNLocator, NullFormatter

from cnnvit.analysis.selection import pareto
from cnnvit.metrics import ECE_BINS
from cnnvit.report.style import GREY, Figure, legend, looks, panels, short

Lines: TypeAlias = pd.DataFrame | Mapping[str, pd.Series]  # by label, each indexed by x
CURVES = {
    "train_loss": ("Training loss", 1),
    "val_loss": ("Validation loss", 1),
    "val_top1": ("Validation top-1 (%)", 100),
}
DASHES = ("-", "--", ":", "-.")
LEAST_SHARE = 0.002  # a bin of a few images would only show their luck


def lines(
    tables: Mapping[str, Lines],
    labels: list[str],
    names: tuple[str, str],
    marks: Mapping[str, list[float]] = {},
    bands: Mapping[str, tuple[Lines, Lines]] = {},
    logarithmic: bool = False,
) -> Figure:
    """A panel for each table, with a line for each model.

    By a panel's title, `marks` has dotted verticals, and `bands` the edges of shading.
    """
    figure, axes = panels(len(tables), 2.9 if len(tables) < 3 else 2.1, sharex=True)
    style = looks(labels)
    for axis, (title, table) in zip(axes, tables.items(), strict=True):
        for place, label in enumerate(table):
            line, look = table[label], style[label]
            every = max(1, len(line) // 8)
            axis.plot(line, markevery=(place % every, every), **look)
            if title in bands:
                low, high = (edge[label] for edge in bands[title])
                axis.fill_between(line.index, low, high, color=look["color"], alpha=0.15)
        for x in marks.get(title, ()):
            axis.axvline(x, color=GREY, linestyle=":", linewidth=1.2)
        axis.set(title=title, xlabel=names[0])
        if logarithmic:
            _logarithmic(axis)
    _name_first_column(axes, names[1])
    drawn = {label for table in tables.values() for label in table}
    legend(figure, {label: look for label, look in style.items() if label in drawn})
    return figure


def learning_curves(
    histories: dict[str, list[tuple[pd.DataFrame, int]]], names: list[str]
) -> Figure:
    """A line for each run, given with the epoch whose weights were kept, which gets a marker."""
    figure, axes = panels(len(CURVES), 2.4)
    style = {label: look for label, look in looks(names).items() if label in histories}
    for axis, (column, (title, scale)) in zip(axes, CURVES.items(), strict=True):
        for label, runs in histories.items():
            for run, kept in runs:
                line = {"linewidth": 1, "alpha": 0.8, "markevery": [kept - 1], **style[label]}
                axis.plot(run["epoch"], scale * run[column], **line)
        axis.set(title=title, xlabel="Epoch")
        axis.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
    legend(figure, style)
    return figure


def frontiers(tables: Mapping[str, pd.DataFrame]) -> Figure:
    """A panel for each table of models: a cost and an accuracy. A line joins the unbeaten."""
    figure, axes = panels(len(tables), 2.6)
    for axis, (title, table) in zip(axes, tables.items(), strict=True):
        cost, accuracy = (table[column] for column in table)
        front, style = cost[pareto(table * [-1, 1])].sort_values(), looks(table.index)
        axis.step(front, accuracy[front.index], where="post", color=GREY, linewidth=1)
        for label, look in style.items():
            axis.plot(cost[label], accuracy[label], markersize=7, **look)
        axis.set(title=short(title), xlabel=cost.name, xlim=(0, 1.15 * cost.max()))
        axis.margins(y=0.15)
    _name_first_column(axes, accuracy.name)
    legend(figure, style, linestyle="none")
    return figure


def against_cost(curves: dict[tuple[str, str], pd.DataFrame], costs: list[str]) -> Figure:
    """A panel for each cost. Each study and model has those columns, `top1` and `test`."""
    figure, axes = panels(len(costs), 3.0, sharey=True)
    style = looks(dict.fromkeys(label for _, label in curves))
    dashes = dict(zip(dict.fromkeys(study for study, _ in curves), cycle(DASHES)))
    for axis, cost in zip(axes, costs, strict=True):
        for (study, label), curve in curves.items():
            axis.plot(curve[cost], curve["top1"], dashes[study], color=style[label]["color"])
            axis.plot(*curve[[cost, "test"]].iloc[-1], markersize=7, **style[label])
        axis.set_xlabel(cost)
        _logarithmic(axis)
    _name_first_column(axes, "Clean top-1 (%)")
    keys = {label: {**look, "linestyle": "none"} for label, look in style.items()}
    legend(figure, keys | {name: {"color": GREY, "linestyle": d} for name, d in dashes.items()})
    return figure


def reliability_diagrams(models: dict[str, list[pd.DataFrame]]) -> Figure:
    """A panel for each model, from `analysis.calibration.reliability` of clean and noisy images."""
    height = 3.0 if len(models) < 3 else 2.1
    figure, axes = panels(len(models), height, 4, sharex=True, sharey=True)
    dashed: dict[str, Any] = {"linestyle": "--", "markerfacecolor": "white"}
    for axis, (label, look) in zip(axes, looks(models).items(), strict=True):
        clean, noisy = models[label]
        axis.bar((clean.index + 0.5) / ECE_BINS, clean["share"], 0.9 / ECE_BINS, color="#D5D5D5")
        axis.plot([0, 1], [0, 1], color=GREY, linewidth=0.8)
        for bins, line in ((clean, look), (noisy, look | dashed)):
            filled = bins[bins["share"] >= LEAST_SHARE]
            axis.plot(filled["confidence"], filled["accuracy"], clip_on=False, **line)
        axis.set(title=short(label), xlim=(0, 1), ylim=(0, 1), xlabel="Confidence", box_aspect=1)
    _name_first_column(axes, "Accuracy")
    line, bars = {"color": GREY, "marker": "o"}, {"color": "#D5D5D5", "linewidth": 7}
    legend(figure, {"Clean": line, "Noisy": line | dashed, "Share of clean images": bars})
    return figure


def _name_first_column(axes: list[Axes], name: str) -> None:
    for axis in axes:
        if axis.get_subplotspec().is_first_col():  # type: ignore[union-attr]
            axis.set_ylabel(name)


def _logarithmic(axis: Axes) -> None:
    """Plain numbers such as 300k, because the theme typesets no powers."""
    axis.set_xscale("log")
    axis.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
    thousands = EngFormatter(sep="")
    axis.xaxis.set_major_formatter(lambda x, _: thousands(x) if x >= 1 else f"{x:g}")
    axis.xaxis.set_minor_formatter(NullFormatter())
