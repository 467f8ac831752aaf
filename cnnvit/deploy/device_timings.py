"""Takes in the file that an export's script writes on another machine."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, ValidationError

from cnnvit.errors import Refusal
from cnnvit.lock import locked
from cnnvit.records.formats import Hardware, TimingRecord
from cnnvit.records.run import LOCK
from cnnvit.records.store import Store
from cnnvit.study.schema import Study, Timing
from cnnvit.study.values import Frozen, Positive

AGAIN = "Make a new folder with `cnnvit export --all`, and time that."


class Timed(Frozen):
    run: str
    runtime: Literal["onnx", "int8"]
    sha256: str
    samples_ms: Annotated[tuple[Positive, ...], Field(min_length=1)]
    images_per_second: float
    memory_mib: Positive | None


class DeviceTimings(Frozen):
    format: Literal[1]
    hardware: Hardware
    versions: dict[str, str]
    measured: str
    settings: Timing
    timings: Annotated[tuple[Timed, ...], Field(min_length=1)]


def _read(path: Path) -> DeviceTimings:
    try:
        return DeviceTimings.model_validate_json(path.read_bytes().decode("utf-8-sig"))
    except ValidationError as error:
        first = error.errors()[0]
        problem = f"{'.'.join(map(str, first['loc']))} {first['msg']}".strip()
    except UnicodeDecodeError:
        problem = "it is not UTF-8 text"
    raise Refusal(
        f"{path} is not what `python predict.py --time FILE` writes ({problem}). Copy that file "
        "again, unchanged."
    )


def take_timings(study: Study, store: Store, path: Path) -> Hardware:
    """Stores all of the file's timings with their runs, or refuses and stores none."""
    found = _read(path)
    if found.settings != study.evaluation.timing:
        raise Refusal(f"{path} was timed with other settings ({found.settings}). {AGAIN}")
    by_key = {(timed.run, timed.runtime): timed for timed in found.timings}
    jobs = {job.spec.id: job for job in store.jobs(study)}
    if others := [run for run, _ in by_key if run not in jobs]:
        raise Refusal(f"{path} times other weights: {study.name} has no run {others[0]}. {AGAIN}")
    datasets, records = {jobs[run].dataset for run, _ in by_key}, []
    for job in (job for job in jobs.values() if job.dataset in datasets):
        for runtime in study.evaluation.exports:
            export, timed = store.find(job).export(runtime), by_key.get((job.spec.id, runtime))
            if not timed:
                if export and export.checksum:
                    raise Refusal(f"{path} has no timing of {job.title} in {runtime}. {AGAIN}")
            elif not export or export.checksum != timed.sha256:
                raise Refusal(f"{path} times other weights than {job.title}'s. {AGAIN}")
            else:
                record = TimingRecord(
                    **found.model_dump(exclude={"format", "timings"}),
                    **timed.model_dump(exclude={"run", "sha256"}),
                    precision=export.precision,
                    weights=export.weights,
                    file=export.checksum,
                    file_bytes=export.file_bytes,
                    imported=True,
                )
                records.append((job, record))
    if not records:
        raise Refusal(f"{study.path}: evaluation.exports lists no runtime that {path} times.")
    for job, record in records:
        run = store.writable(job)
        with locked(run / LOCK, f"Another process is working on {job.title}."):
            run.write_timing(record)
    return found.hardware
