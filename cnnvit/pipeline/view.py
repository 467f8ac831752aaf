"""One view of a study's progress, for `cnnvit run` and `cnnvit status`."""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table

from cnnvit.errors import counted
from cnnvit.records.status import Standing, clock, seconds_left

LOG_SECONDS = 60
MOST_ROWS = 16
# Names come from users, so nothing is read as markup.
console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)


def summary(rows: list[Standing], at_once: int) -> str:
    counts = ", ".join(f"{n} {state}" for state, n in Counter(row.state for row in rows).items())
    left = seconds_left(rows, at_once)
    if left is None:
        each = " of each tier" * (len(rows[0].job.study.tiers) > 1)
        return f"{counts}; the time left is known once a run{each} has started"
    if not left:
        return counts
    told = f"{counts}; {clock(left)} of training left, {at_once} at a time"
    if borrowed := sum(row.borrowed for row in rows):
        return f"{told} (a guess for {counted(borrowed, 'run')} unlike any that has started)"
    return told


def table(rows: list[Standing], bars: bool = False) -> Table:
    grid = Table("run", "id", "state", "done", "left", *[""] * bars, box=None, pad_edge=False)
    for row in rows:
        left = clock(row.seconds_left) + "?" * row.borrowed if row.seconds_left else ""
        bar = [ProgressBar(1, row.share, width=20)] * bars
        grid.add_row(row.job.title, row.job.spec.id, row.state, f"{row.share:.0%}", left, *bar)
    return grid


@contextmanager
def watching(at_once: int) -> Iterator[Callable[[list[Standing]], None]]:
    """A live table in a terminal. In a log, a line for each change and one a minute."""
    logged, states = 0.0, ""

    def log(rows: list[Standing]) -> None:
        nonlocal logged, states
        now = " ".join(row.state for row in rows)
        if now != states or time.monotonic() - logged > LOG_SECONDS:
            logged, states = time.monotonic(), now
            running = [f"{r.job.title} {r.share:.0%}" for r in rows if r.state == "running"]
            console.print("  " + "; ".join([*running, summary(rows, at_once)]))

    def draw(rows: list[Standing]) -> None:
        shown = rows if len(rows) <= MOST_ROWS else [r for r in rows if r.state == "running"]
        grid = Table.grid()
        grid.add_row(table(shown, bars=True))
        grid.add_row(summary(rows, at_once))
        live.update(grid, refresh=True)

    if not console.is_terminal:
        yield log
        return
    with Live(console=console, auto_refresh=False) as live:
        yield draw
