"""Figures of pixels and of coloured cells."""

import numpy as np
import pandas as pd
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize

from cnnvit.metrics import Array
from cnnvit.report.style import Figure, panels

COUNT = 8


def picture_pairs(clean: Array, noisy: Array, titles: list[str], notes: list[str]) -> Figure:
    """Each image (0-1) beside its noisy twin, with its class above and the answers below."""
    figure, axes = panels(max(len(titles), COUNT // 2), 1.45, COUNT // 2)
    for axis, left, right, title, note in zip(axes, clean, noisy, titles, notes, strict=False):
        gap = np.ones((len(left), max(1, len(left) // 16), 3))
        axis.imshow(np.hstack([left, gap, right]), interpolation="nearest")
        axis.set(xticks=[], yticks=[])
        axis.set_title(title, size=8.5)
        axis.set_xlabel(note, size=7)
        axis.spines[:].set_visible(False)
    for unused in axes[len(titles) :]:
        unused.set_visible(False)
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
            centred = {"ha": "center", "va": "center", "size": 7, "in_layout": False}
            axis.text(column + 0.5, row + 0.5, text, color=ink, **centred)  # type: ignore[arg-type]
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
