"""Compares models from their per-image results alone, wherever those were made."""

from dataclasses import replace

import numpy as np
import pandas as pd
from pandas.api.types import is_float_dtype, is_numeric_dtype

from cnnvit import metrics
from cnnvit.analysis.comparisons import MEASURES, differences, differences_table
from cnnvit.analysis.intervals import (
    Sample,
    balanced_sample,
    per_image_sample,
    resampled_ece,
    resampled_sample,
)
from cnnvit.errors import Refusal
from cnnvit.metrics import Array
from cnnvit.study.arguments import checked

# The columns that are used where every frame has them, and the most that each can hold.
OPTIONAL = {"confidence": 1, "nll": np.finfo(float).max, "brier": 2}


@checked
def compare(models: dict[str, pd.DataFrame | list[pd.DataFrame]]) -> pd.DataFrame:
    """Each measure's leader against each other model, with 95% intervals over seeds and images.

    Give each model one frame a seed, with a row an image. It needs `label`, and `prediction` or
    `correct`. Where all frames have `confidence`, `nll` or `brier`, those are compared too. With
    a column `group`, such as the patient, the intervals take a group as their unit.

    >>> import pandas as pd
    >>> mine = pd.DataFrame({"label": ["cat", "dog"] * 20, "prediction": ["cat", "dog"] * 20})
    >>> table = cnnvit.compare({"mine": [mine], "theirs": [mine.assign(prediction="cat")]})
    With one seed of mine and theirs, this leaves out how much training varies.
    >>> table[["Measure", "Leader", "Gap", "Verdict"]]
              Measure Leader   Gap Verdict
    0  Top-1 (points)   mine  50.0   holds
    """
    seeds = {name: own if isinstance(own, list) else [own] for name, own in models.items()}
    if len(seeds) < 2 or not all(seeds.values()):
        raise Refusal(
            "compare needs two models or more, each with a frame for each of its seeds, as in "
            "compare({'mine': [scores], 'theirs': [seed_1, seed_2]})."
        )
    frames = {
        f"frame {place} of {name!r}": frame
        for name, own in seeds.items()
        for place, frame in enumerate(own, 1)
    }
    shared = [column for column in OPTIONAL if all(column in frame for frame in frames.values())]
    for title, frame in frames.items():
        _check_columns(title, frame, shared)
        _check_one_seed(title, frame)
    _check_same_images(frames)
    alone = [name for name, own in seeds.items() if len(own) == 1]
    if alone:
        print(f"With one seed of {' and '.join(alone)}, this leaves out how much training varies.")
    groups = next((pd.factorize(f["group"])[0] for f in frames.values() if "group" in f), None)
    samples = {name: _samples(own, shared, groups) for name, own in seeds.items()}
    by_measure = pd.DataFrame(samples).to_dict("index")
    return differences_table([each for each in differences(by_measure) if each.is_best])


def _samples(
    frames: list[pd.DataFrame], columns: list[str], groups: Array | None
) -> dict[str, Sample]:
    labels, correct = pd.factorize(frames[0]["label"])[0], np.stack(list(map(_correct, frames)))
    samples = {"top1": per_image_sample(correct, groups)}
    if metrics.majority_share(labels):
        samples["balanced"] = balanced_sample(correct, labels, groups)
    for column in columns:
        values = np.stack([frame[column].to_numpy(np.float64) for frame in frames])
        if column == "confidence":
            samples["ece"] = resampled_sample(resampled_ece(values, correct, groups), groups)
        else:
            samples[column] = per_image_sample(values, groups)
    return {name: replace(own, bounds=(0, MEASURES[name].most)) for name, own in samples.items()}


def _correct(frame: pd.DataFrame) -> Array:
    if "prediction" in frame:
        return frame["prediction"].to_numpy(object) == frame["label"].to_numpy(object)
    return frame["correct"].to_numpy(bool)


def _check_columns(title: str, frame: pd.DataFrame, optional: list[str]) -> None:
    answer = "correct" if "correct" in frame and "prediction" not in frame else "prediction"
    for column in ("label", answer, *optional):
        if column not in frame:
            raise Refusal(f"compare: {title} needs a column {column!r}. It has {list(frame)}.")
        if frame[column].isna().any():
            raise Refusal(f"compare: {title} lacks some values of {column!r}. Fill them in.")
    if len(frame) < 2:
        raise Refusal(f"compare: {title} needs a row for each image, and two images or more.")
    if answer == "correct" and not frame["correct"].isin([0, 1, True, False]).all():
        raise Refusal(f"compare: in {title}, 'correct' must be True or False.")
    kinds = {is_numeric_dtype(np.asarray(frame[column])) for column in ("label", answer)}
    if answer == "prediction" and len(kinds) > 1:
        raise Refusal(
            f"compare: in {title}, give 'label' and 'prediction' both as names or both as numbers."
        )
    if is_float_dtype(frame[answer]) and (frame[answer] % 1).any():
        raise Refusal(f"compare: in {title}, 'prediction' must be a class, not a probability.")
    for column in optional:
        if not (
            is_numeric_dtype(frame[column]) and frame[column].between(0, OPTIONAL[column]).all()
        ):
            raise Refusal(
                f"compare: {title} has impossible values of {column!r}. Drop that column, or "
                "compute it from probabilities between 0 and 1."
            )


def _check_one_seed(title: str, frame: pd.DataFrame) -> None:
    """Seeds that are stacked would count as more images, and narrow every interval."""
    columns = frame.reset_index(allow_duplicates=True)
    signs = {"its index repeats": frame.index.has_duplicates}
    if isinstance(frame.index, pd.MultiIndex):  # as from pd.concat with keys
        inner = frame.index.droplevel(0)
        parts = frame.index.get_level_values(0).nunique()
        signs["its inner index repeats"] = parts > 1 and len(inner) == parts * inner.nunique()
    for name in ("path", "file"):
        if name in frame:
            signs[f"its {name}s repeat"] = frame[name].duplicated().any()
    if "seed" in columns:
        signs["it has several seeds"] = len(set(columns["seed"].to_numpy().flat)) > 1
    for sign, is_seen in signs.items():
        if is_seen:
            raise Refusal(
                f"compare: {title} seems to hold images more than once, as {sign}. Give a list "
                "with one frame for each seed, and in each a row for each image."
            )


def _check_same_images(frames: dict[str, pd.DataFrame]) -> None:
    """Each mark of the images must be the same in all the frames that have it."""
    first: dict[str, tuple[str, object]] = {}
    for title, frame in frames.items():
        marks = {"numbers of rows": len(frame), "attrs['images']": frame.attrs.get("images")}
        marks["indexes"] = frame.index.tolist()
        marks |= {
            f"{name}s": frame[name].tolist() for name in ("path", "label", "group") if name in frame
        }
        for name, mark in marks.items():
            if mark is not None and first.setdefault(name, (title, mark))[1] != mark:
                raise Refusal(
                    f"compare: {first[name][0]} and {title} are not of the same images in the same "
                    f"order: their {name} differ. Score every model on one split of one data set."
                )
