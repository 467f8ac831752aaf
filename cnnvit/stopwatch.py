"""Times models in turns, and reads peak memory. A study and every export share this code."""

import time
import timeit
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

Model = Callable[[Any], Any]  # (batch, 3, size, size) float32, normalised -> logits
TURNS = 5  # so that a slow moment on the machine falls on every model alike
SLOWED = 1.3  # times the gauge's best reading
PATIENCE = 120  # seconds at most for taking slow turns again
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
    return sorted(timeit.repeat(lambda: sum(range(10_000)), number=1, repeat=5))[2]


class _Turn(NamedTuple):
    gauges: list[float]  # before, between and after the two kinds of sample
    single: list[float]
    batched: list[float]


def take_turns(
    openers: Sequence[Callable[[], Model]], size: int, warmups: int, repeats: int
) -> list[dict[str, Any]]:
    """Each model's batch-1 times and its throughput. Only one is open at a time.

    A turn during which the machine was slow is taken again. The gauge alone decides that, never
    the model's own times, so a model that is erratic in itself stays so.
    """
    import numpy as np

    batch = np.random.default_rng(0).standard_normal((BATCH, 3, size, size), "f")

    def take(turn: int, place: int) -> _Turn:
        model, before = openers[place](), _gauge()
        single = _milliseconds(model, batch[:1], warmups, len(range(turn, repeats, TURNS)))
        between, batched = _gauge(), _milliseconds(model, batch, 1, 1)
        return _Turn([before, between, _gauge()], single, batched)

    started = time.perf_counter()
    turns = {key: take(*key) for key in product(range(TURNS), range(len(openers)))}
    deadline = time.perf_counter() + min(4 * (time.perf_counter() - started), PATIENCE)
    while time.perf_counter() < deadline:
        calm = SLOWED * min(min(turn.gauges) for turn in turns.values())
        key = next((key for key, turn in turns.items() if max(turn.gauges) > calm), None)
        if key is None:
            break
        if _gauge() <= calm:
            turns[key] = min(turns[key], take(*key), key=lambda turn: max(turn.gauges))

    def summary(own: list[_Turn]) -> dict[str, Any]:
        rate = 1e3 * BATCH / float(np.median([turn.batched for turn in own]))
        samples = [ms for turn in own for ms in turn.single]
        return {"samples_ms": samples, "images_per_second": round(rate, 1)}

    return [summary([turns[t, place] for t in range(TURNS)]) for place in range(len(openers))]


def own_peak_mib() -> float | None:
    """Linux's getrusage would count the parent's memory too. Windows has neither."""
    with suppress(OSError):
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 2**10
    with suppress(ImportError):
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    return None
