"""What a notebook shows beside its tables: progress, learning curves as they grow, and images."""

import os
import sys
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Self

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
UNWATCHED_SECONDS = 30  # papermill saves a notebook no more often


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


class _Curves:
    def __init__(self, label: str) -> None:
        self.label, self.show, self.drawn = label, _in_place(), time.monotonic()
        self.pause = 0.0
        self.waiting: pd.DataFrame | None = None

    def __call__(self, history: pd.DataFrame) -> None:
        self.waiting = history
        if time.monotonic() - self.drawn >= self.pause:
            self._draw()

    def __enter__(self) -> Self:
        # The block's end draws what was skipped. Only a person's Jupyter offers to take input.
        asked = getattr(get_ipython(), "parent_header", {}).get("content", {})
        self.pause = REDRAW_SECONDS if asked.get("allow_stdin", True) else UNWATCHED_SECONDS
        return self

    def __exit__(self, *_: object) -> None:
        self._draw()

    def _draw(self) -> None:
        from cnnvit.report.plot import learning_curves

        if self.waiting is not None:
            kept = best_epoch(self.waiting.to_dict("records"))
            history = self.waiting.assign(model=self.label, seed=0)
            self.show(learning_curves(history.assign(kept=history["epoch"] == kept)))
        self.drawn, self.waiting = time.monotonic(), None


@checked
def live_curves(label: str = "This run") -> _Curves:
    """An `on_epoch` that draws the learning curves in a notebook as they grow.

    In a `with` block it draws only every few seconds, so that short epochs are not slowed.

    >>> with cnnvit.live_curves("CNN") as draw:
    ...     draw(cnnvit.load_run("paper", "cnn", 11).history)
    """
    return _Curves(label)


@checked
def show_images(images: Any, titles: Any = ()) -> "Figure":
    """A contact sheet of up to 64 (size, size, 3) images, uint8 or 0-1, or of part of a split.

    >>> data = cnnvit.load_data("digits", cnnvit.load_study("demo").recipe)
    >>> figure = cnnvit.show_images(data["test"][:8].images, data["test"][:8].labels)
    """
    from cnnvit.report import pictures

    pixels = np.asarray(getattr(images, "images", images))
    if pixels.shape[3:] != (3,) or not 0 < len(pixels) <= MOST_IMAGES:
        raise Refusal(
            f"show_images takes 1 to {MOST_IMAGES} images of (size, size, 3), not {pixels.shape}. "
            'For example: data["train"][:16].images'
        )
    return pictures.images(pixels, titles, columns=COLUMNS)
