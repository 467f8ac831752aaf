"""How many runs train at once, and on which devices and how many threads."""

import math
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from cnnvit.records.provenance import allowed_threads, cores
from cnnvit.study.identity import Job

IDLE_GIB = 1.5  # a job without its model and its batch
BYTES_A_PIXEL = 3000  # of activations, for each pixel of a batch. Models keep from 300 to 3,700
JOBS_A_GPU = 6  # small models are bound by kernel launches, so several fit on a GPU
# Twice the threads give a job about 1.7 times the speed; twice the jobs give twice the work.
THREAD_EFFICIENCY = 0.8
PROCESS_GROUPS, GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


@dataclass(frozen=True)
class Slot:
    device: str
    threads: int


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
    if a_node or a_cpu * cpus:
        limits.append((a_node or a_cpu * cpus) * 2**20)
    return min(limits) / 2**30


def share(jobs: Iterable[Job], devices: dict[str, float], at_once: int | None = None) -> list[Slot]:
    """A slot for each job that runs at once. `devices` gives each one's memory in GiB.

    The thread count changes the order of sums, so it must follow from the command and the machine
    alone, never from how far the study has come: a resumed run then has the same weights.
    """
    pixels = [job.spec.recipe.batch_size * job.spec.recipe.image_size**2 for job in jobs]
    runs, need = len(pixels), IDLE_GIB + BYTES_A_PIXEL * max(pixels) / 2**30
    if at_once:
        count = min(at_once, runs)
    elif "cpu" in devices:
        most = max(1, min(cores(), int(memory_gib() // need)))
        count = min(range(1, most + 1), key=lambda count: _duration(runs, count))
    else:
        a_gpu = max(1, min(JOBS_A_GPU, int(min(devices.values()) // (2 * need))))
        count = max(1, min(runs, cores(), int(memory_gib() // IDLE_GIB), a_gpu * len(devices)))
    names = list(devices)
    threads = max(1, min(cores() // count, allowed_threads()))
    return [Slot(names[place % len(names)], threads) for place in range(count)]


def _duration(runs: int, at_once: int) -> float:
    threads = min(cores() // at_once, allowed_threads())
    return math.ceil(runs / at_once) / threads**THREAD_EFFICIENCY
