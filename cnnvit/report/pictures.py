"""Figures of the images themselves."""

import math
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from itertools import zip_longest

import numpy as np
from PIL import Image

from cnnvit.metrics import Array
from cnnvit.report.style import WIDTH_INCHES, Figure, keep_text, theme

LETTERS_A_ROW = 108  # that fit across a figure


def images(
    pixels: Sequence[Array] | Array,
    titles: Iterable[object] = (),
    notes: Iterable[str] = (),
    columns: int = 6,
    below: Sequence[Array] = (),
) -> Figure:
    """Images of (size, size, 3), uint8 or 0-1, with a title above each and a note below.

    `below` has a second uint8 picture for each, such as its heat map, to go under it.
    """
    if len(below):
        pixels = [_stacked(top, bottom) for top, bottom in zip(pixels, below, strict=True)]
    titles, notes, letters = list(titles)[: len(pixels)], list(notes), LETTERS_A_ROW // columns
    height = WIDTH_INCHES / columns * pixels[0].shape[0] / pixels[0].shape[1]
    height += 0.6 if any(notes) else 0.2
    rows = math.ceil(len(pixels) / columns)
    with theme():
        figure = Figure((WIDTH_INCHES, rows * height + 0.2), layout="constrained")
        axes = figure.subplots(rows, columns, squeeze=False).flat
        for axis, image, title, note in zip_longest(axes, pixels, titles, notes):
            axis.set(xticks=[], yticks=[], frame_on=False)
            if image is not None:
                axis.imshow(image, interpolation="nearest" if len(image) < 64 else "auto")
                axis.set_title(_fitted(title, letters), size=8)
                axis.set_xlabel(_fitted(note, letters), size=8)
    keep_text(figure)
    return figure


def _stacked(top: Array, bottom: Array) -> Array:
    height, width, _ = top.shape
    gap = np.full((max(1, height // 40), width, 3), 255, np.uint8)
    return np.concatenate([top, gap, Image.fromarray(bottom).resize((width, height))])


def image_rows(rows: Mapping[str, Sequence[Array] | Array], columns: int) -> Figure:
    """A row of uint8 images beside each name. They are one picture, as axes are slow to draw."""
    size = max(len(image) for own in rows.values() for image in own)
    step = size + max(1, size // 16)
    sheet = np.full((step * len(rows), step * columns, 3), 255, np.uint8)
    for row, own in enumerate(rows.values()):
        for column, image in enumerate(own):
            sheet[row * step :, column * step :][:size, :size] = image
    with theme():
        figure = Figure((WIDTH_INCHES, 0.8 * WIDTH_INCHES / columns * len(rows)))
        axis = figure.add_axes((0.2, 0, 0.8, 1))
        axis.imshow(sheet)
        axis.set_yticks(step * np.arange(len(rows)) + size / 2, [_fitted(n, 16) for n in rows])
        axis.set(xticks=[], frame_on=False)
        axis.tick_params(length=0, labelsize=9)
        axis.grid(False)
    keep_text(figure)
    return figure


def _fitted(text: object, letters: int) -> str:
    """Each line on at most two. Of a long one, such as a path, the end says most."""
    most, lines = 2 * letters - 2, [] if text is None else str(text).split("\n")
    ends = (line if len(line) <= most else f"…{line[1 - most :]}" for line in lines)
    return "\n".join(textwrap.fill(end, letters, break_on_hyphens=False) for end in ends)
