"""One contestant in a process of its own, since allocator and thread settings are process-wide.

It trains for a number of seconds whenever one arrives on its input, and answers with its rate.
"""

import os
import sys
import time

import torch

from benchmarks.contestants import CONTESTANTS
from cnnvit.data.dataset import open_dataset
from cnnvit.models.budget import build_arch
from cnnvit.study.datasets import DataName
from cnnvit.study.load import load_study
from cnnvit.training.device import choose_machine

WARM_UP_STEPS = 3


def main(contestant: str, study_name: str, arch: str, data: str, workers: str) -> None:
    study, machine = load_study(study_name), choose_machine()
    dataset = open_dataset(DataName.model_validate_json(data), study.recipe)
    steps, started, seconds = -WARM_UP_STEPS, 0.0, 0.0

    def tick() -> bool:
        nonlocal steps, started, seconds
        steps += 1
        if steps < 0 or time.perf_counter() - started < seconds:
            return False
        machine.synchronise()
        print(steps * study.recipe.batch_size / (time.perf_counter() - started), flush=True)
        line = sys.stdin.readline()
        steps, started, seconds = 0, time.perf_counter(), float(line or 0)
        return not line

    train = dataset.splits["train"]
    train = train[: len(train) - len(train) % study.recipe.batch_size]  # every step a full batch
    torch.manual_seed(os.getpid())
    model = build_arch(study, arch, len(dataset.classes))
    examples = torch.from_numpy(train.images), torch.from_numpy(train.labels)
    CONTESTANTS[contestant](model, examples, study.recipe, machine, int(workers), tick)


if __name__ == "__main__":
    main(*sys.argv[1:])
