"""The cells of budget.ipynb. `cnnvit match` is one of them."""

from cnnvit.data.cache import prepare
from cnnvit.models.budget import build_arch, check_budget
from cnnvit.models.match import Target, describe, match_arch
from cnnvit.notebook.parameters import Parameters
from cnnvit.study.datasets import BUILT_IN, DataName


def _datasets(parameters: Parameters) -> list[DataName]:
    """Only their class counts matter, so no image is read where those are known."""
    study = parameters.load()
    if not parameters.data and (known := parameters.store.datasets(study)):
        return known
    return [
        BUILT_IN.get(data) or prepare(data, study.recipe.image_size, study.skip_broken)
        for data in ([parameters.data] if parameters.data else study.data)
    ]


def print_match(parameters: Parameters, target: str | Target | None = None) -> bool:
    if not parameters.free:
        print("No arguments are free, so nothing is matched.")
        return False
    classes = _datasets(parameters)[0].classes
    match = match_arch(parameters.load(), parameters.arch, parameters.free, classes, target)
    print(*describe(parameters.arch, match), sep="\n")
    return match.matched


def print_budget(parameters: Parameters) -> None:
    study, datasets = parameters.load(), _datasets(parameters)
    for dataset in datasets:
        table = check_budget(study, dataset.classes)
        print(f"{dataset.name}: {dataset.classes} classes at {study.recipe.image_size} pixels")
        for arch, params, macs, params_gap, macs_gap in table.itertuples():
            print(
                f"  {arch}: {params:,} parameters (+{params_gap:.2%}), "
                f"{macs:,} MACs (+{macs_gap:.2%})"
            )
    if study.budget:
        where = " in each tier" if len(study.tiers) > 1 else ""
        print(f"Matched within {study.budget.tolerance:.2%}{where}.")
    else:
        print("The study declares no matched budget.")
    store = parameters.store
    jobs = store.trials(study, datasets) or store.jobs(study, datasets)
    waiting = [job for job in jobs if not store.find(job).is_complete]
    for job in {job.arch: job for job in waiting if job.spec.weights}.values():
        build_arch(study, job.arch, job.dataset.classes)
        print(f"{job.arch}: its pretrained weights are here, and fit.")
