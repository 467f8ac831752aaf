"""Results against what they cost, on a logarithmic axis."""

from itertools import cycle

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogLocator, NullFormatter

from cnnvit.report.style import GREY, legend, looks, panels

DASHES = ("-", "--", ":", "-.")


def _logarithmic(axis: Axes, name: str) -> None:
    """Plain numbers, because the theme typesets no powers."""
    axis.set(xscale="log", xlabel=name)
    axis.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
    axis.xaxis.set_major_formatter("{x:,g}")
    axis.xaxis.set_minor_formatter(NullFormatter())


def against_cost(curves: dict[tuple[str, str], pd.DataFrame], costs: list[str]) -> Figure:
    """A panel for each cost. Each study and model has those columns, `top1` and `test`."""
    figure, axes = panels(len(costs), 3.0, sharey=True)
    style = looks(dict.fromkeys(label for _, label in curves))
    dashes = dict(zip(dict.fromkeys(study for study, _ in curves), cycle(DASHES)))
    for axis, cost in zip(axes, costs, strict=True):
        for (study, label), curve in curves.items():
            axis.plot(curve[cost], curve["top1"], dashes[study], color=style[label]["color"])
            axis.plot(*curve[[cost, "test"]].iloc[-1], markersize=7, **style[label])
        _logarithmic(axis, cost)
    axes[0].set_ylabel("Clean top-1 (%)")
    keys = {label: {**look, "linestyle": "none"} for label, look in style.items()}
    legend(figure, keys | {name: {"color": GREY, "linestyle": d} for name, d in dashes.items()})
    return figure


def against_size(table: pd.DataFrame) -> Figure:
    """A panel for each Measure, a line for each Kind, and a bar from Low to High for each Model."""
    measures = table.groupby("Measure", sort=False)
    figure, axes = panels(len(measures), 2.7)
    style = looks(table["Kind"].unique())
    for axis, (title, part) in zip(axes, measures, strict=True):
        for kind, own in part.sort_values("Parameters").groupby("Kind", sort=False):
            axis.plot(own["Parameters"], own["Mean"], **style[str(kind)])
            axis.vlines(own["Parameters"], own["Low"], own["High"], color=style[str(kind)]["color"])
        _logarithmic(axis, "Parameters")
        axis.xaxis.set_major_formatter(EngFormatter(sep=""))
        axis.set_title(title)
    ends = table.sort_values("Parameters").groupby("Kind")["Model"].agg(["first", "last"])
    legend(figure, {" to ".join(ends.loc[kind].unique()): look for kind, look in style.items()})
    return figure
