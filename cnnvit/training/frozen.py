"""A frozen model's features of some images. Each photo's are computed once, and cached."""

import shutil
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, closing

import numpy as np
import torch
from torch import nn

from cnnvit import places
from cnnvit.data.dataset import Split
from cnnvit.data.kept import fill, keep
from cnnvit.errors import Refusal
from cnnvit.metrics import Array
from cnnvit.models.pooled import head_of, widths_of
from cnnvit.models.threads import side_by_side
from cnnvit.study.fingerprint import digest
from cnnvit.study.identity import Job
from cnnvit.training.device import Machine
from cnnvit.training.fast.layers import accelerated, place
from cnnvit.training.linear import Validated, cross_validate
from cnnvit.training.loop import predict
from cnnvit.training.probes import fed_recipe
from cnnvit.training.remembering import image_keys

BATCH, GPU_BATCH = 8, 64  # a CPU is fastest on as few as stay in its cache
SAME = 0.1  # how far a feature vector may move, of its length, between machines


def passing(head: nn.Module) -> AbstractContextManager[object]:
    """Inside, the head hands on its input in place of its logits."""
    return head.register_forward_hook(lambda _, inputs, logits: inputs[0])


class Frozen:
    """The images are numbered through the splits, in the order given."""

    def __init__(
        self, job: Job, splits: Sequence[Split], model: nn.Module, machine: Machine
    ) -> None:
        self.recipe, self.machine, self.classes = fed_recipe(job), machine, job.dataset.classes
        self.model = place(model, machine, self.recipe.image_size)
        self.head = head_of(model, self.classes)
        self.widths = widths_of(model, self.head)
        self.images = [(split, place) for split in splits for place in range(len(split))]
        self.keys = np.concatenate([image_keys(split) for split in splits])
        self.labels = np.concatenate([split.labels for split in splits])
        self.families = np.concatenate([split.families[split.rows] for split in splits])

        network = job.spec.model_dump(include={"model", "args", "source", "weights", "pooled"})
        fed = self.recipe.model_dump(include={"image_size", "mean", "std"})
        self.folder = places.cache() / "features" / digest([network, fed, machine.precision])[:16]
        self.features = np.zeros((len(self.labels), self.head.in_features), np.float32)
        self.is_known = fill(self.features, self.folder, self.keys)
        self._check()

    def _pixels(self, rows: Array) -> torch.Tensor:
        images = [split[place].images for split, place in map(self.images.__getitem__, rows)]
        return torch.from_numpy(np.concatenate(images))

    def _outputs(self, rows: Array) -> Array:
        return predict(self.model, self._pixels(rows), self.recipe, self.machine, len(rows)).numpy()

    def _check(self) -> None:
        """That the head alone makes the logits, and that kept features are still this network's."""
        rows = np.argsort(~self.is_known, kind="stable")[:2]
        seen: list[torch.Tensor] = []
        with self.head.register_forward_hook(lambda _, x, y: seen.extend([x[0], y])):
            logits = self._outputs(rows)
        if len(seen) != 2 or not np.array_equal(seen[1].cpu().float().flatten(1), logits):
            raise Refusal("its logits are not those of one linear layer, so no head can be fitted.")
        now = seen[0].cpu().float().flatten(1).numpy()
        moved = (self.features[rows] - now)[self.is_known[rows]]
        if np.linalg.norm(moved) > SAME * np.linalg.norm(now):
            shutil.rmtree(self.folder, ignore_errors=True)
            self.is_known[:] = False

    def extend(self, rows: Array) -> Iterator[int]:
        """Computes the features that these images lack, and yields how many have them."""
        lacking = rows[~self.is_known[rows]]
        at_once = BATCH if self.machine.device.type == "cpu" else GPU_BATCH
        batches = [lacking[first : first + at_once] for first in range(0, len(lacking), at_once)]
        results = side_by_side(self._outputs, batches, self.machine.device.type)
        try:
            with accelerated(self.model, self.machine), passing(self.head), closing(results):
                for batch, features in zip(batches, results, strict=True):
                    if not np.isfinite(features).all():
                        raise Refusal("its features are not numbers. Try CNNVIT_PRECISION=fp32.")
                    self.features[batch] = features.reshape(len(batch), -1)
                    self.is_known[batch] = True
                    yield int(self.is_known[rows].sum())
        finally:  # so that an interrupt loses nothing
            done = lacking[self.is_known[lacking]]
            if len(done):
                keep(self.folder, self.keys[done], self.features[done])

    def complete(self) -> Array:
        """Every image's features."""
        for _ in self.extend(np.arange(len(self.labels))):
            pass
        return self.features

    def cross_validate(self, rows: Array) -> Validated:
        """Of images that have their features."""
        known = self.features[rows], self.labels[rows], self.families[rows]
        return cross_validate(*known, self.classes, self.widths)

    def logits(self) -> Array:
        """Every image's, from the head that the model has now."""
        weight, bias = (each.detach().cpu().numpy() for each in (self.head.weight, self.head.bias))
        return np.asarray(self.complete() @ weight.T + bias)
