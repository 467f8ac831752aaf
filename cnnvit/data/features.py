"""A small pretrained model's features of a data set's previews, cached by pixel hash."""

from collections.abc import Callable
from functools import cache
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from tqdm import tqdm

from cnnvit import places
from cnnvit.data.decoding import PREVIEW_PIXELS, previews
from cnnvit.data.kept import fill, keep
from cnnvit.errors import Refusal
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
    return places.cache() / "related-v2"  # Raise it with any change to features or links.


def _cached(
    folder: Path, hashes: Array, compute: Callable[[Any], Array], shape: tuple[int, ...]
) -> Array:
    store = stored_folder() / compute.__name__.strip("_")
    features = np.empty((len(hashes), *shape), np.float16)
    rows = np.flatnonzero(~fill(features, store, hashes))
    files = previews(folder, hashes[rows])
    with tqdm(desc="Comparing images", total=len(rows), disable=None, leave=False) as bar:
        for start in range(0, len(rows), IMAGES_A_FILE):
            part = rows[start : start + IMAGES_A_FILE]
            features[part] = _computed(compute, [next(files) for _ in part])
            keep(store, hashes[part], features[part])
            bar.update(len(part))
    return features


def _computed(compute: Callable[[Any], Array], files: list[BytesIO]) -> Array:
    settings = _model().pretrained_cfg
    import torch

    from cnnvit.models.threads import side_by_side

    mean, deviation = (255 * torch.tensor(settings[key]) for key in ("mean", "std"))
    size = (PREVIEW_PIXELS, PREVIEW_PIXELS)

    def batch(start: int) -> Array:
        images = map(Image.open, files[start : start + BATCH])
        resized = (image.resize(size, Image.Resampling.BILINEAR) for image in images)
        pixels = np.stack([np.asarray(image) for image in resized])
        return compute(((torch.from_numpy(pixels) - mean) / deviation).permute(0, 3, 1, 2))

    return np.concatenate(list(side_by_side(batch, range(0, len(files), BATCH))))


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
    from timm.layers.conv_bn_act import ConvNormAct

    with torch.random.fork_rng(devices=[]):  # The caller's random numbers stay as they were.
        model = timm.create_model(MODEL, True, num_classes=0, pretrained_cfg_overlay=weights)
    for layer in model.eval().modules():  # With BatchNorm folded in, it runs faster.
        if isinstance(layer, ConvNormAct):
            layer.conv = torch.nn.utils.fuse_conv_bn_eval(layer.conv, layer.bn)
            layer.bn = layer.bn.act
    return model.requires_grad_(False).to(memory_format=torch.channels_last)


def _last(images: Any) -> Array:
    return np.asarray(_model()(images).numpy())


def _mirrored(images: Any) -> Array:
    sides = []
    for side in (images, images.flip(3)):
        stages = _model().forward_intermediates(
            side, MIDDLE_STAGES, stop_early=True, intermediates_only=True
        )
        means = [stage.mean((2, 3)).numpy() for stage in stages]
        maxima = [stage.amax((2, 3)).numpy() for stage in stages]
        sides.append(np.hstack(means + maxima))
    return np.stack(sides, axis=1)
