"""A line for each model, over one shared quantity."""

import pandas as pd
from matplotlib.figure import Figure

from cnnvit.report.style import GREY, legend, looks, panels


def lines(
    tables: dict[str, pd.DataFrame],
    labels: list[str],
    names: tuple[str, str],
    marks: dict[str, list[float]] | None = None,
    seeds: tuple[pd.DataFrame, pd.DataFrame] | None = None,
) -> Figure:
    """A panel for each table, whose index is x and whose columns are models.

    `marks` puts dotted verticals in a panel; `seeds` shades from the lowest seed to the highest.
    """
    figure, axes = panels(len(tables), 2.9 if len(tables) < 3 else 2.1, sharex=True)
    style = looks(labels)
    for axis, (title, table) in zip(axes, tables.items(), strict=True):
        for place, label in enumerate(table):
            every = max(1, len(table) // 8)
            axis.plot(table[label], markevery=(place % every, every), **style[label])
            if seeds:
                low, high = (edge[label] for edge in seeds)
                axis.fill_between(table.index, low, high, color=style[label]["color"], alpha=0.15)
        for x in (marks or {}).get(title, ()):
            axis.axvline(x, color=GREY, linestyle=":", linewidth=1.2)
        axis.set(title=title, xlabel=names[0])
        if axis.get_subplotspec().is_first_col():  # type: ignore[union-attr]
            axis.set_ylabel(names[1])
    drawn = {label for table in tables.values() for label in table}
    legend(figure, {label: look for label, look in style.items() if label in drawn})
    return figure
