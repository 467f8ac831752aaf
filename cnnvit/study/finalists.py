"""A study with a screen, turned into an ordinary study of some of its models."""

from cnnvit.errors import Refusal, nearest
from cnnvit.study.datasets import BUILT_IN, DataName
from cnnvit.study.fingerprint import digest
from cnnvit.study.identity import plan_job, plan_jobs
from cnnvit.study.schema import FROZEN, Study

SCREENED_LIMITS = {"max_params", "max_latency_ms", "max_file_mib"}


def of_finalists(study: Study, archs: list[str], seeds: int = 1) -> Study:
    """With these models and the first seeds. An arch that ends in -frozen gets only a head."""
    models, self_normalised = {}, set()
    for arch in archs:
        key = arch if arch in study.models else arch.removesuffix(FROZEN)
        if key not in study.models:
            raise Refusal(f"{study.name} has no arch {arch!r}. {nearest(arch, study.models)}")
        head, how = ("fitted", "fine-tuned") if key == arch else ("frozen", "frozen")
        label = f"{study.labels[key]} ({how})"
        models[arch] = study.models[key].model_copy(update={"head": head, "label": label})
        if key in study.self_normalised:
            self_normalised.add(arch)

    # The limits have said what may be spent, so a cheaper model is not taken for being cheaper.
    rule = {"ties": "most-accurate", **study.selection.model_dump(exclude_unset=True)}
    changes = {
        "screen": None,
        "models": models,
        "seeds": study.seeds[:seeds],
        "self_normalised": frozenset(self_normalised),
        "selection": study.selection.model_validate(rule),
        "is_timed": _needs_timing(study),
    }
    return study.model_copy(update=changes)


def _needs_timing(study: Study) -> bool:
    """Whether more counts than the screen has measured."""
    rule = study.selection
    elsewhere = rule.hardware or rule.runtime != "eager" or study.evaluation.exports
    return bool(elsewhere or rule.max_p95_ms or rule.max_memory_mib or rule.has_weights)


def costs_id(study: Study) -> str:
    """Of what decides the models' sizes and speeds."""
    models = {
        arch: entry.model_dump(include={"model", "args", "weights"})
        for arch, entry in study.models.items()
    }
    sources = [plan_job(study, arch, 0, BUILT_IN["digits"]).spec.source for arch in models]
    return digest([models, sources, study.recipe.image_size, study.evaluation.timing.threads])[:12]


def screen_id(study: Study, dataset: DataName) -> str:
    """Of what decides a screen: its frozen models on this data, and the limits."""
    assert study.screen
    frozen = of_finalists(study, [arch + FROZEN for arch in study.models])
    ids = {job.arch: job.spec.id for job in plan_jobs(frozen, [dataset])}
    limits = study.selection.model_dump(include={*SCREENED_LIMITS, "runtime", "hardware"})
    return digest([ids, limits, study.screen.finalists])[:12]
