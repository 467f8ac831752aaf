"""Shares the cores or GPUs among parallel jobs."""

import json
import math
import os
import subprocess
import sys
from dataclasses import dataclass

import psutil

from cnnvit.errors import Refusal
from cnnvit.records.provenance import cores

HOST_GIB_A_JOB = 2
GPU_GIB_A_JOB = 4
JOBS_A_GPU = 6  # small models are bound by kernel launches, so several fit on a card
# Twice the threads give a job about 1.7 times the speed; twice the jobs give twice the work.
THREAD_EFFICIENCY = 0.8


@dataclass(frozen=True)
class Slot:
    device: str
    threads: int

    def environment(self) -> dict[str, str]:
        limits = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(self.threads))
        return {**os.environ, **limits}


def find_devices() -> dict[str, float]:
    """Each device and its memory in GiB, asked of torch in another process."""
    words = [sys.executable, "-P", "-m", "cnnvit.training.device"]
    answer = subprocess.run(words, capture_output=True, text=True, check=False)
    if answer.returncode:
        raise Refusal(f"PyTorch does not start here:\n{answer.stderr[-1000:]}")
    return json.loads(answer.stdout.splitlines()[-1])


def share(runs: int, devices: dict[str, float], jobs: int | None = None) -> list[Slot]:
    """A slot for each job that runs at once.

    The thread count changes the order of sums, so it must follow from the command and the machine
    alone, never from how far the study has come: a resumed run then has the same weights.
    """
    most = max(1, min(runs, cores(), psutil.virtual_memory().total // 2**30 // HOST_GIB_A_JOB))
    if jobs:
        jobs = max(1, min(jobs, runs))
    elif "cpu" in devices:
        jobs = min(
            range(1, most + 1),
            key=lambda n: math.ceil(runs / n) / (cores() // n) ** THREAD_EFFICIENCY,
        )
    else:
        a_card = max(1, min(JOBS_A_GPU, int(min(devices.values()) // GPU_GIB_A_JOB)))
        jobs = min(most, a_card * len(devices))
    names = list(devices)
    return [Slot(names[job % len(names)], max(1, cores() // jobs)) for job in range(jobs)]
