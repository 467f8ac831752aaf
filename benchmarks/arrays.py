"""Times `load_data` and `fit` on arrays against a stock loop, from the arrays to a trained model.

Both train the same small CNN with the same recipe, and validate after each epoch. The images are
random, since their content does not change the time.
"""

import argparse
import os
import tempfile
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader
from torchvision import transforms

import cnnvit
from benchmarks.contestants import Pictures
from cnnvit.metrics import Array
from cnnvit.study.recipe import Recipe
from cnnvit.training.device import choose_machine

CLASSES = 10
WARM_UP_IMAGES = 300


def small_cnn() -> nn.Module:
    torch.manual_seed(0)
    return cnnvit.build_model("cnn", CLASSES, widths=[8, 16, 32], depths=[1, 1, 1])


def random_splits(count: int) -> dict[str, tuple[Array, Array]]:
    """`count` training images, a tenth as many for validation, and a few to test."""
    rng = np.random.default_rng(count)
    sizes = {"train": count, "validation": count // 10, "test": CLASSES}
    return {
        name: (rng.integers(0, 256, (size, 32, 32, 3), np.uint8), np.arange(size) % CLASSES)
        for name, size in sizes.items()
    }


def stock(splits: dict[str, tuple[Array, Array]], recipe: Recipe, workers: int) -> None:
    """A DataLoader with torchvision's transforms, in fp32."""
    device = choose_machine().device
    model = small_cnn().to(device)
    train, validation = (
        Pictures((torch.from_numpy(images), torch.from_numpy(labels)), recipe)
        for images, labels in (splits["train"], splits["validation"])
    )
    validation.transform = transforms.Compose(validation.transform.transforms[-2:])
    batches = DataLoader(train, recipe.batch_size, shuffle=True, num_workers=workers)
    optimiser = torch.optim.AdamW(model.parameters(), recipe.lr, weight_decay=recipe.weight_decay)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, recipe.epochs * len(batches))
    for _ in range(recipe.epochs):
        model.train()
        for images, labels in batches:
            optimiser.zero_grad()
            cross_entropy(model(images.to(device)), labels.to(device)).backward()
            nn.utils.clip_grad_norm_(model.parameters(), recipe.clip_norm)
            optimiser.step()
            schedule.step()
        model.eval()
        with torch.no_grad():
            for images, labels in DataLoader(validation, recipe.batch_size):
                (model(images.to(device)).argmax(1).cpu() == labels).sum().item()


def race(count: int, recipe: Recipe, workers: int, clock: Callable[[], float]) -> dict[str, float]:
    seconds = {}

    def timed(name: str, call: Callable[[], Any]) -> Any:
        started = clock()
        result = call()
        seconds[name] = clock() - started
        return result

    splits = random_splits(count)
    timed("Stock", partial(stock, splits, recipe, workers))
    data = timed("load_data", partial(cnnvit.load_data, splits, recipe))
    timed("fit", partial(cnnvit.fit, small_cnn(), data, recipe))
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.arrays", description=__doc__)
    parser.add_argument("--images", type=int, nargs="+", default=[5_000, 50_000])
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--workers", type=int, default=0, help="of the stock loop's DataLoader")
    parser.add_argument("--cpu-seconds", action="store_true", help="this process's, on a busy host")
    options = parser.parse_args()
    recipe, machine = Recipe(epochs=options.epochs), choose_machine()
    clock = time.process_time if options.cpu_seconds else time.perf_counter
    with tempfile.TemporaryDirectory() as cache:
        os.environ["CNNVIT_CACHE"] = cache
        race(WARM_UP_IMAGES, recipe, options.workers, clock)
        rows = {count: race(count, recipe, options.workers, clock) for count in options.images}
    table = pd.DataFrame(rows).T.rename_axis("Images")
    table["Stock over both"] = table["Stock"] / (table["load_data"] + table["fit"])
    print(f"{machine.hardware}; {machine.precision}; torch {torch.__version__}")
    print(f"Seconds, with {torch.get_num_threads()} threads and {recipe.epochs} epochs:\n")
    print(table.round(2).to_markdown())


if __name__ == "__main__":
    main()
