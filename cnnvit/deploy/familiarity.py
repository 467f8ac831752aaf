"""Learns what the training images are like, so that an export can turn other images away."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import onnx
import pandas as pd
import torch

from cnnvit.data.dataset import Split
from cnnvit.data.pixels import normalised
from cnnvit.decision import contrast_and_grain, distances, is_unfamiliar, unit_features
from cnnvit.deploy.classifier import open_session
from cnnvit.metrics import Array, spread
from cnnvit.study.recipe import Recipe

REFUSED = 0.02  # of the user's own unseen images
TRAINING_IMAGES, FEWEST_A_CLASS = 600, 10  # that the statistics are taken from
AXES = 32  # More catch hardly any more, and each costs time and 2 bytes a feature.
MOST_LEFT_OUT = 10  # classes, to measure how often an unseen one is caught
FEATURES = "features"


class Seen(NamedTuple):
    """What a file makes of some images."""

    labels: Array
    logits: Array
    features: Array  # the logits, if the file has no other output
    contrast: Array
    grain: Array

    def where(self, kept: Array) -> "Seen":
        return Seen(*(values[kept] for values in self))


@dataclass(frozen=True)
class Familiarity:
    statistics: dict[str, Array]  # for `distances`, as they are stored
    limits: dict[str, float]  # for `is_unfamiliar`

    def refuses(self, seen: Seen) -> Array:
        distance = distances(seen.features, self.statistics)
        return is_unfamiliar(distance, seen.contrast, seen.grain, self.limits)


def with_features(content: bytes) -> bytes:
    """The file with its last linear layer's input as a second output, if it has such a layer."""
    model = onnx.load_from_string(content)
    graph = model.graph
    makers = {name: node for node in graph.node for name in node.output}
    from_images = {"images"}
    for node in graph.node:
        if node.op_type != "Shape" and from_images.intersection(node.input):
            from_images.update(node.output)

    name = "logits"
    while name in makers:
        node = makers[name]
        name = next((each for each in node.input if each in from_images), "")
        if node.op_type in ("Gemm", "MatMul", "DynamicQuantizeLinear"):
            graph.node.append(onnx.helper.make_node("Identity", [name], [FEATURES]))
            output = onnx.helper.make_tensor_value_info(FEATURES, onnx.TensorProto.FLOAT, None)
            graph.output.append(output)
            return model.SerializeToString()
        if node.op_type == "Conv":
            break
    return content


def see(content: bytes, images: Split, recipe: Recipe) -> Seen:
    """One image at a time, as an export does."""
    session = open_session(content, threads=1)

    def look(place: int) -> tuple[Array, Array, float, float]:
        inputs = normalised(images[place].images, recipe.mean, recipe.std)
        outputs = session.run(None, {"images": inputs})
        return outputs[0][0], outputs[-1].ravel(), *contrast_and_grain(inputs[0])

    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        columns = zip(*pool.map(look, range(len(images))), strict=True)
    return Seen(images.labels, *map(np.array, columns))


def training_sample(train: Split) -> Split:
    """Evenly spaced images, and some of every class however rare."""
    is_taken = pd.Series(train.labels).groupby(train.labels).cumcount() < FEWEST_A_CLASS
    return train[np.union1d(np.flatnonzero(is_taken), spread(len(train), TRAINING_IMAGES))]


def fit_familiarity(train: Seen, validation: Seen) -> Familiarity:
    """The limit is set on validation images, since the statistics lie closer to their own."""
    statistics = _statistics(train.features, train.labels)
    ascending = np.sort(distances(validation.features, statistics))
    rank = min(len(ascending), round((1 - REFUSED) * (len(ascending) + 1)))
    limits = {
        "max_distance": float(ascending[rank - 1]),
        "min_contrast": float(np.quantile(train.contrast, 0.005) / 3),
        "max_grain": float(np.quantile(train.grain, 0.995) * 1.5),
    }
    return Familiarity(statistics, limits)


def _statistics(features: Array, labels: Array) -> dict[str, Array]:
    scale = np.sqrt(np.square(features).mean(axis=0))
    scale += 0.1 * scale.mean() + 1e-12  # a nearly dead feature must not be blown up
    unit = unit_features(features, scale)
    classes, own = np.unique(labels, return_inverse=True)
    centres = np.stack([unit[labels == label].mean(axis=0) for label in classes])

    residuals = torch.from_numpy(unit - centres[own])
    _, singular_values, axes = (part.numpy() for part in torch.linalg.svd(residuals, False))
    count = min(AXES, len(axes) // 2)
    variances = np.square(singular_values)
    elsewhere = variances[count:].sum() / (unit.shape[1] - count) + 1e-12
    discounts = variances[:count] / (variances[:count] + elsewhere)
    axes = (axes[:count] * np.sqrt(discounts)[:, None]).astype(np.float16)
    centres = centres.astype(np.float16)
    on_axes = centres.astype(np.float32) @ axes.astype(np.float32).T
    return {"scale": scale, "centres": centres, "axes": axes, "on_axes": on_axes}


def unseen_classes_caught(train: Seen, validation: Seen) -> dict[int, float]:
    """For some classes, the share of their validation images that are refused without them."""
    classes = np.unique(validation.labels)
    caught = {}
    for label in classes[spread(len(classes), MOST_LEFT_OUT)].tolist():
        others = [seen.where(seen.labels != label) for seen in (train, validation)]
        if all(len(seen.labels) for seen in others):
            unseen = validation.where(validation.labels == label)
            caught[label] = float(fit_familiarity(*others).refuses(unseen).mean())
    return caught
