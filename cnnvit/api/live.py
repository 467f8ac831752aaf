"""What a notebook shows beside its tables: progress, learning curves as they grow, and images."""

import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import zip_longest
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from IPython.core.getipython import get_ipython
from IPython.display import DisplayHandle, Pretty

from cnnvit.errors import Refusal
from cnnvit.study.arguments import checked
from cnnvit.study.recipe import best_epoch

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MOST_IMAGES, COLUMNS = 64, 8
TERMINAL_SECONDS = 15
REDRAW_SECONDS = 3  # a drawing takes a fifth of a second from the training


def _in_place() -> Callable[[Any], None]:
    """A call that shows a thing in a notebook, in the place of the one before."""
    handle, shown = DisplayHandle(), False

    def show(thing: Any) -> None:
        nonlocal shown
        if get_ipython():
            (handle.update if shown else handle.display)(thing)
            shown = True

    return show


def show_progress(lines: Iterable[str]) -> None:
    """In place in a notebook, and now and then in the terminal, which papermill's user sees."""
    show, printed, unprinted = _in_place(), float("-inf"), None
    for line in lines:
        show(Pretty(line))
        unprinted = line
        if time.monotonic() - printed > TERMINAL_SECONDS:
            printed, unprinted = time.monotonic(), None
            _to_terminal(line)
    if unprinted:
        _to_terminal(unprinted)


def _to_terminal(line: str) -> None:
    """A kernel has a `fileno`, the terminal's, only if it has captured descriptor 2."""
    terminal = 2
    with suppress(OSError):
        terminal = sys.stderr.fileno()
    with suppress(OSError):
        os.write(terminal, f"\r{line:<100}\n".encode())


@contextmanager
def live_curves(label: str = "This run") -> Iterator[Callable[[pd.DataFrame], None]]:
    """Gives an `on_epoch` that draws the learning curves in a notebook as they grow.

    >>> with cnnvit.live_curves("CNN") as draw:
    ...     draw(cnnvit.load_run("paper", "cnn", 11).history)
    """
    show, drawn, waiting = _in_place(), time.monotonic(), None

    def flush() -> None:
        nonlocal drawn, waiting
        if waiting is not None:
            from cnnvit.report.figures.training import learning_curves
            from cnnvit.report.style import theme

            kept = best_epoch(waiting.to_dict("records"))
            with theme():
                show(learning_curves({label: [(waiting, kept)]}))
        drawn, waiting = time.monotonic(), None

    def draw(history: pd.DataFrame) -> None:
        nonlocal waiting
        waiting = history
        if time.monotonic() - drawn > REDRAW_SECONDS:
            flush()

    yield draw
    flush()


@checked
def show_images(images: Any, titles: Any = ()) -> "Figure":
    """A contact sheet of up to 64 (size, size, 3) images, uint8 or 0-1.

    >>> data = cnnvit.load_data("digits", cnnvit.load_study("demo").recipe)
    >>> figure = cnnvit.show_images(data["test"][:8].images, data["test"][:8].labels)
    """
    from cnnvit.report.style import WIDTH_INCHES, panels, short, theme

    pixels = np.asarray(images)
    if pixels.shape[3:] != (3,) or not 0 < len(pixels) <= MOST_IMAGES:
        raise Refusal(
            f"show_images takes 1 to {MOST_IMAGES} images of (size, size, 3), not {pixels.shape}. "
            'For example: data["train"][:16].images'
        )
    with theme():
        figure, axes = panels(max(len(pixels), COLUMNS), 1.15 * WIDTH_INCHES / COLUMNS, COLUMNS)
        for axis, image, title in zip_longest(axes, pixels, list(titles)[: len(pixels)]):
            axis.set_axis_off()
            if image is not None:
                axis.imshow(image, interpolation="nearest")
                axis.set_title("" if title is None else short(str(title)), size=8)
    return figure
