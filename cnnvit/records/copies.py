"""Copies of a run's record: into a report's folder, and back out of it to be added to."""

import filecmp
import shutil
import tempfile
from pathlib import Path

from cnnvit.lock import patiently
from cnnvit.records.files import write_sealed
from cnnvit.records.provenance import now
from cnnvit.records.run import CHECKPOINT, COMPLETE, SPEC, WEIGHTS, RunFolder
from cnnvit.study.identity import RunSpec


def _published_files(run: RunFolder, weights: bool) -> list[Path]:
    names = (file.relative_to(run.folder) for file in run.folder.rglob("[!.]*") if file.is_file())
    return [
        name for name in names if name.parts[0] != "local" and (weights or name.name != WEIGHTS)
    ]


def _same(folder: Path, run: RunFolder, names: list[Path] | list[str]) -> bool:
    return len(filecmp.cmpfiles(run.folder, folder, names, shallow=False)[0]) == len(names)


def holds(folder: Path, run: RunFolder, weights: bool) -> bool:
    """Whether the folder has all that a copy of the run would."""
    return _same(folder, run, _published_files(run, weights))


def copy_record(run: RunFolder, to: Path, weights: bool) -> None:
    """Copies all but `local/`. The copy appears whole, and may replace the run itself.

    A record of the same weights keeps the timings that the run lacks, which are other machines'.
    """
    to.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=to.parent, prefix=".") as scratch:
        staged = Path(scratch) / "new"
        if _same(to, run, [COMPLETE]) and (to / "timing").is_dir():
            shutil.copytree(to / "timing", staged / "timing")
        for name in _published_files(run, weights):
            (staged / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(run.folder / name, staged / name)
        if to.exists():
            patiently(to.rename, Path(scratch) / "old")
        patiently(staged.rename, to)


def copy_as(run: RunFolder, to: Path, spec: RunSpec) -> None:
    """Copies a finished run, with its exported files, under the id of a spec that it also meets."""
    with tempfile.TemporaryDirectory(dir=to.parent, prefix=".") as scratch:
        left_out = shutil.ignore_patterns(Path(CHECKPOINT).name, "lock*", "*.lock*")
        copy = RunFolder(shutil.copytree(run.folder, Path(scratch, "new"), ignore=left_out))
        done = run.completion()
        checksums = done.checksums | {SPEC: write_sealed(copy / SPEC, spec)}
        changed = {"id": spec.id, "checksums": checksums}
        write_sealed(copy / COMPLETE, done.model_copy(update=changed))
        patiently(copy.folder.rename, to)


def set_aside(run: RunFolder, runs: Path) -> Path:
    """Moves a run out of the way of its successor, and returns where it is now."""
    aside = runs / "outdated" / now().replace(":", "") / run.folder.name
    aside.parent.mkdir(parents=True, exist_ok=True)
    shutil.move(run.folder, aside)
    return aside
