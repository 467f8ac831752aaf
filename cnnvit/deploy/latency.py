"""Batch-1 latency of the selected weights: a serial stage, with the models taking turns."""

import time

import psutil
import torch
from torch import Tensor, nn

from cnnvit.evaluation.scorer import load_model
from cnnvit.records import provenance
from cnnvit.records.formats import TimingRecord
from cnnvit.records.run import WEIGHTS, Run
from cnnvit.study.identity import Job
from cnnvit.study.schema import Timing
from cnnvit.training.device import Machine

TURNS = 5  # so that a slow moment on the machine falls on every model alike


@torch.inference_mode()
def sample_ms(model: nn.Module, image: Tensor, machine: Machine) -> float:
    """From a ready tensor on the host until the logits exist."""
    machine.synchronise()
    started = time.perf_counter()
    with machine.autocast():
        model(image.to(machine.device))
    machine.synchronise()
    return (time.perf_counter() - started) * 1e3


def take_turns(
    models: list[nn.Module], image: Tensor, settings: Timing, machine: Machine
) -> list[list[float]]:
    """Each turn starts with the warm-ups, since the model before it has taken over the caches."""
    samples: list[list[float]] = [[] for _ in models]
    threads = torch.get_num_threads()
    torch.set_num_threads(settings.threads)
    try:
        for turn in range(TURNS):
            count = len(range(turn, settings.repeats, TURNS))
            for model, kept in zip(models, samples, strict=True):
                taken = [sample_ms(model, image, machine) for _ in range(settings.warmups + count)]
                kept += [round(ms, 5) for ms in taken[settings.warmups :]]
    finally:
        torch.set_num_threads(threads)
    return samples


def _others_cpu_seconds() -> float:
    times = psutil.cpu_times()
    return times.user + times.system + getattr(times, "nice", 0) - time.process_time()


def time_runs(runs: list[tuple[Job, Run]], machine: Machine) -> None:
    """Plain eager PyTorch: fp32, or on CUDA the protocol's mixed precision."""
    if machine.device.type != "cuda":
        machine = Machine(machine.device, "fp32")
    study, hardware = runs[0][0].study, machine.hardware
    settings, size = study.evaluation.timing, study.recipe.image_size
    models = [load_model(job, run).to(machine.device) for job, run in runs]
    image = torch.randn(1, 3, size, size, generator=torch.Generator().manual_seed(0))
    measured, started, others = provenance.now(), time.perf_counter(), _others_cpu_seconds()
    samples = take_turns(models, image, settings, machine)
    busy_cores = max(0, _others_cpu_seconds() - others) / (time.perf_counter() - started)
    for (_, run), samples_ms in zip(runs, samples, strict=True):
        timing = TimingRecord(
            hardware=hardware,
            runtime="eager",
            precision=machine.precision,
            settings=settings,
            versions=provenance.versions(),
            measured=measured,
            weights=run.completion().checksums[WEIGHTS],
            samples_ms=tuple(samples_ms),
            busy_cores=round(busy_cores, 2),
        )
        run.write_timing(timing)
