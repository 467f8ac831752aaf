"""The score's parts, and accuracy against cost."""

import pandas as pd
import seaborn as sns
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from cnnvit.report.style import GREY, legend, looks, name_rows, panels, short


def score_parts(components: pd.DataFrame) -> Figure:
    """A stacked bar for each model, best first; then each criterion's part of the top margin."""
    rows = max(len(components), len(components.columns))
    figure, axes = panels(min(2, len(components)), 0.8 + 0.27 * rows)
    shades = sns.color_palette("cividis", len(components.columns))
    starts = components.cumsum(axis=1) - components
    for criterion, shade in zip(components, shades, strict=True):
        places, left = range(len(components)), starts[criterion]
        bars = axes[0].barh(places, components[criterion], 0.6, left, color=shade)
    axes[0].bar_label(bars, [f"{score:.4f}" for score in components.sum(axis=1)], padding=3)
    axes[0].set(title="Score", xlim=(0, 1.2 * components.sum(axis=1).max() or 1))
    name_rows(axes[0], components.index)
    if len(components) > 1:
        parts = components.iloc[0] - components.iloc[1]
        bars = axes[1].barh(range(len(parts)), parts, 0.6, color=shades)
        axes[1].bar_label(bars, [f"{part:+z.4f}".replace("-", "−") for part in parts], padding=3)
        axes[1].axvline(0, color=GREY, linewidth=1)
        axes[1].set_title(" minus\n".join(map(short, components.index[:2])))
        axes[1].use_sticky_edges = False
        axes[1].margins(x=0.4)
        axes[1].xaxis.set_major_locator(MaxNLocator(4))
        name_rows(axes[1], parts.index)
    keys = zip(components, shades, strict=True)
    legend(figure, {criterion: {"color": shade, "linewidth": 7} for criterion, shade in keys})
    return figure


def frontiers(costs: pd.DataFrame, accuracy: pd.Series, undominated: pd.DataFrame) -> Figure:
    """A panel for each column of `costs`. A line joins the models that none beats in that panel."""
    figure, axes = panels(len(costs.columns), 2.5, sharey=True)
    for axis, name in zip(axes, costs, strict=True):
        _frontier(axis, costs[name], accuracy, undominated[name])
    return _labelled(figure, axes, accuracy)


def frontiers_by_data(tables: dict[str, pd.DataFrame], cost: str, accuracy: str) -> Figure:
    """A panel for each table. Its column Pareto marks the models that none beats."""
    figure, axes = panels(len(tables), 2.8)
    for axis, (title, table) in zip(axes, tables.items(), strict=True):
        _frontier(axis, table[cost], table[accuracy], table["Pareto"])
        axis.set_title(short(title))
    return _labelled(figure, axes, table[accuracy])


def _frontier(axis: Axes, cost: pd.Series, accuracy: pd.Series, undominated: pd.Series) -> None:
    front = cost[undominated].sort_values()
    axis.step(front, accuracy[front.index], where="post", color=GREY, linewidth=1)
    for label, look in looks(cost.index).items():
        axis.plot(cost[label], accuracy[label], markersize=7, **look)
    axis.set(xlabel=cost.name, xlim=(0, 1.15 * cost.max()))
    axis.margins(y=0.15)


def _labelled(figure: Figure, axes: list[Axes], accuracy: pd.Series) -> Figure:
    axes[0].set_ylabel(str(accuracy.name))
    style = looks(accuracy.index)
    legend(figure, {label: {**look, "linestyle": "none"} for label, look in style.items()})
    return figure
