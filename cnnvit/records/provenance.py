"""What made a run, and whether two runs' code may be compared."""

import platform
import subprocess
from datetime import UTC, datetime
from functools import cache
from importlib.metadata import version
from typing import Any

import numpy as np
from cpuinfo import cpuinfo
from joblib import cpu_count

from cnnvit import places
from cnnvit.records.formats import Code, Hardware
from cnnvit.study.fingerprint import fingerprint
from cnnvit.study.identity import RunSpec

TRAINING_SOURCE = ("training/**/*.py", "models/*.py", "data/augment.py", "data/distort.py")
# Float64 losses agree to about 1e-10 between CPUs. Dropping weight decay moves them by 1e-5.
PROBE_TOLERANCE = 1e-7


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds")


def commit() -> str | None:
    """cnnvit's own commit, with "-dirty" if its package differs; None outside a checkout."""
    if not (places.SHIPPED / ".git").exists():
        return None
    try:
        head, changes = (
            subprocess.check_output(["git", *words], cwd=places.PACKAGE, text=True).strip()
            for words in (["rev-parse", "--short=12", "HEAD"], ["status", "--porcelain", "."])
        )
    except (OSError, subprocess.CalledProcessError):
        return None
    return f"{head}-dirty" if changes else head


def versions() -> dict[str, str]:
    packages = ("cnnvit", "torch", "torchvision", "numpy")
    return {"python": platform.python_version(), **{name: version(name) for name in packages}}


def cores() -> int:
    """The physical cores that this process may use, under affinity masks and container limits."""
    return int(cpu_count(only_physical_cores=True))


@cache
def hardware(accelerator: str | None) -> Hardware:
    # The whole search takes over a second, and keeps these three if this source has them.
    info: dict[str, Any] = getattr(cpuinfo, "_get_cpu_info_from_proc_cpuinfo", dict)()
    if not all(map(info.get, ("brand_raw", "family", "model"))):
        info = cpuinfo.get_cpu_info()
    name = info.get("brand_raw") or platform.machine()
    if "family" in info and "model" in info:  # virtual machines hide the rest of the name
        name += f" ({info['family']}/{info['model']})"
    return Hardware(cpu=name, cores=cores(), accelerator=accelerator)


@cache
def training_fingerprint() -> str:
    return fingerprint(file for files in TRAINING_SOURCE for file in places.PACKAGE.glob(files))


def is_trusted(code: Code, spec: RunSpec) -> bool:
    """Whether the source is today's. The fingerprint covers no library's or user's model."""
    return ":" not in spec.model and code.fingerprint == training_fingerprint()


def disagreements(a: Code, b: Code, same_model: bool) -> list[str]:
    """Why runs of one recipe by `a` and by `b` may not be compared; empty if they may."""
    probes = [("the trainer", a.recipe_probe, b.recipe_probe)]
    if same_model and a.model_probe and b.model_probe:
        probes.append(("the model", a.model_probe, b.model_probe))
    reasons = []
    for what, first, second in probes:
        gap = np.abs(np.subtract(first, second)).max() if len(first) == len(second) else np.inf
        if not gap <= PROBE_TOLERANCE:
            reasons.append(f"{what} behaves differently (its probe's losses differ by {gap:.1e})")
    return reasons
