"""Times models in turns, and reads peak memory. A study and every export share this code."""

import sys
import time
import timeit
from collections.abc import Callable, Sequence
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

Model = Callable[[Any], Any]  # (batch, 3, size, size) float32, normalised -> logits
TURNS = 5  # so that a slow moment on the machine falls on every model alike
SLOWED = 1.3  # times the gauge's best reading
MAX_RETRY_SECONDS = 120  # for taking slow turns again
BATCH = 16  # for throughput


def _milliseconds(model: Model, images: Any, warmups: int, count: int) -> list[float]:
    taken = []
    for _ in range(warmups + count):
        started = time.perf_counter()
        model(images)
        taken.append(round((time.perf_counter() - started) * 1e3, 5))
    return taken[warmups:]


def _gauge() -> float:
    """How long a fixed piece of work takes now. A neighbour on the same core can double it."""
    seconds = timeit.repeat(lambda: sum(range(10_000)), number=1, repeat=5)
    return sorted(seconds)[2]  # the median


class _Turn(NamedTuple):
    best_gauge: float
    worst_gauge: float
    single_ms: list[float]  # one image at a time
    batch_ms: float


def take_turns(
    openers: Sequence[Callable[[], Model]], sizes: Sequence[int], warmups: int, repeats: int
) -> list[dict[str, Any]]:
    """Each model's batch-1 times and its throughput. Only one is open at a time.

    A turn during which the machine was slow is taken again. The gauge alone decides that, never
    the model's own times, so a model that is erratic in itself stays so.
    """

    def take(turn: int, index: int) -> _Turn:
        count = len(range(turn, repeats, TURNS))  # this turn's share of the repeats
        shape = (BATCH, 3, sizes[index], sizes[index])
        batch = np.random.default_rng(0).standard_normal(shape, np.float32)
        model = openers[index]()
        gauges = [_gauge()]
        single_ms = _milliseconds(model, batch[:1], warmups, count)
        gauges.append(_gauge())
        (batch_ms,) = _milliseconds(model, batch, warmups=1, count=1)
        gauges.append(_gauge())
        return _Turn(min(gauges), max(gauges), single_ms, batch_ms)

    started = time.perf_counter()
    turns = {key: take(*key) for key in product(range(TURNS), range(len(openers)))}
    ended = time.perf_counter()
    deadline = ended + min(4 * (ended - started), MAX_RETRY_SECONDS)
    while time.perf_counter() < deadline:
        limit = SLOWED * min(turn.best_gauge for turn in turns.values())
        slowed = [key for key, turn in turns.items() if turn.worst_gauge > limit]
        if not slowed:
            break
        if _gauge() <= limit:
            again = take(*slowed[0])
            if again.worst_gauge < turns[slowed[0]].worst_gauge:
                turns[slowed[0]] = again

    timings = []
    for index in range(len(openers)):
        own = [turns[turn, index] for turn in range(TURNS)]
        samples_ms = [ms for turn in own for ms in turn.single_ms]
        images_per_second = 1e3 * BATCH / float(np.median([turn.batch_ms for turn in own]))
        timings.append({"samples_ms": samples_ms, "images_per_second": round(images_per_second, 1)})
    return timings


def own_peak_mib() -> float | None:
    """The most memory that this process has held; None on Windows."""
    if sys.platform == "linux":  # there, getrusage would count the parent's memory too
        for line in Path("/proc/self/status").read_text(errors="replace").splitlines():
            if line.startswith("VmHWM:"):
                return int(line.split()[1]) / 2**10
    if sys.platform == "darwin":
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    return None
