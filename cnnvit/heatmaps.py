"""Where the evidence for an answer lies. The report and every export share this code.

Each part of the image is covered in turn, so it needs only the logits, and suits any model.
"""

from collections.abc import Callable
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

COVERED_BATCH = 8
MOST_OPACITY = 0.6
STRONG = 0.5  # a loss of log-odds. A map that stays under it is faint, since it shows little.
HEATMAP_SIDE = 640


def heatmap(
    model: Callable[[Any], Any], image: NDArray[Any], label: int, grid: int = 8
) -> NDArray[Any]:
    """A (3, size, size) normalised image -> (size, size) evidence for a class, from 0 to 1.

    `model` maps a NumPy batch to logits, and is given 1 + (grid + 1)² images.
    """
    size = image.shape[-1]
    centres = np.linspace(0, size, grid + 1)
    reach = size / grid
    spans = [slice(max(0, round(centre - reach)), round(centre + reach)) for centre in centres]
    # The image's own usual colour: a grey square could itself look like a defect.
    cover = np.median(image, axis=(1, 2), keepdims=True)
    versions = np.repeat(image[None], 1 + len(spans) ** 2, axis=0)
    for version, (rows, columns) in zip(versions[1:], product(spans, spans), strict=True):
        version[:, rows, columns] = cover

    batches = np.split(versions, range(COVERED_BATCH, len(versions), COVERED_BATCH))
    logits = np.concatenate([np.asarray(model(batch), np.float64) for batch in batches])
    log_odds = logits[:, label] - np.logaddexp.reduce(np.delete(logits, label, axis=1), axis=1)
    lost = log_odds[0] - log_odds[1:]
    usual = max(0, np.median(lost))  # what a cover costs anywhere
    lost = (lost - usual).clip(min=0).reshape(grid + 1, grid + 1)

    distances = np.abs(np.arange(size)[:, None] + 0.5 - centres)
    bilinear = (1 - distances / reach).clip(min=0)
    return bilinear @ lost @ bilinear.T / max(STRONG, lost.max())


def overlay(photo: Image.Image, evidence: NDArray[Any]) -> Image.Image:
    """The photo, tinted red where there is some evidence, and yellow where there is most."""
    shown = photo.convert("RGB")
    shown.thumbnail((HEATMAP_SIDE, HEATMAP_SIDE))
    stretched = Image.fromarray(evidence.astype(np.float32)).resize(shown.size)
    strength = np.asarray(stretched).clip(0, 1)[..., None]
    colour = np.array([255, 0, 0]) + strength**3 * [0, 220, 0]
    opacity = MOST_OPACITY * strength
    return Image.fromarray(((1 - opacity) * np.asarray(shown) + opacity * colour).astype(np.uint8))
