"""Reads the official CIFAR-10-C and CIFAR-100-C files."""

from pathlib import Path

import numpy as np

from cnnvit.data.pixels import resize
from cnnvit.errors import Refusal
from cnnvit.metrics import Array, spread
from cnnvit.study.stages import OFFICIAL_FAMILIES, SEVERITIES


def _load(path: Path) -> Array:
    try:
        return np.load(path, mmap_mode="r", allow_pickle=False)
    except (OSError, ValueError, EOFError) as error:
        raise Refusal(
            f"evaluation.official_corruptions: cannot read {path} ({error}). It must name the "
            "unpacked folder, with labels.npy and one .npy file for each family."
        ) from None


def check_official(folder: Path, test_labels: Array) -> Array:
    """The labels of one severity's images, if the folder is whole and made from this test set."""
    labels, count = _load(folder / "labels.npy"), len(test_labels)
    first = np.asarray(labels[:count], dtype=np.int64)
    repeats = np.array_equal(labels, np.tile(first, len(SEVERITIES)))
    if not (repeats and np.array_equal(np.sort(first), test_labels)):
        raise Refusal(f"{folder / 'labels.npy'} belongs to another data set than this study's.")
    for family in OFFICIAL_FAMILIES:
        path = folder / f"{family}.npy"
        images = _load(path)
        if images.dtype != np.uint8 or images.shape != (len(labels), 32, 32, 3):
            raise Refusal(f"{path} must hold {len(labels):,} uint8 images of 32x32x3.")
    return first


def read_official(
    folder: Path, family: str, severity: int, labels: Array, count: int | None, size: int
) -> tuple[Array, Array]:
    """Images and labels. The files are in another order than ours, so these are sorted by class."""
    rows = np.argsort(labels, kind="stable")[spread(len(labels), count)]
    images = _load(folder / f"{family}.npy")[(severity - 1) * len(labels) + rows]
    return np.stack([resize(image, size) for image in images]), labels[rows]
