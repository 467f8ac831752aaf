"""The arithmetic that every kind of int8 layer shares."""

import numpy as np

from cnnvit.metrics import Array

EIGHT_BITS = 127
# On x86 CPUs without VNNI, two products are summed in 16 bits, which larger weights overflow. The
# accuracy that was measured on one machine would then not hold on another.
SEVEN_BITS = 64
TINY = 1e-12


def rounded(rows: Array, top: int, least_step: Array | float = TINY) -> tuple[Array, Array]:
    """(outputs, ...) weights -> whole numbers up to `top`, and what 1 stands for in each row."""
    largest = np.abs(rows).max(axis=tuple(range(1, rows.ndim)))
    steps = np.maximum(largest / top, least_step).astype(np.float32)
    return np.round(rows / by_row(steps, rows)).astype(np.int8), steps


def by_row(values: Array, weight: Array) -> Array:
    """A value for each output channel, in a shape that multiplies `weight`."""
    return values.reshape(-1, *[1] * (weight.ndim - 1))


def by_column(values: Array, kernel: Array) -> Array:
    """A value for each input channel, in a shape that multiplies a possibly grouped `kernel`."""
    by_group = values.reshape(-1, kernel.shape[1])
    by_output = np.repeat(by_group, len(kernel) // len(by_group), axis=0)
    return by_output.reshape(*by_output.shape, *[1] * (kernel.ndim - 2))


def mean_shift(kernel: Array, whole: Array, steps: Array, input_means: Array) -> Array:
    """What rounding a kernel takes from each output channel, on average. The bias gives it back.

    Unlike the rest of the rounding error, this part does not average out when a map is pooled.
    """
    error = kernel - whole * by_row(steps, kernel)
    return np.asarray((error * by_column(input_means, kernel)).reshape(len(kernel), -1).sum(axis=1))


def equalising(reach: Array) -> Array:
    """What to divide each channel by, so that a quiet one is not rounded away beside a loud one.

    The next layer's weights are multiplied by as much, and they are rounded too. The square root
    shares the unevenness between the two.
    """
    reach = np.maximum(reach, 0.1 * np.median(reach) + 1e-4 * reach.max() + TINY)
    return np.asarray(np.sqrt(reach / reach.max()), np.float32)
