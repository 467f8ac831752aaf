"""Shares the cores or GPUs among parallel jobs."""

import json
import math
import os
import re
import subprocess
import sys
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from cnnvit.errors import Refusal
from cnnvit.pipeline import warm
from cnnvit.records.provenance import cores
from cnnvit.study.identity import Job

HOST_GIB_A_JOB = 2
GPU_GIB_A_JOB = 4
IDLE_GIB = 1.5  # a job without its model and its batch
# Activations kept for an input pixel: 1,500 bytes in `cnn` and 3,700 in `vit`. Library models
# shrink the image first, and keep from 300 (MobileNetV3) to 2,400 (ViT-B/16).
BYTES_A_PIXEL, BUILT_IN_BYTES_A_PIXEL = 2500, 4000
WEIGHT_COPIES = 6  # with the gradients, AdamW's two moments, the best epoch's and a checkpoint
PROCESS_GROUPS, GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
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
    words = warm.python("cnnvit.training.device")
    answer = subprocess.run(words, capture_output=True, errors="replace", check=False)
    if answer.returncode:
        raise Refusal(f"PyTorch does not start here:\n{answer.stderr[-1000:]}")
    *notice, last = answer.stdout.splitlines()
    if isinstance(found := json.loads(last), str):
        raise Refusal(found)
    if notice:
        print(*notice, sep="\n", file=sys.stderr)
    return found


def memory_gib() -> float:
    """What this process may use, under the limits of its cgroups (v1 or v2) and of Slurm."""
    limits = [psutil.virtual_memory().total]
    listed = PROCESS_GROUPS.read_text() if PROCESS_GROUPS.exists() else ""
    for kind, own in re.findall(r"^\d+:(memory|):/(.*)", listed, re.MULTILINE):
        # Slurm limits a group above ours, and a container may see its own as the root.
        for group in (Path(own), *Path(own).parents):
            file = GROUPS / kind / group / ("memory.limit_in_bytes" if kind else "memory.max")
            with suppress(OSError, ValueError):  # absent, or "max"
                limits.append(int(file.read_text()))
    names = ("SLURM_MEM_PER_NODE", "SLURM_MEM_PER_CPU", "SLURM_CPUS_ON_NODE")
    a_node, a_cpu, cpus = (int(os.environ.get(name) or 0) for name in names)
    return min(filter(None, [*limits, (a_node or a_cpu * cpus) * 2**20])) / 2**30


def _job_gib(job: Job) -> float:
    """An estimate from the study file alone, since building the model would need torch."""
    recipe, weights = job.spec.recipe, Path(job.study.models[job.arch].weights or "")
    a_pixel = BYTES_A_PIXEL if ":" in job.spec.model else BUILT_IN_BYTES_A_PIXEL
    held = WEIGHT_COPIES * weights.stat().st_size if weights.is_file() else 0
    return IDLE_GIB + (held + a_pixel * recipe.batch_size * recipe.image_size**2) / 2**30


def memory_advice(reason: str, at_once: int) -> str:
    """What to add to a run's failure. The system kills a kernel that is over its limit."""
    if not re.search(r"MemoryError|out of memory|DefaultCPUAllocator|DeadKernel", reason):
        return ""
    fewer = f"--jobs (now {at_once}), or else " if at_once > 1 else ""
    return f"\nIf memory ran out, lower {fewer}the recipe's batch_size or image_size."


def share(
    runs: int, devices: dict[str, float], jobs: int | None = None, fitting: Iterable[Job] = ()
) -> list[Slot]:
    """A slot for each job that runs at once, with room for the largest of `fitting`.

    The thread count changes the order of sums, so it must follow from the command and the machine
    alone, never from how far the study has come: a resumed run then has the same weights.
    """
    need = max(map(_job_gib, fitting), default=0)
    on_host = max(HOST_GIB_A_JOB, need if "cpu" in devices else 0)
    most = max(1, min(runs, cores(), int(memory_gib() // on_host)))
    if jobs:
        jobs = max(1, min(jobs, runs))
    elif "cpu" in devices:
        jobs = min(
            range(1, most + 1),
            key=lambda n: math.ceil(runs / n) / (cores() // n) ** THREAD_EFFICIENCY,
        )
    else:
        a_card = max(1, min(JOBS_A_GPU, int(min(devices.values()) // max(GPU_GIB_A_JOB, need))))
        jobs = min(most, a_card * len(devices))
    names = list(devices)
    return [Slot(names[job % len(names)], max(1, cores() // jobs)) for job in range(jobs)]
