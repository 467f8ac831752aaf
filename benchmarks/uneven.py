"""Which remedy for uneven classes does best on validation images: python -m benchmarks.uneven DATA

The training images are thinned until each class has 40% of those of the class before it.
"""

import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any
from unittest.mock import patch

import numpy as np
import pandas as pd
import torch
from torch.nn.functional import cross_entropy

import cnnvit
from cnnvit.metrics import balanced_top1, balancing

SEEDS, FALL = (0, 1, 2), 0.4
KEYS = {"image_size": 64, "batch_size": 32, "validation_fraction": 0.3, "crop_padding": 0}
MODELS: dict[str, Any] = {
    "pretrained": ("timm:mobilenetv3_small_100.lamb_in1k", {}, {"epochs": 6, "lr": 1e-3}),
    "scratch": ("cnn", {"widths": [16, 32], "depths": [1, 1]}, {"epochs": 6, "lr": 3e-3}),
}


def main(path: str) -> None:
    rows = []
    for kind, (name, args, keys) in MODELS.items():
        recipe = cnnvit.load_study("demo", recipe=KEYS | keys).recipe
        data = cnnvit.load_data(path, recipe)
        labels = data["train"].labels
        rank = np.argsort(np.argsort(-np.bincount(labels)))[labels]
        place = pd.Series(labels).groupby(labels).cumcount()
        train = data["train"][place < np.maximum(5, np.bincount(labels).max() * FALL**rank)]
        data = replace(data, splits=data.splits | {"train": train})
        share = torch.tensor(np.bincount(train.labels) / len(train), dtype=torch.float32)
        losses: dict[str, Callable[..., Any]] = {
            "none": cross_entropy,
            "weighted loss": partial(cross_entropy, weight=1 / share),
            "adjusted logits": lambda logits, y, p=share: cross_entropy(logits + p.log(), y),
            "even sampling": cross_entropy,
        }
        even = partial(torch.multinomial, torch.tensor(balancing(train.labels)), replacement=True)
        for remedy, seed in ((remedy, seed) for remedy in losses for seed in SEEDS):
            torch.manual_seed(seed)
            model = cnnvit.build_model(name, len(data.classes), image_size=64, **args)
            order = even if remedy == "even sampling" else torch.randperm
            with patch("cnnvit.training.batches.randperm", order):
                cnnvit.fit(model, data, recipe, seed, loss=losses[remedy])
            scores = cnnvit.evaluate(model, data, recipe, "validation")
            found = balanced_top1(scores["label"].to_numpy(), scores["correct"].to_numpy())
            rows.append({"model": kind, "remedy": remedy, "balanced top-1 (%)": 100 * found})
    print(pd.DataFrame(rows).groupby(["model", "remedy"]).agg(["mean", "std"]).round(1))


if __name__ == "__main__":
    main(sys.argv[1])
