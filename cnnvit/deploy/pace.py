"""Times a few training steps of several jobs, in turns, with the real loop on random images."""

from collections.abc import Generator
from contextlib import ExitStack, closing

import torch

from cnnvit.models.budget import build_arch
from cnnvit.records import provenance
from cnnvit.records.formats import Pace
from cnnvit.study.identity import Job
from cnnvit.training.device import Machine
from cnnvit.training.fast import keep_freed_memory
from cnnvit.training.loop import fit, start

TURNS = 20  # after one to warm up
GPU_STEPS = 20  # in a turn, as each ends by waiting for the device. On a CPU it is one step


def _turns(job: Job, machine: Machine) -> Generator[float, None, None]:
    """Each turn is a tiny epoch. Yields its milliseconds an image."""
    recipe = job.spec.recipe.model_copy(update={"epochs": 1 + TURNS, "patience": None})
    count = recipe.batch_size * (1 if machine.device.type == "cpu" else GPU_STEPS)
    pixels = torch.randint(256, (count, recipe.image_size, recipe.image_size, 3), dtype=torch.uint8)
    labels = torch.arange(count) % job.dataset.classes
    model = build_arch(job.study, job.arch, job.dataset.classes, loaded=False)
    state = start(model, recipe, machine)
    for _, ended in fit(state, recipe, 0, (pixels, labels), (pixels[:2], labels[:2]), machine):
        if ended:
            yield round(1e3 * state.history[-1]["train_seconds"] / count, 5)


def measure_pace(jobs: dict[str, Job], machine: Machine) -> Pace:
    keep_freed_memory()
    with ExitStack() as stack:
        each = [stack.enter_context(closing(_turns(job, machine))) for job in jobs.values()]
        _, *rounds = ([next(turns) for turns in each] for _ in range(1 + TURNS))
    return Pace(
        hardware=machine.hardware,
        precision=machine.precision,
        compiled=machine.compiled,
        threads=torch.get_num_threads(),
        versions=provenance.versions(),
        measured=provenance.now(),
        ms_per_image=dict(zip(jobs, zip(*rounds, strict=True), strict=True)),
    )
