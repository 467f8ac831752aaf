"""A linear head on fixed features: logistic regression, with its strength cross-validated."""

import warnings

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedGroupKFold
from threadpoolctl import ThreadpoolController

from cnnvit.metrics import Array, balancing, log_prior, log_softmax

FOLDS = 5
STRENGTHS = (3, 15, 75, 375)  # scikit-learn's C, for features of length 1
THREADS = ThreadpoolController()
NEVER = -30.0  # the logit of a class that had no image to learn from


def fit_heads(
    features: Array, labels: Array, classes: int, strengths: tuple[float, ...]
) -> list[tuple[Array, Array]]:
    """For each strength, the (classes, features) weights and the biases, for features as given.

    As in training, uneven classes' frequencies are left out of the logits.
    """
    mean, deviation = features.mean(axis=0), features.std(axis=0)
    scale = deviation + 0.1 * deviation.mean() + 1e-12  # a nearly dead feature must not be blown up
    scale *= max(1e-6, np.linalg.norm(deviation / scale))
    scaled, known, heads = (features - mean) / scale, np.unique(labels), []
    regression = LogisticRegression(warm_start=True, max_iter=200, tol=3e-4)
    for strength in strengths:
        weight, bias = np.zeros((classes, len(mean)), np.float32), np.full(classes, NEVER, "f")
        bias[known] = 0
        if known[1:].size:
            # NumPy's, SciPy's and torch's threads would spin against each other. The warnings are
            # of few images, or of slow convergence.
            with THREADS.limit(limits=1), warnings.catch_warnings(action="ignore"):
                regression.set_params(C=strength).fit(scaled, labels)
            fitted = known[-len(regression.coef_) :]  # of two classes, only the second has a row
            weight[fitted], bias[fitted] = regression.coef_ / scale, regression.intercept_
        heads.append(
            (weight, bias - weight @ mean - np.array(log_prior(labels, classes) or 0, "f"))
        )
    return heads


def cross_validate(
    features: Array, labels: Array, families: Array, classes: int
) -> tuple[Array, float]:
    """Each image's logits from a head that never saw its family, and the strength of those."""
    logits = np.zeros((len(STRENGTHS), len(labels), classes), np.float32)
    count = min(FOLDS, len(set(families)), np.bincount(labels).max())
    with warnings.catch_warnings(action="ignore"):  # of a class with fewer images than folds
        folds = list(StratifiedGroupKFold(max(2, count)).split(features, labels, families))
    for taught, held in folds:
        heads = fit_heads(features[taught], labels[taught], classes, STRENGTHS)
        logits[:, held] = [features[held] @ weight.T + bias for weight, bias in heads]
    rows, weights = np.arange(len(labels)), balancing(labels)
    best = int(np.argmax([log_softmax(each)[rows, labels] @ weights for each in logits]))
    return logits[best], STRENGTHS[best]
