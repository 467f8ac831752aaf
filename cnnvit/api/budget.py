"""A study's budget: whether its models are matched, and the arguments that would match one."""

from dataclasses import replace
from pathlib import Path

import pandas as pd

from cnnvit import places
from cnnvit.data.cache import prepare
from cnnvit.errors import Refusal, nearest
from cnnvit.models.budget import build_arch, matched_costs
from cnnvit.models.match import TOLERANCE, Match, Names, Target, match_budget
from cnnvit.records.resolved import resolutions
from cnnvit.records.store import Store
from cnnvit.study.arguments import checked
from cnnvit.study.datasets import BUILT_IN
from cnnvit.study.load import load_study
from cnnvit.study.schema import Study
from cnnvit.study.values import Count


def _resolved(
    study: Study | str | Path, data: str | Path | None, runs: str | Path | None
) -> tuple[Study, Store]:
    """No image is read where the data is known, since only its classes matter."""
    study, store = load_study(study), Store(places.runs(runs))
    if study.datasets and not data:
        return study, store
    if not data:
        for earlier in resolutions(study, store):
            return earlier, store
    sources = [str(data)] if data else study.data
    size = study.recipe.image_size
    return study.on(BUILT_IN.get(name) or prepare(name, size, study) for name in sources), store


@checked
def check_budget(
    study: Study | str | Path, data: str | Path | None = None, runs: str | Path | None = None
) -> pd.DataFrame:
    """Each model's `params` and `macs`, and the share by which each exceeds its tier's smallest.

    There is a row for each model and data set. A study that misses its own `budget` is refused.
    This also fetches the pretrained weights of runs still to be trained, and checks that they fit.

    >>> costs = cnnvit.check_budget("paper")
    >>> costs["params"].to_dict()
    {'cnn': 959452, 'vit': 955236}
    """
    study, store = _resolved(study, data, runs)
    datasets = study.datasets
    tables = [matched_costs(study, each.classes).assign(dataset=each.name) for each in datasets]
    jobs = [] if study.screen else store.trials(study) or store.jobs(study)
    waiting = [job for job in jobs if job.spec.weights and not store.find(job).is_complete]
    for job in {job.arch: job for job in waiting}.values():
        build_arch(study, job.arch, job.dataset.classes)
    return pd.concat(tables).rename_axis("arch")


@checked
def match_model(
    study: Study | str | Path,
    arch: str,
    free: Names,
    to: str | None = None,
    data: str | Path | None = None,
    runs: str | Path | None = None,
    *,
    params: Count | None = None,
    macs: Count | None = None,
) -> Match:
    """Changes the `free` arguments of one of a study's models until its budget is the others'.

    Those are the other models of its tier; or the model `to`; or `params`, `macs` or both.

    >>> match = cnnvit.match_model("demo", "vit", "width mlp_width", to="cnn")
    >>> match.matched
    True
    """
    study, _ = _resolved(study, data, runs)
    if to and (params or macs):
        raise Refusal("Give a model to match (to), or its params and macs, but not both.")
    for name in (arch, to or arch):
        if name not in study.models:
            raise Refusal(f"{study.name} has no arch {name!r}. {nearest(name, study.models)}")
    if (entry := study.models[arch]).weights:
        raise Refusal(f"{arch} is pretrained, and its weights would not fit other arguments.")
    classes = study.datasets[0].classes
    targets: list[Target] = [(params, macs)]
    if not (params or macs):
        rivals = [to] if to else [other for other in study.tiers[entry.tier] if other != arch]
        targets = [build_arch(study, rival, classes, loaded=False) for rival in rivals]
    if not targets:
        raise Refusal(f"{study.name} has no other model to match: give parameters and MACs.")
    match = match_budget(
        entry.model,
        free,
        targets,
        classes,
        image_size=study.recipe.image_size,
        args=entry.args,
        tolerance=study.budget.tolerance if study.budget else TOLERANCE,
    )
    return replace(match, arch=arch)
