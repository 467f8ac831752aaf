"""Which timings of a set of runs may stand side by side."""

from cnnvit.records.formats import TimingRecord
from cnnvit.records.run import WEIGHTS, Run
from cnnvit.study.schema import Timing


def comparable_timings(runs: list[Run], settings: Timing) -> list[list[TimingRecord]]:
    """The occasions on which all the runs were timed in turns, as asked, newest first.

    Each has one record a run. Timings of other weights, or from two machines, make no occasion.
    """
    by_run = [
        {
            (timing.measured, timing.hardware.id, timing.runtime): timing
            for timing in run.timings()
            if timing.settings == settings and timing.weights == run.completion().checksums[WEIGHTS]
        }
        for run in runs
    ]
    shared = set(by_run[0]).intersection(*by_run)
    return [[timings[key] for timings in by_run] for key in sorted(shared, reverse=True)]
