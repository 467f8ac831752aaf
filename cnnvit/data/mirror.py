"""Finds out whether a mirror changes an image's label, as with left and right, or b and d."""

from pathlib import Path

import numpy as np
import pandas as pd

from cnnvit.data.features import mirrored_features
from cnnvit.metrics import Array

IMAGES_A_CLASS, FOLDS = 30, 5
LEAST_LOSS = 0.4  # of a class's recall. Real photos lose up to a quarter, and arrows nearly all.
DEVIATIONS = 3  # of the sign test, so that a few images decide nothing


def changes_label(folder: Path, hashes: Array, labels: Array, families: Array) -> bool:
    """Whether a linear classifier of these images no longer knows some class in a mirror."""
    images = pd.DataFrame({"label": labels, "family": families})
    images = images.iloc[np.unique(hashes, return_index=True)[1]]  # by hash, which is at random
    images = images.drop_duplicates().groupby("label").head(IMAGES_A_CLASS)
    labels, rows = images["label"].to_numpy(), images.index.to_numpy()
    features = mirrored_features(folder, hashes[rows]).astype(float)
    features /= features.std(axis=(0, 1)) * np.sqrt(features.shape[2]) + 1e-6

    folds = pd.factorize(images["family"])[0] % FOLDS
    right = np.zeros((len(rows), 2), int)
    for fold in np.unique(folds):
        held = folds == fold
        if not held.all():
            answers = _ridge(features[~held, 0], labels[~held], features[held])
            right[held] = answers == labels[held, None]
    lost = right[:, 0] - right[:, 1]
    net, changed = np.bincount(labels, lost), np.bincount(labels, np.abs(lost))
    is_large = net > LEAST_LOSS * np.bincount(labels)
    return bool((is_large & (net >= DEVIATIONS * np.sqrt(changed))).any())


def _ridge(features: Array, labels: Array, asked: Array) -> Array:
    """The classes that a ridge regression gives to `asked`, whose last axis has the features."""
    mean = features.mean(axis=0)
    centred, targets = features - mean, labels[:, None] == np.arange(labels.max() + 1)
    weights = np.linalg.solve(centred.T @ centred + np.eye(len(mean)), centred.T @ targets)
    return np.asarray(((asked - mean) @ weights).argmax(axis=-1))
