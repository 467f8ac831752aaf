"""What all figures share: their size and type, each model's look, and how they are saved."""

import io
import math
import textwrap
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import matplotlib as mpl
import matplotlib.figure
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.lines import Line2D
from matplotlib.text import Text
from PIL import Image

WIDTH_INCHES = 8.0
PHONE_INCHES = 4.6  # a figure of this width can be read whole on a phone
DPI = 150
# Okabe and Ito's colour-blind-safe set without its yellow, then five of Paul Tol's.
COLOURS = (
    *("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"),
    *("#332288", "#999933", "#882255", "#44AA99", "#888888"),
)
MARKERS = "osD^vPX<>ph*d"  # one more than colours, so that no pair repeats before 156 models
GREY = "#666666"
# For the scripts that matplotlib's own font lacks, as Linux, macOS and Windows name them.
CJK_FONTS = (
    *("Noto Sans CJK JP", "Noto Sans CJK SC", "Noto Sans JP", "Noto Sans SC", "Noto Sans KR"),
    *("Source Han Sans", "IPAexGothic", "IPAGothic", "WenQuanYi Zen Hei", "WenQuanYi Micro Hei"),
    *("Droid Sans Fallback", "Hiragino Sans", "PingFang SC", "Apple SD Gothic Neo"),
    *("Arial Unicode MS", "Yu Gothic", "Microsoft YaHei", "Malgun Gothic"),
)


@cache
def _fonts() -> list[str]:
    # Matplotlib lists the fonts once, and so misses any that were installed since.
    listed = {font.fname for font in font_manager.fontManager.ttflist}
    for path in sorted(set(font_manager.findSystemFonts()) - listed):
        with suppress(OSError, RuntimeError, ValueError):  # such as a font of bitmaps
            font_manager.fontManager.addfont(path)
    installed = set(font_manager.get_font_names())
    return ["DejaVu Sans", *(name for name in CJK_FONTS if name in installed)]


def theme() -> AbstractContextManager[Any]:
    """Figures are made inside this; nothing outside it is changed."""
    own: dict[Any, Any] = {
        "axes.titley": 1,
        "axes.labelsize": 9.5,
        "legend.fontsize": 9,
        "legend.frameon": False,
        "axes.grid": True,
        "axes.axisbelow": True,
        "grid.color": "#E8E8E8",
        "axes.spines.top": False,
        "axes.spines.right": False,
    }
    return mpl.rc_context(own)


class Panel(Axes):
    """Matplotlib reads a title's size when it is set, by which time `theme` has ended."""

    def set_title(self, label: str, *args: Any, **keywords: Any) -> Text:
        # With `y`, a drawing need not search for a place above the ticks.
        defaults: dict[str, Any] = {"fontdict": {"fontsize": 10}, "y": 1}
        return super().set_title(label, *args, **defaults | keywords)


class Figure(matplotlib.figure.Figure):
    """A Matplotlib Figure that shows itself, although pyplot does not manage it."""

    def show(self, warn: bool = True) -> None:
        from IPython.core.getipython import get_ipython
        from IPython.display import display

        if get_ipython():
            display(self)
            return
        import matplotlib.pyplot as plt

        canvas = plt.figure(figsize=self.get_size_inches()).canvas  # for its window
        canvas.figure = self
        self.set_canvas(canvas)
        super().show(warn)

    def _repr_png_(self) -> tuple[bytes, dict[str, int]]:
        return png(self), {"width": round(100 * self.get_figwidth())}

    def __repr__(self) -> str:
        return f"<Figure: {self.get_label()}>" if self.get_label() else super().__repr__()


def keep_text(figure: matplotlib.figure.Figure) -> None:
    """What is written so far is never typeset, as a class may be named $x$, and finds a font."""
    for text in figure.findobj(Text):
        if "$" in text.get_text():
            text.set_parse_math(False)
        if not text.get_text().isascii():
            text.set_fontfamily(_fonts())


def png(figure: matplotlib.figure.Figure) -> bytes:
    """Draws it once, where `savefig` would twice. A palette makes the file a third of the size."""
    canvas, dpi = figure.canvas, figure.dpi
    try:
        figure.set_dpi(DPI)
        pixels, size = FigureCanvasAgg(figure).print_to_buffer()
    finally:
        figure.set_canvas(canvas)
        figure.set_dpi(dpi)
    picture, file = Image.frombytes("RGBA", size, pixels).convert("RGB"), io.BytesIO()
    if not any(axis.images for axis in figure.axes):
        picture = picture.quantize(256, Image.Quantize.FASTOCTREE)
    picture.save(file, format="png")
    return file.getvalue()


def save_pdf(figure: matplotlib.figure.Figure, path: Path) -> None:
    """Of a figure that has been drawn, and so is laid out."""
    engine = figure.get_layout_engine()
    with mpl.rc_context({"pdf.fonttype": 42, "savefig.bbox": "standard"}):
        figure.set_layout_engine(None)
        figure.savefig(path, metadata={"CreationDate": None})
    figure.set_layout_engine(engine)


def colours_of(labels: Iterable[str]) -> dict[str, str]:
    return {label: COLOURS[place % len(COLOURS)] for place, label in enumerate(labels)}


def looks(colours: Mapping[str, str]) -> dict[str, dict[str, Any]]:
    """A marker goes with each colour, by its place."""
    return {
        label: {"color": colour, "marker": MARKERS[place % len(MARKERS)], "markersize": 4.5}
        for place, (label, colour) in enumerate(colours.items())
    }


def add_legend(figure: Figure, colours: Mapping[str, str]) -> None:
    """Below the panels, so that it covers no data however many models there are."""
    labels = [short(label) for label in colours]
    letters_a_row = int(13 * figure.get_figwidth())
    columns = max(1, min(len(labels), letters_a_row // (max(map(len, labels)) + 8)))
    figure.set_figheight(figure.get_figheight() + 0.22 * math.ceil(len(labels) / columns))
    handles = [Line2D([], [], **look) for look in looks(colours).values()]
    figure.legend(handles, labels, loc="outside lower center", ncols=columns)


def short(label: object) -> str:
    text = str(label)
    return textwrap.fill(text, 32, max_lines=1, placeholder="…") if len(text) > 32 else text
