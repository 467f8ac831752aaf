"""Copies of a run's record: into a report's folder, and back out of it to be added to."""

import filecmp
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from cnnvit.lock import locked, patiently
from cnnvit.records.files import read_sealed, write_atomic, write_sealed
from cnnvit.records.formats import StageRecord
from cnnvit.records.run import CHECKPOINT, COMPLETE, LOCK, SPEC, WEIGHTS, Run
from cnnvit.study.identity import RunSpec

INT8 = "exports/int8.json"


def _published_files(run: Run, weights: bool) -> list[Path]:
    names = (file.relative_to(run.folder) for file in run.folder.rglob("[!.]*") if file.is_file())
    return [
        name for name in names if name.parts[0] != "local" and (weights or name.name != WEIGHTS)
    ]


def _same(folder: Path, run: Run, names: list[Path] | list[str]) -> bool:
    return len(filecmp.cmpfiles(run.folder, folder, names, shallow=False)[0]) == len(names)


def holds(folder: Path, run: Run, weights: bool) -> bool:
    """Whether the folder has all that a copy of the run would."""
    return _same(folder, run, _published_files(run, weights))


def copy_record(run: Run, to: Path, weights: bool) -> None:
    """Copies all but `local/`. The copy appears whole, and may replace the run itself."""
    to.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=to.parent, prefix=".") as scratch:
        staged = Path(scratch) / "new"
        for name in _published_files(run, weights):
            (staged / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(run.folder / name, staged / name)
        if to.exists():
            patiently(to.rename, Path(scratch) / "old")
        patiently(staged.rename, to)


def copy_as(run: Run, to: Path, spec: RunSpec) -> None:
    """Copies a finished run, with its exported files, under the id of a spec that it also meets."""
    with tempfile.TemporaryDirectory(dir=to.parent, prefix=".") as scratch:
        left_out = shutil.ignore_patterns(Path(CHECKPOINT).name, "lock*", "*.lock*")
        copy = Run(shutil.copytree(run.folder, Path(scratch, "new"), ignore=left_out))
        done = run.completion()
        checksums = done.checksums | {SPEC: write_sealed(copy / SPEC, spec)}
        changed = {"id": spec.id, "checksums": checksums}
        write_sealed(copy / COMPLETE, done.model_copy(update=changed))
        patiently(copy.folder.rename, to)


def top_up(copy: Run, record: Run, timings: bool) -> None:
    """Adds what the record of the same weights has gained. The copy's own results stay."""
    if _same(copy.folder, record, [COMPLETE]) and any(_gains(copy, record, timings)):
        with locked(copy / LOCK, f"Another process is working on {copy.folder}."):
            for name in list(_gains(copy, record, timings)):
                write_atomic(copy.folder / name, (record.folder / name).read_bytes())


def _gains(copy: Run, record: Run, timings: bool) -> Iterator[Path]:
    """An evaluation's table comes before the file that marks it as done."""
    other_int8 = (copy / INT8).exists() and not _same(copy.folder, record, [INT8])
    for name in _published_files(record, weights=True):
        if (copy.folder / name).exists() or name.suffix == ".parquet":
            continue
        if name.parts[0] == "eval":
            stage = read_sealed(record.folder / name, StageRecord).stage
            if not (other_int8 and stage.variant == "int8"):  # those scores are another file's
                yield from (name.with_suffix(".parquet"), name)
        elif timings or name.parts[0] != "timing":
            yield name
