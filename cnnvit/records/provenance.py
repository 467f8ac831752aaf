"""What made a run, and whether two runs' code may be compared."""

import os
import platform
import re
import subprocess
from datetime import UTC, datetime
from functools import cache
from importlib.metadata import version
from pathlib import Path

import numpy as np
from cpuinfo import get_cpu_info
from joblib import cpu_count

from cnnvit import places
from cnnvit.records.formats import Code, Hardware
from cnnvit.study.fingerprint import fingerprint
from cnnvit.study.identity import RunSpec

TRAINING_SOURCE = (
    "training/**/*.py",
    "models/*.py",
    "data/augment.py",
    "data/distort.py",
    "study/recipe.py",  # which epoch is kept
    "metrics.py",
)
# Float64 losses agree to about 1e-10 between CPUs. Dropping weight decay moves them by 1e-5.
PROBE_TOLERANCE = 1e-7
CPU_INFO = Path("/proc/cpuinfo")


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds")


def commit() -> str | None:
    """cnnvit's own commit, with "-dirty" if its package differs; None outside a checkout."""
    if not (places.SHIPPED / ".git").exists():
        return None
    try:
        head = _git("rev-parse", "--short=12", "HEAD")
        changes = _git("status", "--porcelain", ".")
    except (OSError, subprocess.CalledProcessError):
        return None
    return f"{head}-dirty" if changes else head


def _git(*words: str) -> str:
    return subprocess.check_output(["git", *words], cwd=places.PACKAGE, text=True).strip()


def versions() -> dict[str, str]:
    packages = ("cnnvit", "torch", "torchvision", "numpy")
    return {"python": platform.python_version(), **{name: version(name) for name in packages}}


def cores() -> int:
    """The physical cores that this process may use, under affinity masks and container limits."""
    return int(cpu_count(only_physical_cores=True))


def allowed_threads() -> int:
    """The cores, or fewer if the user or a Slurm job has set OMP_NUM_THREADS."""
    asked = os.environ.get("OMP_NUM_THREADS", "").strip()
    if asked.isdecimal() and int(asked) > 0:
        return min(cores(), int(asked))
    return cores()


@cache
def hardware(accelerator: str | None) -> Hardware:
    return Hardware(cpu=_cpu_name(), cores=cores(), accelerator=accelerator)


@cache
def _cpu_name() -> str:
    """With its family and model numbers, since virtual machines hide the rest of the name."""
    info = _linux_x86_cpu() or get_cpu_info()
    name = info.get("brand_raw") or platform.machine()
    if "family" in info and "model" in info:
        name += f" ({info['family']}/{info['model']})"
    return name


def _linux_x86_cpu() -> dict[str, str] | None:
    """What `get_cpu_info` would find there, without the second that it takes."""
    try:
        text = CPU_INFO.read_text(errors="replace")
    except OSError:
        return None
    info = {}
    for key, field in (("brand_raw", "model name"), ("family", "cpu family"), ("model", "model")):
        found = re.search(rf"^{field}\s*: (.+)$", text, re.MULTILINE)
        if not found or found[1] == "0":  # `get_cpu_info` takes 0 for unknown
            return None
        info[key] = found[1].strip()
    return info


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
        gap = np.inf
        if len(first) == len(second):
            gap = np.abs(np.subtract(first, second)).max()
        if not gap <= PROBE_TOLERANCE:  # NaN fails too
            reasons.append(f"{what} behaves differently (its probe's losses differ by {gap:.1e})")
    if a.selection_probe != b.selection_probe:
        reasons.append("the class prior, or the choice of the epoch to keep, has changed")
    return reasons
