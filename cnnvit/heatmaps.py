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
GLOW = (255, 200, 0)
DIMMED = 0.55  # the brightness of the parts that hold no evidence
FULL_GLOW = 0.5  # a loss of log-odds. A map that stays under it is faint, since it shows little.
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
    lost = (log_odds[0] - log_odds[1:]).clip(min=0).reshape(grid + 1, grid + 1)

    distances = np.abs(np.arange(size)[:, None] + 0.5 - centres)
    bilinear = (1 - distances / reach).clip(min=0)
    return bilinear @ lost @ bilinear.T / max(FULL_GLOW, lost.max())


def overlay(photo: Image.Image, evidence: NDArray[Any]) -> Image.Image:
    """The photo, dimmed except where the evidence is, which glows."""
    scale = HEATMAP_SIDE / max(photo.size)
    shape = max(1, round(scale * photo.width)), max(1, round(scale * photo.height))
    pixels = np.asarray(photo.convert("RGB").resize(shape), np.float32)
    stretched = Image.fromarray(evidence.astype(np.float32)).resize(shape)
    strength = np.asarray(stretched).clip(0, 1)[..., None]
    lit = pixels * (DIMMED + (1 - DIMMED) * strength)
    tint = strength**2 / 2
    return Image.fromarray((lit * (1 - tint) + tint * GLOW).astype(np.uint8))
