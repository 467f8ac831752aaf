"""What was asked for: a run's spec and its id."""

import re
import sys
from dataclasses import dataclass, replace
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Literal

from pydantic import JsonValue

from cnnvit import places
from cnnvit.errors import Refusal, nearest
from cnnvit.study.datasets import DataName
from cnnvit.study.fingerprint import digest, fingerprint, identify
from cnnvit.study.recipe import Recipe
from cnnvit.study.schema import Study
from cnnvit.study.values import LIBRARIES, Frozen, Seed


class RunSpec(Frozen):
    """Everything that decides a run's weights, and nothing else: no path, label or device."""

    model: str
    args: dict[str, JsonValue]
    source: str | None = None
    weights: str | None = None
    self_normalised: bool = False  # fed its checkpoint's mean and deviation, not the recipe's
    head: Literal["frozen", "fitted"] | None = None
    pooled: bool = False
    teacher: str | None = None  # the id of its teacher's frozen run
    data: str
    families: str | None = None  # the digest of which related images stay together
    recipe: Recipe
    seed: Seed

    @property
    def id(self) -> str:
        return digest(self.model_dump(mode="json", exclude_defaults=True))[:12]

    @property
    def folder_name(self) -> str:
        return f"{re.sub(r'[^A-Za-z0-9_]+', '-', self.model)}-seed{self.seed}-{self.id}"


@dataclass(frozen=True)
class Job:
    """One cell of a study's grid, or one trial of its search."""

    study: Study
    arch: str
    dataset: DataName
    spec: RunSpec
    seed: int  # a frozen model draws nothing, so one run of it serves every seed
    trial: int | None = None  # from 1

    @property
    def title(self) -> str:
        on = f" on {self.dataset.name}" if len(self.study.datasets or self.study.data) > 1 else ""
        which = f"trial {self.trial}" if self.trial else f"seed {self.seed}"
        return f"{self.arch} {which}{on}"

    def with_seed(self, seed: int) -> "Job":
        """The same model and recipe, as a run of the study."""
        drawn = {} if self.spec.head == "frozen" else {"seed": seed}
        return replace(self, spec=self.spec.model_copy(update=drawn), seed=seed, trial=None)


def plan_job(
    study: Study, arch: str, seed: int, dataset: DataName, trial: int | None = None
) -> Job:
    if arch not in study.models:
        raise Refusal(f"{study.name} has no arch {arch!r}. {nearest(arch, study.models)}")
    if trial and trial > len(study.trials):
        raise Refusal(f"There is no trial {trial}: {study.name} has {len(study.trials)} a model.")
    entry = study.models[arch]
    model, source, where = entry.model, None, f"{study.path}: models.{arch}"
    origin, _, function = model.rpartition(":")
    if origin and origin not in LIBRARIES:
        model, source = f"own:{function}", _own_source(origin, where)
    recipe = study.recipe_of(arch, study.trials[trial - 1] if trial else {})
    if dataset.mirror_changes_label and entry.head != "frozen":
        recipe = recipe.model_copy(update={"flip": False})
    spec = RunSpec(
        model=model,
        args=entry.args,
        source=source,
        weights=identify(entry.weights, where),
        self_normalised=arch in study.self_normalised,
        head=entry.head,
        pooled=entry.pooled,
        teacher=teacher_job(study, arch, dataset).spec.id if entry.teacher else None,
        data=dataset.digest,
        families=dataset.families_digest,
        recipe=recipe,
        seed=0 if entry.head == "frozen" else seed,
    )
    return Job(study, arch, dataset, spec, seed, trial)


def teacher_job(study: Study, arch: str, dataset: DataName) -> Job:
    """The frozen run whose features this model learns. It need never be made."""
    models = {arch: study.models[arch].teacher}
    return plan_job(study.model_copy(update={"models": models}), arch, 0, dataset)


def plan_jobs(study: Study, datasets: list[DataName]) -> list[Job]:
    return [
        plan_job(study, arch, seed, dataset)
        for dataset in datasets
        for arch in study.models
        for seed in study.seeds
    ]


def _own_source(origin: str, where: str) -> str:
    """The fingerprint of the file that defines a user's model. The file is read, never run."""
    file = Path(origin)
    if not origin.endswith(".py"):
        search = [*map(str, places.code_folders()), *sys.path]
        for part in origin.split("."):
            found = PathFinder.find_spec(part, search)
            if found is None:
                raise Refusal(f"{where}: there is no module {origin!r}. Is it installed?")
            search = list(found.submodule_search_locations or [])
            file = Path(found.origin or origin)
    try:
        return fingerprint([file])
    except (OSError, SyntaxError) as error:
        raise Refusal(f"{where}: cannot read {file}: {error}") from None
