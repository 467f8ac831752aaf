"""Finds whole numbers at which two costs meet their targets. It knows nothing of models.

A model's costs are close to power laws in its widths and depth. So each round fits one at the
current point, draws many lattice points that the fit puts on target, and measures the likeliest.
"""

import time
from collections.abc import Callable, Iterator

import numpy as np

from cnnvit.metrics import Array

Point = tuple[int, ...]
Costs = tuple[int, int]
Measure = Callable[[Point], Costs | None]  # None where the numbers make no model

ROUNDS = 100
DRAWS = 500
# Parameters and MACs rise almost together, so meeting both can ask for a leap. These hold it back.
DAMPINGS = (1e-5, 1e-3, 1e-2, 1e-1)
TRIES = 2  # for each damping in a round
LONGEST_STEP = 64
REACH = 16  # no number moves further than by this factor, so that no huge model is built


def gap(costs: Costs, targets: Array) -> float:
    """The largest share by which one exceeds another, among `costs` and the rows of `targets`.

    A target of NaN is no target.
    """
    both = np.vstack([targets, costs])
    return float((np.nanmax(both, axis=0) / np.nanmin(both, axis=0)).max() - 1)


def search(
    measure: Measure, start: Point, targets: Array, tolerance: float, seconds: float
) -> tuple[Point, Costs]:
    """The first point within the tolerance, or else the nearest. `start` must make a model."""
    deadline = time.monotonic() + seconds
    seen: dict[Point, Costs | None] = {}
    made: dict[Point, Costs] = {}
    for point in _proposals(start, targets, seen, made):
        if point not in seen:
            seen[point] = costs = measure(point)
            if costs:
                made[point] = costs
            if (costs and gap(costs, targets) <= tolerance) or time.monotonic() > deadline:
                break
    return min(made.items(), key=lambda item: gap(item[1], targets))


def _moved(point: Point, place: int, by: int) -> Point:
    return (*point[:place], point[place] + by, *point[place + 1 :])


def _proposals(
    start: Point, targets: Array, seen: dict[Point, Costs | None], made: dict[Point, Costs]
) -> Iterator[Point]:
    """The caller puts each point into `seen`, and into `made` if it is a model, before the next."""
    yield start
    steps = np.zeros(len(start), int)  # a width may have to be a multiple of the heads
    for place in range(len(start)):
        for step in range(1, LONGEST_STEP + 1):
            moved = _moved(start, place, step)
            yield moved
            if moved in made:
                steps[place] = step if made[moved] != made[start] else 0
                break
    if not steps.any():
        return
    aimed = ~np.isnan(targets[0])
    goal = np.log(targets.min(axis=0) * targets.max(axis=0))[aimed] / 2
    rng, here, visited = np.random.default_rng(0), start, set()
    for number in range(ROUNDS):
        visited.add(here)
        slopes = np.zeros((len(start), 2))
        for place in map(int, np.flatnonzero(steps)):
            moved = _moved(here, place, int(steps[place]))
            yield moved
            if moved in made:
                rise = np.log(np.divide(made[moved], made[here]))
                slopes[place] = rise / np.log(moved[place] / here[place])
        miss = np.log(made[here])[aimed] - goal
        spread = min(0.5, 0.05 * (1 + number))  # near the user's own shape first
        for damping in DAMPINGS:
            moves = rng.normal(0, spread * rng.random((DRAWS, 1)), (DRAWS, len(here))) * (steps > 0)
            drawn = _settle(moves, here, start, steps, slopes[:, aimed], miss, damping)
            yield from [point for point in drawn if point not in seen][:TRIES]
        here = min(sorted(made.keys() - visited), key=lambda p: gap(made[p], targets), default=here)


def _settle(
    moves: Array,
    here: Point,
    start: Point,
    steps: Array,
    slopes: Array,
    miss: Array,
    damping: float,
) -> list[Point]:
    """Random moves, in logarithms -> lattice points, those first that the fit puts on target.

    Coarse numbers, such as a depth, are rounded first, and the finer ones make up for that.
    """
    points, loose = np.tile(here, (len(moves), 1)), steps > 0
    for place in np.argsort(-steps / here, kind="stable")[: loose.sum()]:
        own = slopes[loose]
        inverse = np.linalg.solve(own.T @ own + damping * np.eye(len(miss)), own.T)
        moves[:, loose] -= (miss + moves @ slopes) @ inverse
        wanted = here[place] * np.exp(moves[:, place].clip(-0.7, 0.7))
        wanted = wanted.clip(start[place] / REACH, start[place] * REACH)
        strides = np.rint((wanted - here[place]) / steps[place]).astype(int)
        points[:, place] += np.maximum(strides, -((here[place] - 1) // steps[place])) * steps[place]
        moves[:, place], loose[place] = np.log(points[:, place] / here[place]), False
    # The fit is worse far away, so a long move counts against a point.
    error = np.abs(miss + moves @ slopes).max(axis=1) + damping**0.5 * (moves**2).sum(axis=1)
    return list(dict.fromkeys(map(tuple, points[np.argsort(error, kind="stable")].tolist())))
