"""A frozen model's features of the training and validation images, and the head fitted to them.

Features are kept in the cache, so the screen and every run of that model compute each once.
"""

import io
import time
from collections.abc import Iterator
from contextlib import suppress
from zipfile import BadZipFile

import numpy as np
import pandas as pd
import torch
from torch import nn

from cnnvit import places
from cnnvit.data.dataset import Dataset
from cnnvit.errors import Refusal
from cnnvit.lock import locked
from cnnvit.metrics import Array
from cnnvit.records.files import write_atomic
from cnnvit.study.fingerprint import digest
from cnnvit.study.identity import Job
from cnnvit.training.device import Machine
from cnnvit.training.fast.layers import accelerated, place
from cnnvit.training.loop import predict
from cnnvit.training.probes import fed_recipe

BATCH, GPU_BATCH = 8, 64  # a CPU is fastest on as few as stay in its cache
SAME = 0.1  # how far a feature vector may move, of its length, between precisions and devices


def head_of(model: nn.Module, classes: int) -> nn.Linear:
    heads = [m for m in model.modules() if isinstance(m, nn.Linear) and m.out_features == classes]
    if not heads or heads[-1].bias is None:
        raise Refusal("its last layer is no nn.Linear with a bias, so no head can be fitted.")
    return heads[-1]


class Frozen:
    """Images are numbered through training and then validation. They are taken in `order`, in
    which the classes take turns, so that the first few hundred are a fair trial."""

    def __init__(self, job: Job, dataset: Dataset, model: nn.Module, machine: Machine) -> None:
        self.splits, self.recipe = (dataset["train"], dataset["validation"]), fed_recipe(job)
        self.model = place(model, machine, self.recipe.image_size)
        self.machine, self.classes = machine, job.dataset.classes
        self.head = head_of(model, self.classes)
        self.labels = np.concatenate([split.labels for split in self.splits])
        self.families = np.concatenate([split.families[split.rows] for split in self.splits])
        turn = pd.Series(self.labels).groupby(self.labels).cumcount()
        self.order = np.argsort(turn.to_numpy(), kind="stable")
        asked = job.spec.model_dump(include={"model", "args", "source", "weights", "data"})
        fed = self.recipe.model_dump(include={"image_size", "mean", "std"})
        self.file = (
            places.cache() / f"features/{digest([asked, fed, dataset.split_digest])[:16]}.npz"
        )
        self.features = np.empty((0, self.head.in_features), np.float32)  # in `order`
        self.seconds = self.strength = 0.0
        with (
            suppress(OSError, ValueError, KeyError, EOFError, BadZipFile),
            np.load(self.file) as kept,
        ):
            then, now = kept["features"][:2], self._compute(self.order[:2])
            if np.linalg.norm(then - now) <= SAME * np.linalg.norm(now):  # or its code has changed
                self.features = kept["features"]
                self.seconds, self.strength = kept["notes"].tolist()

    def _compute(self, rows: Array) -> Array:
        (train, held), seen = self.splits, []
        images = [(train[n] if n < len(train) else held[n - len(train)]).images for n in rows]
        hook = self.head.register_forward_hook(lambda _, x, y: seen.extend([x[0], y]))
        with hook, accelerated(self.model, self.machine):
            pixels = torch.from_numpy(np.concatenate(images))
            logits = predict(self.model, pixels, self.recipe, self.machine, len(rows))
        if len(seen) != 2 or not torch.equal(seen[1].cpu().flatten(1).float(), logits):
            raise Refusal("its logits are not those of one linear layer, so no head can be fitted.")
        if not seen[0].isfinite().all():
            raise Refusal("its features are not numbers. Try CNNVIT_PRECISION=fp32.")
        return seen[0].flatten(1).float().cpu().numpy()

    def extend(self, count: int) -> Iterator[int]:
        """Computes the features that the first `count` images lack, and yields how many it has."""
        parts, started = [self.features], time.perf_counter()
        at_once = BATCH if self.machine.device.type == "cpu" else GPU_BATCH
        try:
            for first in range(len(self.features), count, at_once):
                parts.append(self._compute(self.order[first : min(first + at_once, count)]))
                yield first + len(parts[-1])
        finally:  # so that an interrupt loses nothing
            if parts[1:]:
                self.features = np.concatenate(parts)
                self.seconds += time.perf_counter() - started
                self._save()

    def _save(self) -> None:
        np.savez(
            content := io.BytesIO(), features=self.features, notes=[self.seconds, self.strength]
        )
        with locked(self.file.with_suffix(".lock")):
            write_atomic(self.file, content.getvalue())

    def cross_validated(self, count: int) -> Array:
        """Whether each of the first `count` images is right, when its fold is held out."""
        from cnnvit.training.linear import cross_validate  # scikit-learn is slow to import

        rows = self.order[:count]
        labels, families = self.labels[rows], self.families[rows]
        logits, strength = cross_validate(self.features[:count], labels, families, self.classes)
        if count == len(self.order):
            self.strength = strength
            self._save()
        return logits.argmax(axis=1) == labels

    def fit(self) -> list[torch.Tensor]:
        """Gives the model a head from the training images. Returns both splits' logits."""
        from cnnvit.training.linear import fit_heads

        list(self.extend(len(self.order)))
        if not self.strength:
            self.cross_validated(len(self.order))
        features, train = self.features[np.argsort(self.order)], self.splits[0]
        ((weight, bias),) = fit_heads(
            features[: len(train)], train.labels, self.classes, (self.strength,)
        )
        self.head.load_state_dict({"weight": torch.tensor(weight), "bias": torch.tensor(bias)})
        return list(torch.tensor(features @ weight.T + bias).tensor_split([len(train)]))
