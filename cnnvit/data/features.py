"""A small pretrained model's features of a data set's previews, cached by pixel hash."""

import uuid
from collections.abc import Callable, Generator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from tqdm import tqdm

from cnnvit import places
from cnnvit.data.decoding import PREVIEW_PIXELS, previews
from cnnvit.data.pixels import normalised
from cnnvit.errors import Refusal, writing
from cnnvit.metrics import Array

MODEL = "mobilenetv4_conv_small.e2400_r224_in1k"
MIDDLE_STAGES = (2, 3)  # The last stage has learnt to ignore mirroring, and these have not.
BATCH = 16  # It fits a CPU's cache.
IMAGES_A_FILE = 2048


class NoModel(Exception):
    """The model could not be fetched. The message says why."""


def last_features(folder: Path, hashes: Array) -> Array:
    """(images, 1280) float16: what the model's classifier sees."""
    return _cached(folder, hashes, _last, (1280,))


def mirrored_features(folder: Path, hashes: Array) -> Array:
    """(images, 2, 320) float16: of each image, and of its mirror image."""
    return _cached(folder, hashes, _mirrored, (2, 320))


def stored_folder() -> Path:
    return places.cache() / "related-v1"  # Raise it with any change to features or links.


def save(path: Path, values: Array) -> None:
    """In one step, so that processes can share the folder without a lock."""
    partial = path.with_name(f"{uuid.uuid4().hex}.partial")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            np.save(file, values)
        partial.replace(path)


def _cached(
    folder: Path, hashes: Array, compute: Callable[[Array], Array], shape: tuple[int, ...]
) -> Array:
    """`hashes` are distinct."""
    record = np.dtype([("hash", hashes.dtype), ("features", np.float16, shape)])
    store = stored_folder() / compute.__name__.strip("_")
    features = np.empty((len(hashes), *shape), np.float16)
    missing = {key: row for row, key in enumerate(hashes.tolist())}
    for file in sorted(store.glob("*.npy")):
        with suppress(OSError, ValueError, EOFError):  # A damaged file's images are computed again.
            stored = np.load(file, mmap_mode="r")
            for place, key in enumerate(stored["hash"].tolist()):
                if key in missing:
                    features[missing.pop(key)] = stored["features"][place]
    rows = np.array(list(missing.values()), np.intp)
    batches = _batches(folder, hashes[rows])
    for start in range(0, len(rows), IMAGES_A_FILE):
        part = rows[start : start + IMAGES_A_FILE]
        for first in range(0, len(part), BATCH):
            features[part[first : first + BATCH]] = compute(next(batches))
        records = np.rec.fromarrays([hashes[part], features[part]], dtype=record)
        save(store / f"{uuid.uuid4().hex}.npy", records)
    batches.close()
    return features


def _batches(folder: Path, hashes: Array) -> Generator[Array, None, None]:
    settings, images = _model().pretrained_cfg, previews(folder, hashes)
    size = (PREVIEW_PIXELS, PREVIEW_PIXELS)
    for start in tqdm(range(0, len(hashes), BATCH), "Comparing images", disable=None, leave=False):
        batch = [next(images) for _ in hashes[start : start + BATCH]]
        pixels = np.stack([image.resize(size, Image.Resampling.BILINEAR) for image in batch])
        yield normalised(pixels, settings["mean"], settings["std"])


@cache
def _model() -> Any:
    """torch takes seconds to import, so that waits until an image needs it."""
    from cnnvit.models.hub import fetch

    try:
        weights = {"file": str(fetch(f"timm/{MODEL}")), "custom_load": False}
    except Refusal as failure:
        raise NoModel(str(failure)) from None

    import timm
    import torch

    with torch.random.fork_rng(devices=[]):  # The caller's random numbers stay as they were.
        model = timm.create_model(MODEL, True, num_classes=0, pretrained_cfg_overlay=weights)
    return model.eval().requires_grad_(False).to(memory_format=torch.channels_last)


def _tensor(images: Array) -> Any:
    import torch

    return torch.from_numpy(images).contiguous(memory_format=torch.channels_last)


def _last(images: Array) -> Array:
    return np.asarray(_model()(_tensor(images)))


def _mirrored(images: Array) -> Array:
    both = _tensor(np.concatenate([images, images[..., ::-1]]))
    stages = _model().forward_intermediates(
        both, MIDDLE_STAGES, stop_early=True, intermediates_only=True
    )
    pooled = [pool(stage.numpy(), axis=(2, 3)) for stage in stages for pool in (np.mean, np.max)]
    return np.stack(np.split(np.hstack(pooled), 2), axis=1)
