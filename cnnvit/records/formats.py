"""The JSON files of a run folder. A new field needs a default, or a new format and a migration."""

from typing import Literal

from pydantic import ConfigDict, Field, JsonValue

from cnnvit.errors import counted
from cnnvit.study.datasets import DataName
from cnnvit.study.finalists import needs_timing
from cnnvit.study.fingerprint import digest
from cnnvit.study.recipe import Normalisation
from cnnvit.study.schema import Screen, Study, Timing
from cnnvit.study.stages import Stage
from cnnvit.study.values import Frozen

FORMAT = 1
MIN_INT8_SHARE = 0.7  # of a file's weights must be 8-bit to call it int8, which halves their size


class Hardware(Frozen):
    cpu: str
    cores: int
    accelerator: str | None = None

    @property
    def id(self) -> str:
        return digest(self.model_dump(exclude_defaults=True))[:8]

    def __str__(self) -> str:
        return self.accelerator or f"{self.cpu}, {counted(self.cores, 'core')}"


class Code(Frozen):
    """The training source, and how it behaves: see `cnnvit.training.probes`."""

    fingerprint: str
    recipe_probe: tuple[float, ...]
    model_probe: tuple[float, ...]  # empty for a model that differs even from itself
    split: str | None = None  # the digest of the split that it made
    balanced: bool = False  # whether its loss made up for uneven classes
    # Of the class prior and the choice of epoch. The default is that of records which lack it.
    selection_probe: str = "07f100c95a4486e8"


class Attempt(Frozen):
    """One process's go at a run."""

    number: int
    started: str
    commit: str | None
    versions: dict[str, str]
    hardware: Hardware
    precision: Literal["fp32", "bf16", "fp16", "fp64"]
    threads: int
    code: Code
    pretrained: str | None = None  # the digest of the weights that it started from, if any
    compiled: bool = False


class Attempts(Frozen):
    """local/attempts.json: every attempt so far, finished or not."""

    attempts: tuple[Attempt, ...]


class DataRecord(Frozen):
    # The files keep the keys that they have had since format 1.
    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    name: str
    classes: tuple[str, ...]
    superclasses: tuple[str, ...] | None = Field(
        validation_alias="groups", serialization_alias="groups"
    )
    counts: dict[str, int]
    split_digest: str
    broken: tuple[str, ...] = ()  # unreadable images that were left out
    reading: int = 1  # how image files became pixels: see `cnnvit.data.pixels`
    # By split, a number for each held-out image that it shares with its family or group.
    families: dict[str, tuple[int, ...]] = Field(
        default_factory=dict, validation_alias="owners", serialization_alias="owners"
    )
    # By split, the places of the held-out images that have a relative in training.
    with_relative: dict[str, tuple[int, ...]] = Field(default_factory=dict)
    depth: int | None = None  # the bits of deep grey images whose files declare none


class Completion(Frozen):
    """complete.json, written last: only this says that training is done."""

    id: str
    attempt: int
    checksums: dict[str, str]
    best_epoch: int
    steps: int
    params: int
    macs: int
    data: DataRecord
    attempts: tuple[Attempt, ...]
    normalisation: Normalisation | None = None  # the checkpoint's own, in place of the recipe's
    outputs: tuple[tuple[float, ...], ...] = ()  # of the kept weights: see `cnnvit.training.probes`
    log_prior: tuple[float, ...] = ()  # added to a balanced model's logits to get probabilities


class StageRecord(Frozen):
    """eval/<stage>.json, written after the Parquet file beside it."""

    stage: Stage
    weights: str
    checksum: str
    temperature: float | None = None


class Quantisation(Frozen):
    """One way to quantise a run, and the share of validation images that it cost."""

    method: str
    lost: float
    latency_ms: float
    expected_lost: float | None = None  # see `cnnvit.deploy.loss`


class ExportRecord(Frozen):
    """exports/<runtime>.json: the file local/<runtime>.onnx, or why there can be none."""

    runtime: str
    weights: str
    checksum: str | None
    file_bytes: int
    failure: str | None
    method: str | None
    trials: tuple[Quantisation, ...]
    int8_share: float | None = None  # of the weights; records of 0.4.0 and before lack it

    @property
    def precision(self) -> str:
        return "int8" if self.runtime == "int8" else "fp32"


class TimingRecord(Frozen):
    """timing/<hardware>-<runtime>.json. Runs with the same `measured` were timed in turns."""

    hardware: Hardware
    runtime: str
    precision: str
    settings: Timing
    versions: dict[str, str]
    measured: str
    weights: str
    samples_ms: tuple[float, ...]
    busy_cores: float | None = None  # that other processes used meanwhile
    file: str | None = None  # the checksum of the export that was timed
    file_bytes: int | None = None
    images_per_second: float | None = None
    memory_mib: float | None = None
    imported: bool = False  # from an export's script


class Cost(Frozen):
    """Of one model that a screen considers, with random weights."""

    params: int  # in `Costs`, without its head
    params_a_class: int
    macs: int
    latency_ms: float
    batched_ms: float  # an image, on all the threads and in the precision that trains
    download_mib: float

    @property
    def figures(self) -> dict[str, float]:
        """Under the selector's names."""
        own = self.model_dump(include={"params", "macs", "latency_ms"})
        return own | {"file_mib": 4 * self.params / 2**20}


class Costs(Frozen):
    """costs/<id>.json in the cache."""

    hardware: Hardware
    models: dict[str, Cost]

    def with_heads(self, classes: int) -> dict[str, Cost]:
        return {
            arch: cost.model_copy(update={"params": cost.params + classes * cost.params_a_class})
            for arch, cost in self.models.items()
        }


class Screened(Frozen):
    """How far one model came in a screen."""

    model_config = ConfigDict(extra="ignore")

    cost: Cost
    images: int = 0  # in its last round
    accuracy: float | None = None  # balanced, in that round
    dropped: str = ""
    is_over: bool = False  # a limit


class Screening(Frozen):
    """screens/screen-<id>.json in a runs folder."""

    model_config = ConfigDict(extra="ignore")

    hardware: Hardware
    commit: str | None
    split_digest: str
    settings: Screen | None = None  # a screen without them read only each model's last layer
    models: dict[str, Screened]
    unfetched: tuple[str, ...]
    frozen: tuple[str, ...]  # the finalists that become runs as they are
    tuned: tuple[str, ...]  # and those that are fine-tuned
    teacher: str | None = None  # of those
    int8: tuple[str, ...] = ()  # the models that can meet the limits only as int8

    def is_current(self, study: Study, split_digest: str) -> bool:
        """A checkpoint that could not be fetched gets another try."""
        if not (self.settings and study.screen) or self.unfetched:
            return False
        has_teachers = any(each.is_over for each in self.models.values())
        if has_teachers and self.settings.quick and not study.screen.quick:
            return False
        if self.int8 and needs_timing(study):  # it is then judged in the runtime that it names
            return False
        is_same_size = self.settings.larger_size == study.screen.larger_size
        return is_same_size and split_digest == self.split_digest


class Progress(Frozen):
    """local/progress.json: how far the newest attempt has come."""

    step: int
    steps: int
    seconds_per_step: float

    @property
    def seconds_left(self) -> float:
        return (self.steps - self.step) * self.seconds_per_step


class Resolved(Frozen):
    """studies/<name>/resolved-<id>.json in a runs folder: a study with its data and flags."""

    study: dict[str, JsonValue]
    declared: tuple[str, ...]  # the study file's `data`, from the runs folder: projects get moved
    made: str
    by_command: bool  # or else by a notebook that was executed on its own


class DataBinding(Frozen):
    """datasets.json, in a published report or an earlier release's runs folder."""

    declared: tuple[str, ...]  # the last part of each of the study file's `data`
    datasets: tuple[DataName, ...]
    sources: tuple[str, ...] = ()  # where each was read. A published one holds no path
    self_normalising: bool = False  # without it, every model was fed the recipe's mean
    flags: dict[str, JsonValue] = Field(default_factory=dict)  # the keys that its command set


class Submission(Frozen):
    """slurm/<job name>/submission.json in a runs folder: what each of the job's tasks is for."""

    made: str
    tasks: tuple[str, ...]
