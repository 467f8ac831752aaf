"""Whose mean and deviation a pretrained model is fed: the study's, or its checkpoint's."""

from typing import Any

from cnnvit.study.schema import StudyFile

KEYS = {"mean", "std"}


def self_normalised(study: StudyFile, files: list[dict[str, Any]]) -> frozenset[str]:
    """The pretrained archs for which the study sets no pair. `files` ends with the first parent.

    A pair is meant for the models that its file knows of. A checkpoint that is added to `demo`
    should not get the statistics of digits. A file without any model means its pair for all.
    """
    pretrained = {arch for arch, entry in study.models.items() if entry.weights}
    if not KEYS & study.recipe.model_fields_set:
        return frozenset(pretrained)
    later: set[str] = set()
    for place, keys in enumerate(files):
        if any((keys.get("recipe") or {}).get(key) for key in KEYS):
            knows_models = any(each.get("models") for each in files[place:])
            return frozenset(pretrained & later if knows_models else ())
        entries = (keys.get("models") or {}).items()
        later |= {str(arch) for arch, entry in entries if {"model", "weights"} & set(entry or ())}
    return frozenset()
