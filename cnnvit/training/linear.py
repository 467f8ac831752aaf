"""A linear head on fixed features: ridge regression, with every class counting alike.

It has a closed form, so cross-validating its settings takes about a second. On pretrained features
it is about as accurate as logistic regression.
"""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from sklearn.model_selection import StratifiedGroupKFold
from torch import Tensor
from torch.nn.functional import cross_entropy, one_hot

from cnnvit.metrics import Array, balancing

FOLDS = 5
PENALTIES = (0.1, 0.3, 1.0, 3.0, 10.0)  # for features of length 1
EARLIER_SHARES = (0.0, 2 / 3)  # of their squared length, that comes from earlier layers
GAINS = np.geomspace(1, 40, 25).tolist()  # from the regression's scores to logits


class Ridge:
    """Fits any of the images' rows. No label plays a part in how the features are scaled."""

    def __init__(
        self, features: Array, labels: Array, classes: int, widths: Sequence[int], earlier: float
    ) -> None:
        """`widths` divides the features into the model's own, and then those of earlier layers."""
        values = torch.from_numpy(features).float()
        self.labels = labels
        self.targets = one_hot(torch.from_numpy(labels), classes).float()
        self.mean = values.mean(dim=0)
        shares = [1 - earlier] + [earlier / len(widths[1:]) for _ in widths[1:]]
        blocks = zip(shares, values.std(dim=0).split(list(widths)), strict=True)
        self.scale = torch.cat([share**0.5 * _unit_scale(block) for share, block in blocks])
        self.is_read = self.scale > 0
        scaled = ((values - self.mean) * self.scale)[:, self.is_read]
        self.inputs = torch.cat([scaled, torch.ones(len(scaled), 1)], dim=1)
        # With fewer images than features, it is quicker to solve for a weight on each image.
        is_wide = self.inputs.shape[0] < self.inputs.shape[1]
        self.products = self.inputs @ self.inputs.T if is_wide else None

    def solve(self, rows: Array, penalties: Sequence[float]) -> Tensor:
        """(penalties, inputs, classes) coefficients."""
        weights = torch.from_numpy(balancing(self.labels[rows])).float().sqrt()[:, None]
        inputs, targets = weights * self.inputs[rows], weights * self.targets[rows]
        if self.products is None:
            return _solved(inputs.T @ inputs, inputs.T @ targets, penalties)
        products = weights * self.products[rows][:, rows] * weights.T
        return inputs.T @ _solved(products, targets, penalties)

    def scores(self, taught: Array, asked: Array, penalties: Sequence[float]) -> Tensor:
        """(penalties, asked images, classes)."""
        return self.inputs[asked] @ self.solve(taught, penalties)


def _unit_scale(deviations: Tensor) -> Tensor:
    """What standardises a block of features, and gives it a length of about 1."""
    floor = 0.1 * deviations.mean() + 1e-12  # a nearly dead feature must not be blown up
    scale = 1 / (deviations + floor)
    return scale / (deviations * scale).norm().clamp(min=1e-6) * (deviations > 0)


def _solved(matrix: Tensor, right: Tensor, penalties: Sequence[float]) -> Tensor:
    solutions = []
    for penalty in penalties:
        penalised = matrix.clone()
        penalised.diagonal().add_(penalty)
        solutions.append(torch.cholesky_solve(right, torch.linalg.cholesky(penalised)))
    return torch.stack(solutions)


@dataclass(frozen=True)
class Validated:
    """The settings that cross-validation chose, and what they gave."""

    ridge: Ridge
    penalty: float
    gain: float
    loss: float
    logits: Array  # of each image, from a head that never saw its family
    held_out: list[Array]  # each fold's rows

    def answer(self, taught: Array, asked: Array) -> Array:
        """The logits of the `asked` rows, from a head that is fitted to the `taught` ones."""
        return (self.gain * self.ridge.scores(taught, asked, [self.penalty])[0]).numpy()

    def head(self, rows: Array) -> dict[str, Tensor]:
        """The state of an nn.Linear that is fitted to these rows, for the features as given."""
        ridge = self.ridge
        coefficients = self.gain * ridge.solve(rows, [self.penalty])[0].T
        weight = torch.zeros(len(coefficients), len(ridge.scale))
        weight[:, ridge.is_read] = coefficients[:, :-1] * ridge.scale[ridge.is_read]
        return {"weight": weight, "bias": coefficients[:, -1] - weight @ ridge.mean}


def cross_validate(
    features: Array, labels: Array, families: Array, classes: int, widths: Sequence[int]
) -> Validated:
    """Chooses the features, the penalty and the gain with the least balanced loss."""
    count = min(FOLDS, len(set(families)), np.bincount(labels).max())
    with warnings.catch_warnings(action="ignore"):  # of a class with fewer images than folds
        folds = list(StratifiedGroupKFold(max(2, count)).split(features, labels, families))
    folds = [(taught, held) for taught, held in folds if len(taught) and len(held)]
    held_out = [held for _, held in folds]

    tried = []
    for earlier in EARLIER_SHARES if widths[1:] else EARLIER_SHARES[:1]:
        ridge = Ridge(features, labels, classes, widths, earlier)
        scores = torch.zeros(len(PENALTIES), len(labels), classes)
        for taught, held in folds:
            scores[:, held] = ridge.scores(taught, held, PENALTIES)
        for penalty, own in zip(PENALTIES, scores, strict=True):
            loss, gain = min((_loss(gain * own, labels), gain) for gain in GAINS)
            tried.append(Validated(ridge, penalty, gain, loss, (gain * own).numpy(), held_out))
    return min(tried, key=lambda each: each.loss)


def _loss(logits: Tensor, labels: Array) -> float:
    """Smoothed by one image, so that a set without mistakes does not ask for certainty."""
    true, smoothing = torch.from_numpy(labels), 1 / len(labels)
    losses = cross_entropy(logits, true, reduction="none", label_smoothing=smoothing)
    return float(np.mean(losses.numpy() * balancing(labels)))
