"""One run's folder: where each file is, and how to read and write it."""

import io
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from cnnvit.errors import Refusal
from cnnvit.lock import is_held, other_host
from cnnvit.metrics import Array
from cnnvit.records.files import checksum, read_checked, read_sealed, write_atomic, write_sealed
from cnnvit.records.formats import (
    MIN_INT8_SHARE,
    Attempt,
    Attempts,
    Completion,
    ExportRecord,
    Progress,
    StageRecord,
    TimingRecord,
)
from cnnvit.study.identity import Job, RunSpec
from cnnvit.study.recipe import Recipe
from cnnvit.study.schema import Study
from cnnvit.study.stages import Stage, export_stages

SPEC, HISTORY, WEIGHTS, COMPLETE = "spec.json", "history.csv", "best.safetensors", "complete.json"
CHECKPOINT, ATTEMPTS, PROGRESS = "local/checkpoint.pt", "local/attempts.json", "local/progress.json"
LOCK, EXPORT_LOCK, NOTEBOOK = "local/lock", "local/export.lock", "local/train.ipynb"
FOLDS, CURVE = "folds.npz", "curve.csv"  # of a frozen model
KEYS = ["variant", "split", "condition"]
Key = tuple[str, str, str]  # their values
# Significant bits of each per-image score. The rest would double a record's size.
BITS = {"confidence": 16, "nll": 8, "brier": 8}
LOGIT, LOGIT_BITS = "logit:", 16  # what starts the name of each class's column


def rounded(values: Array, bits: int) -> Array:
    fractions, exponents = np.frexp(values)
    return np.ldexp(np.round(fractions * 2**bits), exponents - bits)


class Folds(NamedTuple):
    """A frozen model's cross-validation, over the training and then the validation images."""

    logits: Array  # (images, classes), each from a head that never saw the image's family
    labels: Array
    families: Array
    offsets: Array  # of the validation images: those logits less the logits of the run's own head


@dataclass(frozen=True)
class RunFolder:
    folder: Path

    def __truediv__(self, name: str) -> Path:
        return self.folder / name

    @property
    def is_complete(self) -> bool:
        return (self / COMPLETE).is_file()

    @property
    def lost_checkpoint(self) -> bool:
        """Whether it has trained epochs that it cannot go on from."""
        kept = self.is_complete or (self / CHECKPOINT).exists()
        return not kept and (self / HISTORY).exists()

    @property
    def is_busy(self) -> bool:
        return is_held(self / LOCK)

    @property
    def is_busy_here(self) -> bool:
        return self.is_busy and not other_host(self / LOCK)

    def spec(self) -> RunSpec:
        return read_sealed(self / SPEC, RunSpec)

    def completion(self) -> Completion:
        return read_sealed(self / COMPLETE, Completion)

    def checked(self, name: str) -> bytes:
        return read_checked(self / name, self.completion().checksums[name])

    def history(self) -> pd.DataFrame:
        return pd.read_csv(io.BytesIO(self.checked(HISTORY)))

    def folds(self) -> Folds | None:
        if FOLDS not in self.completion().checksums:
            return None
        with np.load(io.BytesIO(self.checked(FOLDS))) as stored:
            return Folds(*(stored[name] for name in Folds._fields))

    def curve(self) -> pd.DataFrame | None:
        """How a frozen model's cross-validated accuracy grows with its images."""
        if CURVE not in self.completion().checksums:
            return None
        return pd.read_csv(io.BytesIO(self.checked(CURVE)))

    def attempts(self) -> tuple[Attempt, ...]:
        if not (self / ATTEMPTS).exists():
            return ()
        try:
            return read_sealed(self / ATTEMPTS, Attempts).attempts
        except Refusal as error:
            raise Refusal(f"{error} Delete that file alone: no weights depend on it.") from None

    def last_attempts(self) -> tuple[Attempt, ...]:
        """The one that finished the run, or else the newest; none if it has not started."""
        return (self.completion().attempts if self.is_complete else self.attempts())[-1:]

    def recipe(self) -> Recipe:
        """With the mean and deviation that the model was fed."""
        return self.spec().recipe.fed(self.completion().normalisation)

    def progress(self) -> Progress | None:
        """Only a hint for people who wait, so a missing or damaged file is no error."""
        with suppress(Refusal, OSError):
            return read_sealed(self / PROGRESS, Progress)
        return None

    def has_stage(self, stage: Stage) -> bool:
        return (self / f"eval/{stage.name}.json").is_file()

    def write_stage(
        self, stage: Stage, table: pd.DataFrame, weights: str, temperature: float | None = None
    ) -> None:
        floats = [column for column in table if table[column].dtype.kind == "f"]
        bits = {column: BITS.get(column, LOGIT_BITS) for column in floats}
        table = table.assign(**{c: rounded(table[c].to_numpy(), bits[c]) for c in floats})
        numbers = list(table.select_dtypes("number"))
        content = table.to_parquet(
            index=False,
            compression="zstd",
            compression_level=15,
            use_byte_stream_split=numbers,
            use_dictionary=[column for column in table if column not in numbers],
            store_schema=False,
        )
        checksum = write_atomic(self / f"eval/{stage.name}.parquet", content)
        done = StageRecord(stage=stage, weights=weights, checksum=checksum, temperature=temperature)
        write_sealed(self / f"eval/{stage.name}.json", done)

    def read_stage(self, stage: Stage, weights: str) -> tuple[pd.DataFrame, StageRecord]:
        """A row for each variant, split, condition and image, and the stage's own record."""
        table, done = self._stage_table(stage, weights)
        scores = [name for name in table.column_names if not name.startswith(LOGIT)]
        return table.select(scores).to_pandas(), done

    def read_scores(
        self, stage: Stage, weights: str
    ) -> tuple[dict[Key, dict[str, Array]], StageRecord]:
        """The same as columns for each variant, split and condition, in a third of the time."""
        table, done = self._stage_table(stage, weights)
        if not table.num_rows:
            return {}, done
        keys = [table[name].combine_chunks() for name in KEYS]
        codes = np.ravel_multi_index(
            [key.indices.to_numpy() for key in keys], [len(key.dictionary) for key in keys]
        )
        columns = {name: table[name].to_numpy() for name in table.column_names if name not in KEYS}
        found = {}
        for rows in (np.flatnonzero(codes == code) for code in pd.unique(codes)):
            variant, split, condition = (key[rows[0]].as_py() for key in keys)
            found[variant, split, condition] = {name: own[rows] for name, own in columns.items()}
        return found, done

    def _stage_table(self, stage: Stage, weights: str) -> tuple[pa.Table, StageRecord]:
        path = self / f"eval/{stage.name}.json"
        try:
            done = read_sealed(path, StageRecord)
            if (done.weights, done.stage) != (weights, stage):
                raise Refusal(f"stale attempt: {path} is not an evaluation of these weights.")
            content = read_checked(path.with_suffix(".parquet"), done.checksum)
        except Refusal as error:
            raise Refusal(
                f"{error} Delete {path.name} there, and `cnnvit run` redoes it."
            ) from None
        file = pq.ParquetFile(pa.BufferReader(content), read_dictionary=KEYS)
        return file.read(use_threads=False), done

    def write_export(self, export: ExportRecord) -> None:
        write_sealed(self / f"exports/{export.runtime}.json", export)

    def export(self, runtime: str) -> ExportRecord | None:
        if not (path := self / f"exports/{runtime}.json").exists():
            return None
        try:
            export = read_sealed(path, ExportRecord)
            if export.weights != self.completion().checksums[WEIGHTS]:
                raise Refusal(f"stale attempt: {path} is not an export of these weights.")
        except Refusal as error:
            raise Refusal(f"{error} Delete it, and `cnnvit run` exports the run again.") from None
        if export.method == "dynamic" and export.int8_share is None:
            return self._judged_by_size(export)
        return export

    def _judged_by_size(self, export: ExportRecord) -> ExportRecord:
        """Dynamic quantisation leaves convolutions alone. Each 8-bit weight saves 3 bytes of 4."""
        fp32 = self.export("onnx")
        fp32_bytes = fp32.file_bytes if fp32 and fp32.file_bytes else 4 * self.completion().params
        ratio = export.file_bytes / fp32_bytes
        if (1 - ratio) * 4 / 3 >= MIN_INT8_SHARE:
            return export
        failure = f"dynamic quantisation left the file at {ratio:.0%} of its fp32 size"
        return export.model_copy(update={"checksum": None, "failure": failure})

    def export_file(self, runtime: str) -> Path:
        return self / f"local/{runtime}.onnx"

    def has_file(self, runtime: str) -> bool:
        export, file = self.export(runtime), self.export_file(runtime)
        return bool(export and file.is_file() and checksum(file.read_bytes()) == export.checksum)

    def lacks_file(self, runtime: str) -> bool:
        """Whether it has yet to be tried, or was made but is not here."""
        export = self.export(runtime)
        if export and export.failure:
            return export.method is not None  # it failed `_judged_by_size`; another method may do
        return not self.has_file(runtime)

    def is_scored(self, study: Study, runtime: str) -> bool:
        """Whether a report has all that it can have of this export."""
        export, stages = self.export(runtime), export_stages(study, runtime)
        return bool(export and (export.failure or all(map(self.has_stage, stages))))

    def is_exported(self, study: Study, runtime: str) -> bool:
        return self.is_scored(study, runtime) and not self.lacks_file(runtime)

    def awaits_export(self, job: Job) -> bool:
        done = all(self.is_exported(job.study, name) for name in job.study.exports_of(job.arch))
        return not done and (self / WEIGHTS).exists()

    def write_timing(self, timing: TimingRecord) -> None:
        write_sealed(self / f"timing/{timing.hardware.id}-{timing.runtime}.json", timing)

    def timings(self) -> list[TimingRecord]:
        files = sorted((self / "timing").glob("[!.]*.json"))
        try:
            return [read_sealed(file, TimingRecord) for file in files]
        except Refusal as error:
            raise Refusal(f"{error} Delete it, and `cnnvit run` times the runs again.") from None
