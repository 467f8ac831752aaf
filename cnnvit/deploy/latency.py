"""Times the selected weights in every runtime: a serial stage, with all of them taking turns."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version

import numpy as np
import psutil
import torch

from cnnvit import stopwatch
from cnnvit.deploy import eager, script
from cnnvit.evaluation.scorer import load_model
from cnnvit.records import provenance
from cnnvit.records.formats import TimingRecord
from cnnvit.records.run import WEIGHTS, RunFolder
from cnnvit.study.identity import Job
from cnnvit.training.device import Machine


@dataclass(frozen=True)
class Entrant:
    """One run in one runtime."""

    job: Job
    run: RunFolder
    runtime: str
    open: Callable[[], stopwatch.Model]

    @property
    def method(self) -> str | None:
        export = self.run.export(self.runtime)
        return export.method if export else None


def _entrants(runs: list[tuple[Job, RunFolder]], machine: Machine) -> Iterator[Entrant]:
    for job, run in runs:
        model = load_model(job, run).to(machine.device)
        yield Entrant(job, run, "eager", partial(eager.eager, model, machine))
        if machine.device.type == "cuda":
            graphed = Entrant(job, run, "cuda-graph", partial(eager.graphed, model, machine))
            size = job.spec.recipe.image_size
            try:
                graphed.open()(np.zeros((1, 3, size, size), np.float32))
                yield graphed
            except RuntimeError as error:
                print(f"{job.title} cannot be captured in a CUDA graph: {error}")
        threads = job.study.evaluation.timing.threads
        for runtime in filter(run.has_file, job.study.evaluation.exports):
            opener = partial(script.open_model, run.export_file(runtime), threads)
            yield Entrant(job, run, runtime, opener)


def _memories_mib(entrants: list[Entrant], machine: Machine) -> list[float | None]:
    """Each takes a process of its own, and a neighbour does not change its peak."""

    def measure(entrant: Entrant) -> float | None:
        if not entrant.run.export(entrant.runtime):
            return eager.memory_mib(entrant.job, machine)
        job = entrant.job
        file = entrant.run.export_file(entrant.runtime)
        return script.memory_mib(
            file, job.spec.recipe.image_size, job.study.evaluation.timing.threads
        )

    # The seed makes no difference, so one entrant of each kind is measured.
    kinds = [(e.runtime, e.job.with_seed(0).spec.id, e.method) for e in entrants]
    one_of = dict(zip(kinds, entrants, strict=True))
    distinct = sorted(one_of, key=lambda kind: kind[0] != "eager")  # the slow ones start first
    with ThreadPoolExecutor(min(4, provenance.allowed_threads())) as pool:
        peaks = {kind: pool.submit(measure, one_of[kind]) for kind in distinct}
    return [peaks[kind].result() for kind in kinds]


def _others_cpu_seconds() -> float:
    times = psutil.cpu_times()
    return times.user + times.system + getattr(times, "nice", 0) - time.process_time()


def time_runs(runs: list[tuple[Job, RunFolder]], machine: Machine) -> None:
    """PyTorch runs in fp32, or on CUDA in the protocol's mixed precision. ONNX runs on the CPU."""
    if machine.device.type != "cuda":
        machine = Machine(machine.device, "fp32")
    first_job, _ = runs[0]
    settings = first_job.study.evaluation.timing
    entrants = list(_entrants(runs, machine))
    openers = [entrant.open for entrant in entrants]
    sizes = [entrant.job.spec.recipe.image_size for entrant in entrants]

    measured = provenance.now()
    started = time.perf_counter()
    others_before = _others_cpu_seconds()
    threads_before = torch.get_num_threads()
    torch.set_num_threads(settings.threads)
    try:
        timings = stopwatch.take_turns(openers, sizes, settings.warmups, settings.repeats)
    finally:
        torch.set_num_threads(threads_before)
    busy_cores = max(0, _others_cpu_seconds() - others_before) / (time.perf_counter() - started)

    memories = _memories_mib(entrants, machine)
    for entrant, timing, memory in zip(entrants, timings, memories, strict=True):
        run, runtime = entrant.run, entrant.runtime
        export = run.export(runtime)
        file = run.export_file(runtime) if export else run / WEIGHTS
        record = TimingRecord(
            hardware=provenance.hardware(None) if export else machine.hardware,
            runtime=runtime,
            precision=export.precision if export else machine.precision,
            settings=settings,
            versions={**provenance.versions(), "onnxruntime": version("onnxruntime")},
            measured=measured,
            weights=run.completion().checksums[WEIGHTS],
            busy_cores=round(busy_cores, 2),
            file=export.checksum if export else None,
            file_bytes=file.stat().st_size,
            memory_mib=memory,
            **timing,
        )
        run.write_timing(record)
