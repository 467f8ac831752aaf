"""`cnnvit.plot`: each function draws a DataFrame on an `ax`, or on a new one, and returns that.

`colours` maps each model's label to its colour, as `report.colours` does.

>>> import pandas as pd
>>> cnnvit.plot.seeds(pd.DataFrame({"CNN": [61.2, 60.7], "ViT": [55.1, 56.0]})).figure
<Figure size 460x185 with 1 Axes>
"""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter, LogLocator, MaxNLocator, NullFormatter

from cnnvit.analysis.selection import pareto
from cnnvit.report.pictures import image_rows as image_rows, images as images
from cnnvit.report.style import (
    GREY,
    PHONE_INCHES,
    WIDTH_INCHES,
    Figure,
    Panel,
    add_legend,
    colours_of,
    keep_text,
    looks,
    short,
    theme,
)

Colours = Mapping[str, str] | None
ROW_INCHES = 0.24
CURVES = {
    "train_loss": ("Training loss", 1),
    "val_loss": ("Validation loss", 1),
    "val_top1": ("Validation top-1 (%)", 100),
}


def panels(
    count: int = 1,
    *,
    rows: float | None = None,
    columns: int = 3,
    legend: Colours = None,
    wide: bool = False,
    **shared: Any,
) -> tuple[Figure, list[Axes]]:
    """A figure of `count` panels, each high enough for `rows` names, with a legend of models."""
    columns = min(count, columns)
    lines = math.ceil(count / columns)
    height = 2.6 if rows is None else 0.7 + ROW_INCHES * rows
    width = WIDTH_INCHES if wide or columns > 1 else PHONE_INCHES
    with theme():
        figure = Figure((width, lines * height + 0.2), layout="constrained")
        kind = {"axes_class": Panel}
        axes = list(figure.subplots(lines, columns, squeeze=False, subplot_kw=kind, **shared).flat)
        if legend:
            add_legend(figure, legend)
    for unused in axes[count:]:
        unused.remove()
    for ax in axes[:count]:  # a shared axis would be numbered in the last row alone
        ax.tick_params(labelsize=9, labelbottom=True)
    return figure, axes[:count]


def _ready(ax: Axes | None, rows: float | None = None) -> Axes:
    return ax or panels(rows=rows)[1][0]


def _name_rows(ax: Axes, names: Iterable[object]) -> None:
    """Rows 0, 1, ... from the top down."""
    labels = ["\n".join(map(short, str(name).split("\n"))) for name in names]
    ax.set_yticks(range(len(labels)), labels)
    ax.set_ylim(len(labels) - 0.4, -0.6)
    ax.tick_params(axis="y", length=0)
    ax.xaxis.set_major_locator(MaxNLocator(4))


def seeds(table: pd.DataFrame, ax: Axes | None = None, colours: Colours = None) -> Axes:
    """A row for each column: a marker for each seed's value, and a tick at their mean."""
    ax, style = _ready(ax, 2 * table.shape[1]), looks(colours or colours_of(table))
    apart = (np.arange(len(table)) - (len(table) - 1) / 2) * 0.45 / len(table)
    for row, name in enumerate(table):
        ax.plot(table[name], row + apart, linestyle="none", alpha=0.85, label=name, **style[name])
        ax.vlines(table[name].mean(), row - 0.32, row + 0.32, color="black", linewidth=1.2)
    _name_rows(ax, table.columns)
    ax.margins(x=0.1)
    return ax


def intervals(table: pd.DataFrame, ax: Axes | None = None, colours: Colours = None) -> Axes:
    """A row for each row: a marker at its first column, on a line from Low to High.

    A column Note adds a word in brackets to a row's name.
    """
    ax, style = _ready(ax, len(table)), looks(colours or {})
    for row, (name, own) in enumerate(table.iterrows()):
        look = style.get(name, {"color": GREY, "marker": "o"})
        ax.hlines(row, own["Low"], own["High"], color=look["color"])
        ax.plot(own.iloc[0], row, label=name, **look)
    _name_rows(ax, table.index)
    if "Note" in table:
        notes = table["Note"].fillna("").items()
        ax.set_yticklabels([f"{short(n)} ({note})" if note else short(n) for n, note in notes])
    return ax


def curves(
    table: pd.DataFrame,
    ax: Axes | None = None,
    colours: Colours = None,
    band: tuple[pd.DataFrame, pd.DataFrame] | None = None,
) -> Axes:
    """A line for each column against the index. `band` has the lower and upper edges of shading."""
    ax, style = _ready(ax), looks(colours or colours_of(table))
    for place, name in enumerate(table):
        line = table[name].dropna()
        every = max(1, len(line) // 8)
        ax.plot(line, markevery=(place % every, every), label=name, **style[name])
        if band:
            low, high = (edge[name].dropna() for edge in band)
            ax.fill_between(line.index, low, high, color=style[name]["color"], alpha=0.15)
    return ax


def dots(table: pd.DataFrame, ax: Axes | None = None, colours: Colours = None) -> Axes:
    """A row for each row, with a marker for each column."""
    ax, style = _ready(ax, len(table)), looks(colours or colours_of(table))
    rows = np.arange(len(table))
    ax.hlines(rows, table.min(axis=1), table.max(axis=1), color="#BBBBBB", linewidth=1)
    for name in table:
        ax.plot(table[name], rows, linestyle="none", label=name, **style[name])
    _name_rows(ax, table.index)
    return ax


def frontier(table: pd.DataFrame, ax: Axes | None = None, colours: Colours = None) -> Axes:
    """A marker for each row of a cost and an accuracy. A line joins the unbeaten."""
    ax, style = _ready(ax), looks(colours or colours_of(table.index))
    cost, accuracy = table.columns
    front = table[pareto(table * [-1, 1])].sort_values(cost)
    ax.step(front[cost], front[accuracy], where="post", color=GREY, linewidth=1, label="Unbeaten")
    for name, own in table.iterrows():
        style[name]["markersize"] = 7
        ax.plot(own[cost], own[accuracy], label=name, **style[name])
    ax.set(xlabel=cost, ylabel=accuracy)
    ax.margins(0.15)
    return ax


def _grid(ax: Axes, shades: pd.DataFrame, texts: pd.DataFrame, dark: Any, **scale: Any) -> None:
    across, down = np.arange(shades.shape[1] + 1) - 0.5, np.arange(len(shades) + 1) - 0.5
    ax.pcolormesh(across, down, shades.to_numpy(float), edgecolors="white", linewidth=0.5, **scale)
    for (row, column), text in np.ndenumerate(texts.to_numpy()):
        if text:
            ink = "white" if dark[row, column] else "black"
            ax.text(column, row, text, color=ink, ha="center", va="center", size=9, in_layout=False)
    _name_rows(ax, shades.index)
    ax.set_xticks(range(shades.shape[1]), list(map(short, shades.columns)))
    ax.set_frame_on(False)
    ax.grid(False)


def heatmap(table: pd.DataFrame, ax: Axes | None = None, reach: float | None = None) -> Axes:
    """Differences, from purple at minus `reach` to green at plus: colours that are no model's."""
    ax, most = _ready(ax, len(table)), reach or table.abs().max(axis=None) or 1
    texts = table.map(lambda value: f"{value:+z.1f}".replace("-", "−"))
    _grid(ax, table, texts, table.abs().to_numpy() > 0.6 * most, cmap="PRGn", vmin=-most, vmax=most)
    return ax


def confusion(counts: pd.DataFrame, ax: Axes | None = None) -> Axes:
    """Of counts, as from `pd.crosstab(labels, predictions)`. Shades are shares of a row."""
    ax = ax or panels(rows=4 + 1.2 * len(counts), wide=len(counts) > 8)[1][0]
    shares = counts.div(counts.sum(axis=1).clip(lower=1), axis=0)
    texts = counts.map(lambda count: str(count) if count else "")
    _grid(ax, shares**0.5, texts, shares.to_numpy() > 0.35, cmap="Blues", vmin=0, vmax=1)
    for label in ax.get_xticklabels():
        label.set(rotation=45, horizontalalignment="right", rotation_mode="anchor")
    ax.set(xlabel="Answer", ylabel="Label")
    return ax


def learning_curves(history: pd.DataFrame, colours: Colours = None) -> Figure:
    """A figure of three panels from rows of `report.history`. A marker shows the `kept` epoch."""
    colours = colours or colours_of(history["model"].unique())
    figure, axes = panels(len(CURVES), legend=colours)
    style = looks(colours)
    for ax, (column, (title, scale)) in zip(axes, CURVES.items(), strict=True):
        for (model, _), run in history.groupby(["model", "seed"], sort=False):
            line = {"linewidth": 1, "alpha": 0.8, "markevery": run["kept"].tolist(), **style[model]}
            ax.plot(run["epoch"], scale * run[column], label=model, **line)
        ax.set(title=title, xlabel="Epoch")
        ax.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
    keep_text(figure)
    return figure


def log_x(ax: Axes) -> None:
    """Makes the horizontal scale logarithmic, with plain numbers such as 300k."""
    ax.set_xscale("log")
    ax.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
    thousands = EngFormatter(sep="")
    ax.xaxis.set_major_formatter(lambda x, _: thousands(x) if x >= 1 else f"{x:g}")
    ax.xaxis.set_minor_formatter(NullFormatter())
