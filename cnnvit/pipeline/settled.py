"""Remembers the end of a `cnnvit run`, so that another with nothing to do executes no notebook.

A stale report would be a wrong result, so this looks at far more than a study can depend on.
"""

import os
import platform
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import psutil

from cnnvit import places
from cnnvit.data.cache import cached_folder
from cnnvit.errors import Refusal
from cnnvit.pipeline.plan import Plan
from cnnvit.records.files import write_atomic
from cnnvit.records.provenance import hardware
from cnnvit.records.store import BINDING
from cnnvit.study.fingerprint import digest
from cnnvit.study.load import baselines

SETTLED = "settled.txt"
UNTOLD = ("lock", ".pyc", SETTLED)  # merely looking changes these
VARIABLES = ("CNNVIT_", "CUDA_VISIBLE", "HIP_VISIBLE", "ROCR_VISIBLE")


def _files(folders: Iterable[Path]) -> list[tuple[str, int, int, int]]:
    """Enough to tell that any was changed, added or removed."""
    found = []
    for top in folders:
        for folder, _, names in os.walk(top, followlinks=True):
            for path in (Path(folder, n) for n in names if not n.endswith(UNTOLD)):
                with suppress(OSError):
                    file = path.stat()
                    found.append((str(path), file.st_size, file.st_mtime_ns, file.st_ctime_ns))
    return sorted(found)


def inputs(plan: Plan) -> str:
    """A digest of all that the budget check, the timing and the report may read."""
    studies, runs = [plan.study], plan.store.folder
    with suppress(Refusal):  # the report says what is wrong with it
        studies += baselines(plan.study)
    # Besides logs, studies/ holds only the bindings, which each run writes anew.
    folders = [places.PACKAGE, *(run for run in runs.glob("*") if run.name != "studies")]
    folders += [cached_folder(data.digest, plan.study.recipe.image_size) for data in plan.sources]
    for root in places.roots():
        folders += [root / "notebooks", *root.glob("reports/*/records")]
    return digest(
        [
            # A default can mean something else once it is written out. A set has no fixed order.
            [s.model_dump_json(exclude_unset=True, exclude={"self_normalised"}) for s in studies],
            [sorted(study.self_normalised) for study in studies],
            [plan.retrain, plan.publish, *(job.spec.id for job in plan.jobs)],
            [file.read_bytes().hex() for file in sorted(runs.glob(f"studies/*/{BINDING}"))],
            _files(folders),
            sorted(str(package) for path in sys.path for package in Path(path).glob("*-info")),
            # Only torch can name the GPU, but another takes a restart or another variable.
            [platform.node(), psutil.boot_time(), str(hardware(None)), sys.version],
            {name: value for name, value in os.environ.items() if name.startswith(VARIABLES)},
        ]
    )


def _place(plan: Plan, seen: str) -> tuple[Path, str]:
    out = Path(plan.out) if plan.out else places.local_report(plan.study.name)
    return plan.store.study_folder(plan.study) / SETTLED, digest([seen, str(out), _files([out])])


def remember(plan: Plan, seen: str, told: str) -> None:
    """`seen` is `inputs` from before the report was begun."""
    path, key = _place(plan, seen)
    write_atomic(path, f"{key}\n{told}".encode())


def recall(plan: Plan) -> str | None:
    """What the last run ended by saying, if nothing has changed since, the report included."""
    if plan.publish or plan.to_train():
        return None
    path, key = _place(plan, inputs(plan))
    with suppress(OSError, ValueError):
        then, told = path.read_bytes().decode().split("\n", 1)
        return told if then == key else None
    return None
