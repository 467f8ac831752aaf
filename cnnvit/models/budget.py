"""Checks a study's models before any training: that they fit the data, and their budgets."""

import pandas as pd
import torch
from torch import nn

from cnnvit.errors import Refusal
from cnnvit.models.build import BUILT_IN, build_start, build_unloaded
from cnnvit.models.cost import count_macs, count_params
from cnnvit.models.logits import keep_only_logits, logits_in
from cnnvit.models.pooled import with_pooling
from cnnvit.study.schema import Study
from cnnvit.study.values import LIBRARIES


def build_arch(study: Study, arch: str, classes: int, loaded: bool = True) -> nn.Module:
    """Unless `loaded`, a pretrained model is left with random weights, and nothing is fetched."""
    entry, size = study.models[arch], study.size_of(arch)
    try:
        for key in sorted(entry.args.keys() & {"num_classes", "image_size"}):
            raise Refusal(f"leave {key} out of args: it comes from the data and the recipe.")
        build = build_start if loaded else build_unloaded
        model = build(entry.model, classes, size, entry.args, entry.weights)
        if entry.model.partition(":")[0] not in (*BUILT_IN, *LIBRARIES):
            keep_only_logits(model, classes)
        return with_pooling(model, size, classes) if entry.pooled else model
    except Refusal as error:
        raise Refusal(f"{study.path}: models.{arch}: {error}") from error


def check_logits(model: nn.Module, size: int, classes: int) -> None:
    """In training mode too, where some models give more than logits."""
    for training in (False, True):
        try:
            with torch.no_grad():
                logits = logits_in(model.train(training)(torch.zeros(2, 3, size, size)), classes)
        except (RuntimeError, AssertionError, ValueError) as error:
            raise Refusal(
                f"it fails on {size}-pixel images; check recipe.image_size. ({error})"
            ) from error
        shape = tuple(logits.shape) if torch.is_tensor(logits) else type(logits).__name__
        if shape != (2, classes):
            raise Refusal(f"two images must give (2, {classes}) logits, not {shape}.")


def costs(study: Study, classes: int) -> pd.DataFrame:
    """Each arch's params and macs, and by what share each exceeds its tier's smallest."""
    rows = {}
    for arch in study.models:
        size = study.size_of(arch)
        model = build_arch(study, arch, classes, loaded=False)
        try:
            check_logits(model, size, classes)
            rows[arch] = {"params": count_params(model), "macs": count_macs(model, size)}
        except Refusal as error:
            raise Refusal(f"{study.path}: models.{arch}: {error}") from error
    table = pd.DataFrame.from_dict(rows, orient="index")
    tiers = [entry.tier or "" for entry in study.models.values()]
    gaps = table / table.groupby(pd.Series(tiers, table.index)).transform("min") - 1
    return table.join(gaps.add_suffix("_gap"))


def matched_costs(study: Study, classes: int) -> pd.DataFrame:
    """The costs, unless the study declares a matched budget that its models miss."""
    table = costs(study, classes)
    if study.budget:
        missed = [
            f"  {arch} has {table.at[arch, cost]:,} {name}, {gap:.2%} more than "
            f"{tier[cost].idxmin()}'s {tier[cost].min():,}"
            for tier in (table.loc[archs] for archs in study.tiers.values())
            for cost, name in (("params", "parameters"), ("macs", "MACs"))
            for arch, gap in tier[f"{cost}_gap"].items()
            if gap > study.budget.tolerance
        ]
        if missed:
            raise Refusal(
                f"{study.path}: budget: the models are not within {study.budget.tolerance:.2%} of "
                "each other.\n" + "\n".join(missed) + "\nFind args that match with `cnnvit match`, "
                "raise budget.tolerance, or write 'budget: null' to compare unmatched models."
            )
    return table
