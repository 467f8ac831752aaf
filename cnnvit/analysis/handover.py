"""A report's notebooks start from the same findings, so the command makes those once, for all."""

import os
import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from filelock import FileLock

from cnnvit.analysis.collect import collect
from cnnvit.analysis.findings import Findings
from cnnvit.records.store import Store
from cnnvit.records.timings import setting
from cnnvit.study.schema import Study

VARIABLE = "CNNVIT_FINDINGS"
POLL_SECONDS = 0.01


@contextmanager
def handing_over() -> Iterator[tuple[dict[str, str], Callable[[Study, Store], list[Findings]]]]:
    """Yields the notebooks' environment, and the call whose findings they then wait for."""
    with TemporaryDirectory(prefix="cnnvit-") as private, FileLock(f"{private}/lock") as lock:

        def hand_over(study: Study, store: Store) -> list[Findings]:
            every = list(map(Findings, collect(study, store)))
            for findings in every:
                _ = findings.results, findings.comparisons, findings.verdict
                for timing in map(setting, findings.evidence.timings):
                    _ = findings.under(timing.runtime, str(timing.hardware)).choice
            Path(private, "findings").write_bytes(pickle.dumps((study, store, every)))
            lock.release()
            return every

        yield {VARIABLE: private}, hand_over


def read_findings(study: Study, store: Store) -> list[Findings]:
    """Only a notebook's first call is served, since it may go on to change the records."""
    if private := os.environ.pop(VARIABLE, None):
        with FileLock(f"{private}/lock", poll_interval=POLL_SECONDS):
            *asked, every = pickle.loads(Path(private, "findings").read_bytes())
        if asked == [study, store]:
            return every
    return list(map(Findings, collect(study, store)))
