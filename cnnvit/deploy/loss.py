"""Whether an int8 file is as accurate as the model, judged soundly from a few hundred images."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cnnvit.evaluation.evaluate import fit_temperature
from cnnvit.metrics import Array, log_softmax

MAX_LOST = 0.01
# Well under that, since what any one set of images shows lies to either side of the expectation.
MAX_EXPECTED = MAX_LOST / 3


@dataclass(frozen=True)
class Loss:
    """In shares of the images. A negative one is a gain."""

    counted: float  # from the labels
    standard_error: float  # of `counted`, if a changed answer were as likely better as worse
    expected: float  # from how far the probabilities moved

    @property
    def is_small(self) -> bool:
        """The count overrules the expectation only where chance cannot explain it."""
        is_proven = round(self.counted, 9) >= MAX_LOST and self.counted > 2 * self.standard_error
        return self.expected < MAX_EXPECTED and not is_proven


def top1_loss(before: Array, after: Array, labels: Array, log_prior: Sequence[float] = ()) -> Loss:
    """Of (images, classes) logits, when they change from `before` to `after`.

    An error e in the gap between two logits changes the answer where the gap is below e, and a
    calibrated model was right there by only half the gap. Summed over images, that comes to half
    the Kullback-Leibler divergence. Every image adds to that, and not just the few that changed.
    """
    was_right = before.argmax(axis=1) == labels
    is_right = after.argmax(axis=1) == labels
    temperature = fit_temperature(before, labels, log_prior)
    log_before = log_softmax(before / temperature)
    log_after = log_softmax(after / temperature)
    divergences = (np.exp(log_before) * (log_before - log_after)).sum(axis=1)
    return Loss(
        counted=float(was_right.mean() - is_right.mean()),
        standard_error=float(np.sqrt((was_right != is_right).sum()) / len(labels)),
        expected=float(np.nan_to_num(divergences.mean() / 2, nan=1)),
    )
