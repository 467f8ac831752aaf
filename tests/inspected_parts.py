"""Made-up photos of parts. A defect is a small patch at a known place."""

import numpy as np
from PIL import Image

SIDE, PATCH = 24, 5
TINTS = {"good": (0, 0, 0), "rust": (1, 0, -1), "=mould": (-1, 1, 0)}


def part(name, seed, strength=None):
    """The pixels, and the patch's centre as a row and a column. Some patches barely show."""
    rng = np.random.default_rng(seed)
    coarse = rng.integers(90, 160, (4, 4, 1), dtype=np.uint8).repeat(3, axis=2)
    pixels = np.array(Image.fromarray(coarse).resize((SIDE, SIDE), Image.Resampling.BICUBIC), float)
    row, column = rng.integers(SIDE - PATCH + 1, size=2)
    strength = strength or rng.uniform(5, 90)
    pixels[row : row + PATCH, column : column + PATCH] += strength * np.array(TINTS[name])
    pixels += rng.normal(0, 4, pixels.shape)
    return pixels.clip(0, 255).astype(np.uint8), (row + PATCH // 2, column + PATCH // 2)


def save_parts(folder, counts, first_seed=0):
    """In class folders, each image named by its seed."""
    seed = first_seed
    for name, count in counts.items():
        (folder / name).mkdir(parents=True, exist_ok=True)
        for _ in range(count):
            Image.fromarray(part(name, seed)[0]).save(folder / name / f"{seed}.png")
            seed += 1
    return folder
