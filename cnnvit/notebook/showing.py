"""Puts a report's blocks into the notebook, and into the report's folder if there is one."""

from collections.abc import Iterable
from pathlib import Path

from IPython.display import display

from cnnvit.errors import writing
from cnnvit.report.blocks import Block
from cnnvit.report.style import WIDTH_INCHES, theme


def show_blocks(blocks: Iterable[Block], out: Path | None = None, suffix: str = "") -> None:
    """`blocks` is a generator, so its figures are made here, inside the theme."""
    with theme(), writing(out or Path()):
        for block in blocks:
            for bundle in block.outputs(out, suffix):
                size = {"image/png": {"width": 100 * WIDTH_INCHES}} if "image/png" in bundle else {}
                display(bundle, raw=True, metadata=size)
