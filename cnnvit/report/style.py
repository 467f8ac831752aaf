"""What all figures share: type, grid, one colour and marker for each model, and their display."""

import io
import math
import textwrap
from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any

import matplotlib as mpl
import matplotlib.figure
from matplotlib.axes import Axes
from matplotlib.layout_engine import LayoutEngine, PlaceHolderLayoutEngine
from matplotlib.lines import Line2D
from PIL import Image

WIDTH_INCHES = 8.0
WIDTH_PIXELS = 1200
# Okabe and Ito's colour-blind-safe set without its yellow, then five of Paul Tol's.
COLOURS = (
    *("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"),
    *("#332288", "#999933", "#882255", "#44AA99", "#888888"),
)
MARKERS = "osD^vPX<>ph*d"  # one more than colours, so that no pair repeats before 156 models
GREY = "#666666"


def theme() -> AbstractContextManager[Any]:
    """Figures are made and saved inside this; nothing outside it is changed."""
    own: dict[Any, Any] = {
        "font.family": "sans-serif",
        "font.sans-serif": ["DejaVu Sans"],  # matplotlib ships it, so layouts match everywhere
        "font.size": 9,
        "axes.titlesize": 9.5,
        "axes.titley": 1,  # or each drawing would search for a place above the ticks
        "axes.labelsize": 9,
        "xtick.labelsize": 8,
        "ytick.labelsize": 8,
        "legend.fontsize": 8.5,
        "legend.frameon": False,
        "axes.grid": True,
        "axes.axisbelow": True,
        "grid.color": "#E8E8E8",
        "axes.spines.top": False,
        "axes.spines.right": False,
        "lines.linewidth": 1.5,
        "lines.markersize": 4.5,
        "text.parse_math": False,  # a class may be named $x$
        "pdf.fonttype": 42,
    }
    return mpl.rc_context(own)


class Figure(matplotlib.figure.Figure):
    """A Matplotlib Figure that shows itself in a notebook, where pyplot need not be imported."""

    _layout_engine: LayoutEngine | None

    def savefig(self, *args: Any, **keywords: Any) -> None:
        if isinstance(self.get_layout_engine(), PlaceHolderLayoutEngine):
            self._layout_engine = None  # or Matplotlib draws it all twice, to lay out nothing
        with theme():
            super().savefig(*args, **keywords)

    def png(self) -> bytes:
        """With a palette, which makes the file a third of the size."""
        drawn, small, dpi = io.BytesIO(), io.BytesIO(), WIDTH_PIXELS / self.get_figwidth()
        engine, own_dpi = self.get_layout_engine(), self.dpi
        # `savefig` would draw everything once more, only to lay it out. Nor may it crop.
        with theme(), mpl.rc_context({"savefig.bbox": "standard"}):
            self.dpi = dpi
            if engine:
                engine.execute(self)
            self._layout_engine = None
            try:
                self.savefig(drawn, format="rgba", dpi=dpi)
                width, height = self.canvas.get_width_height(physical=True)
            finally:
                self._layout_engine, self.dpi = engine, own_dpi
        picture = Image.frombytes("RGBA", (width, height), drawn.getvalue()).convert("RGB")
        if not any(axis.images for axis in self.axes):
            picture = picture.quantize(256, Image.Quantize.FASTOCTREE)
        picture.save(small, format="png", compress_level=8 if picture.mode == "P" else 6)
        return small.getvalue()

    def _repr_png_(self) -> tuple[bytes, dict[str, int]]:
        return self.png(), {"width": round(100 * self.get_figwidth())}

    def __repr__(self) -> str:
        return f"<Figure: {self.get_label()}>" if self.get_label() else super().__repr__()


def looks(labels: Iterable[str]) -> dict[str, dict[str, Any]]:
    """Each model's colour and marker, by its place in the study."""
    return {
        label: {"color": COLOURS[place % len(COLOURS)], "marker": MARKERS[place % len(MARKERS)]}
        for place, label in enumerate(labels)
    }


def panels(count: int, height: float, columns: int = 3, **shared: Any) -> tuple[Figure, list[Axes]]:
    """`count` panels of `height` inches, in rows of at most `columns`."""
    columns = min(count, columns)
    rows = math.ceil(count / columns)
    figure = Figure((WIDTH_INCHES, rows * height + 0.35), layout="constrained")
    axes = list(figure.subplots(rows, columns, squeeze=False, **shared).flat)
    for unused in axes[count:]:
        unused.remove()
    for axis in axes[:count]:  # a shared axis would be numbered in the last row alone
        axis.xaxis.set_tick_params(labelbottom=True)
    return figure, axes[:count]


def legend(figure: Figure, entries: dict[str, dict[str, Any]], **shared: Any) -> None:
    """Below the panels, so that it covers no data however many models there are."""
    labels = [short(label) for label in entries]
    columns = max(1, min(len(labels), 115 // (max(map(len, labels)) + 8)))
    figure.set_figheight(figure.get_figheight() + 0.2 * math.ceil(len(labels) / columns))
    handles = [Line2D([], [], **look, **shared) for look in entries.values()]
    # Given afterwards, because matplotlib hides a label that starts with an underscore.
    made = figure.legend(handles, ["x"] * len(labels), loc="outside lower center", ncols=columns)
    for text, label in zip(made.get_texts(), labels, strict=True):
        text.set_text(label)


def name_rows(axis: Axes, labels: Iterable[object]) -> None:
    """Rows 0, 1, ... from the top down."""
    names = [short(str(label)) for label in labels]
    axis.set_yticks(range(len(names)), names)
    axis.set_ylim(len(names) - 0.4, -0.6)
    axis.tick_params(axis="y", length=0)


def short(label: str) -> str:
    return textwrap.fill(label, 32, max_lines=1, placeholder="…") if len(label) > 32 else label
