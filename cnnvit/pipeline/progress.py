"""Shows how far a step has come, in a terminal, a notebook or a log."""

import sys
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Self

from tqdm import tqdm

WATCH_SECONDS = 1
LOG_SECONDS = 60


class ProgressLine:
    """One bar that is redrawn. A log gets a line for each new state, and one a minute."""

    def __init__(self) -> None:
        self.is_live = sys.stdout.isatty() or type(sys.stdout).__module__.startswith("ipykernel")
        layout = "{percentage:3.0f}% |{bar:12}| {desc}"
        self.bar = tqdm(
            total=1, file=sys.stdout, bar_format=layout, leave=False, disable=not self.is_live
        )
        self.logged = time.monotonic()
        self.state: object = None

    def show(self, share: float, text: str, state: object = None) -> None:
        if self.is_live:
            self.bar.n = share
            self.bar.set_description_str(text)
        elif state != self.state or time.monotonic() - self.logged > LOG_SECONDS:
            self.logged, self.state = time.monotonic(), state
            print(f"  {text}")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.bar.close()


def watch(notebook: Future[None], count: Callable[[], tuple[int, int]]) -> None:
    """Waits for the notebook. `count` gives how much of how much is done."""
    with ProgressLine() as line:
        while not wait([notebook], WATCH_SECONDS).done:
            done, total = count()
            if total:
                line.show(done / total, f"{done:,} of {total:,}")
    notebook.result()
