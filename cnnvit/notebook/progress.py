"""One line of progress that updates in place in a notebook, and reaches papermill's terminal."""

import os
import sys
import time
from collections.abc import Iterable
from contextlib import suppress

from IPython.display import Pretty, display

TERMINAL_SECONDS = 15


def show_progress(lines: Iterable[str]) -> None:
    handle, printed = display(Pretty("Starting"), display_id=True), float("-inf")
    line = unprinted = None
    for line in lines:
        if handle:
            handle.update(Pretty(line))
        unprinted = line
        if time.monotonic() - printed > TERMINAL_SECONDS:
            printed, unprinted = time.monotonic(), None
            _to_terminal(line)
    if unprinted:
        _to_terminal(unprinted)
    if handle and line is None:
        handle.update(Pretty("Already done."))


def _to_terminal(line: str) -> None:
    """A kernel has a `fileno`, the terminal's, only if it has captured descriptor 2."""
    terminal = 2
    with suppress(OSError):
        terminal = sys.stderr.fileno()
    with suppress(OSError):
        os.write(terminal, f"\r{line:<100}\n".encode())
