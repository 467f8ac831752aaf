"""A study with a screen, turned into an ordinary study of some of its models."""

from collections.abc import Collection
from typing import NamedTuple

from cnnvit.errors import Refusal, nearest
from cnnvit.study.datasets import BUILT_IN, DataName
from cnnvit.study.fingerprint import digest
from cnnvit.study.identity import plan_jobs
from cnnvit.study.schema import FROZEN, TAUGHT, Entry, Study

SCREENED_LIMITS = {"max_params", "max_latency_ms", "max_file_mib"}
HOW = {FROZEN: "frozen", TAUGHT: "taught", "": "fine-tuned"}


class Arch(NamedTuple):
    """The parts of a name such as `mobilenet-256-frozen`."""

    key: str  # among the study's models
    size: int | None  # if it is not the recipe's
    ending: str

    def label(self, study: Study) -> str:
        return study.labels[self.key] + (f" at {self.size} px" if self.size else "")


def at_size(key: str, size: int) -> str:
    return f"{key}-{size}"


def parse_arch(study: Study, arch: str) -> Arch:
    for ending in ("", FROZEN, TAUGHT):
        stem = arch.removesuffix(ending)
        key, _, size = stem.rpartition("-")
        if stem in study.models:
            return Arch(stem, None, ending)
        if key in study.models and size.isdecimal():
            return Arch(key, int(size), ending)
    raise Refusal(f"{study.name} has no arch {arch!r}. {nearest(arch, study.models)}")


def of_finalists(
    study: Study,
    archs: list[str],
    seeds: int = 1,
    *,
    pooled: bool = True,
    teacher: str | None = None,
    int8: Collection[str] = (),
) -> Study:
    """With these models and the first seeds. An arch that ends in -frozen gets only a head."""
    models: dict[str, Entry] = {}
    self_normalised = set()
    for arch in archs:
        parts = parse_arch(study, arch)
        own: dict[str, object] = {
            "head": "frozen" if parts.ending == FROZEN else "fitted",
            "label": f"{parts.label(study)} ({HOW[parts.ending]})",
            "image_size": parts.size,
            "pooled": pooled,
            "int8": arch.removesuffix(parts.ending) in int8,
        }
        if parts.ending == TAUGHT:
            if not teacher:
                raise Refusal(f"The screen chooses {arch}'s teacher, so `cnnvit run` the study.")
            frozen = {"head": "frozen", "label": study.labels[teacher], "pooled": True}
            own["teacher"] = study.models[teacher].model_copy(update=frozen)
        models[arch] = study.models[parts.key].model_copy(update=own)
        if parts.key in study.self_normalised:
            self_normalised.add(arch)

    # The limits have said what may be spent, so a cheaper model is not taken for being cheaper.
    rule = {"ties": "most-accurate", **study.selection.model_dump(exclude_unset=True)}
    changes = {
        "screen": None,
        "models": models,
        "seeds": study.seeds[:seeds],
        "self_normalised": frozenset(self_normalised),
        "selection": study.selection.model_validate(rule),
        "is_timed": needs_timing(study),
    }
    return study.model_copy(update=changes)


def needs_timing(study: Study) -> bool:
    """Whether more counts than the screen has measured."""
    rule = study.selection
    elsewhere = rule.hardware or rule.runtime != "eager" or study.evaluation.exports
    return bool(elsewhere or rule.max_p95_ms or rule.max_memory_mib or rule.has_weights)


def costs_id(study: Study) -> str:
    """Of what decides the models' sizes and speeds."""
    frozen = of_finalists(study, [arch + FROZEN for arch in study.models])
    ids = {job.arch: job.spec.id for job in plan_jobs(frozen, [BUILT_IN["digits"]])}
    return digest([ids, study.evaluation.timing.threads])[:12]


def screen_id(study: Study, dataset: DataName) -> str:
    """Of what a screen is asked: these models on this data, the limits, and what to rank by."""
    assert study.screen
    frozen = of_finalists(study, [arch + FROZEN for arch in study.models], pooled=False)
    ids = {job.arch: job.spec.id for job in plan_jobs(frozen, [dataset])}
    keys = {*SCREENED_LIMITS, "runtime", "hardware"}
    if study.selection.normal:
        keys |= {"normal", "max_miss"}
    return digest([ids, study.selection.model_dump(include=keys), study.screen.finalists])[:12]
