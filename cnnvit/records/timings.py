"""Which timings of a set of runs may stand side by side, and whether they can rank them."""

from itertools import combinations

import numpy as np

from cnnvit.records.formats import TimingRecord
from cnnvit.records.run import WEIGHTS, RunFolder
from cnnvit.stopwatch import TURNS
from cnnvit.study.identity import Job

Occasion = dict[str, list[TimingRecord]]  # one sitting, machine and runtime: by arch, one a seed
BUSY_CORES = 0.25
UNSTEADY = 0.1  # between a model's slowest and fastest turn


def setting(occasion: Occasion) -> TimingRecord:
    """Any one of its timings: they share the hardware, runtime and settings."""
    return next(iter(occasion.values()))[0]


def _current(job: Job, run: RunFolder) -> dict[tuple[str, str, str], TimingRecord]:
    """The timings of these weights and files, made as the study asks.

    Each release of PyTorch writes other bytes for the same fp32 network, so any such file counts.
    """
    asked = job.study.evaluation
    files: dict[str, str | None] = {"eager": None, "cuda-graph": None}
    files |= {r: export.checksum for r in asked.exports if (export := run.export(r))}
    return {
        (t.measured, t.hardware.id, t.runtime): t
        for t in run.timings()
        if (t.settings, t.weights) == (asked.timing, run.completion().checksums[WEIGHTS])
        and ((t.runtime, t.file) in files.items() or (t.runtime == "onnx" and files.get("onnx")))
    }


def comparable_timings(runs: list[tuple[Job, RunFolder]]) -> list[Occasion]:
    """The occasions on which all the runs were timed in turns, newest first.

    A model that cannot be had in a runtime, for any of its seeds, is left out of that runtime's.
    """
    by_run, occasions = [_current(job, run) for job, run in runs], []
    for key in sorted(set().union(*by_run), reverse=True):
        failed = {job.arch for job, run in runs if (e := run.export(key[2])) and e.failure}
        wanted = [
            (j.arch, t) for (j, _), t in zip(runs, by_run, strict=True) if j.arch not in failed
        ]
        if wanted and all(key in timings for _, timings in wanted):
            occasions.append({a: [t[key] for b, t in wanted if b == a] for a, _ in wanted})
    return occasions


def _turns(timings: list[TimingRecord]) -> list[float]:
    count = min(TURNS, len(timings[0].samples_ms))
    medians = [[np.median(turn) for turn in np.array_split(t.samples_ms, count)] for t in timings]
    return list(np.mean(medians, axis=0))


def noise(occasion: Occasion) -> str | None:
    """Why these timings cannot be trusted to rank the models, if they cannot."""
    if (busy := setting(occasion).busy_cores or 0) > BUSY_CORES:
        return f"other programs used {busy:.1f} cores"
    for a, b in combinations(map(_turns, occasion.values()), 2):
        drift = max(max(turns) / min(turns) - 1 for turns in (a, b))
        if drift > UNSTEADY and len(set(np.less(a, b))) > 1:
            return f"times moved by {drift:.0%} between turns, and models changed places"
    return None
