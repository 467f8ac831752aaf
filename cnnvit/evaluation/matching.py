"""Holds data against a fitted model's record: are the classes its own, and the images new to it?"""

import numpy as np
from torch import nn

from cnnvit.data.dataset import Dataset, Split
from cnnvit.data.sources.source import UNSPLIT
from cnnvit.errors import Refusal, counted
from cnnvit.metrics import Array
from cnnvit.models.fitted import TrainingRecord
from cnnvit.training.remembering import image_keys, trained_on

MOST_NAMED = 5


def class_order(record: TrainingRecord | None, data: Dataset) -> list[int]:
    """The model's logit for each class of the data, and then its logits for any other classes."""
    if record is None:
        return list(range(len(data.classes)))
    unknown = [name for name in data.classes if name not in record.classes]
    if unknown:
        raise Refusal(
            f"The model was not trained on these classes: {_some(unknown)}. Its own are "
            f"{_some(list(record.classes))}. Rename them, or give load_data exclude=[...]."
        )
    others = [name for name in record.classes if name not in data.classes]
    return [record.classes.index(name) for name in (*data.classes, *others)]


def check_held_out(
    model: nn.Module, record: TrainingRecord | None, data: Dataset, split: str
) -> None:
    advice = "Give load_data the split_seed and validation_fraction that the model was trained with"
    train = data.splits.get("train", data[split][:0])
    is_same_data = record is not None and record.data_digest == data.name.digest
    if record and not record.image_keys:  # a run's model, opened where its images were not
        is_drawn_from_training = data[split].file == train.file
        if is_same_data and is_drawn_from_training and record.split_digest != data.split_digest:
            raise Refusal(
                "The model was trained on another split of these images, so it has seen some of "
                f"the {split} images. {advice}."
            )

    # A picture that the data itself has on both sides is for the audit to report.
    seen = _among(np.setdiff1d(trained_on(model), image_keys(train)), [data[split]])
    if seen:
        raise Refusal(
            f"The model was trained on {counted(len(seen), f'{split} image')}, which would "
            f"flatter its score: {_some(seen)}. {advice}, or remove them."
        )
    if record and not is_same_data and data[split].file.stem == UNSPLIT:
        print(f"This scores only the {split} split of these images. split='all' scores them all.")


def check_all_unseen(
    model: nn.Module, record: TrainingRecord | None, data: Dataset, scored: list[Split]
) -> None:
    if record and record.data_digest == data.name.digest:
        raise Refusal(
            "The model was trained on part of these images, so a score of them all would flatter "
            "it. Score split='test', and split='train' apart from it."
        )
    seen = _among(trained_on(model), scored)
    if seen:
        raise Refusal(
            f"The model was trained on {len(seen):,} of these images, which would flatter its "
            f"score: {_some(seen)}. Remove them."
        )


def _among(keys: Array, splits: list[Split]) -> list[str]:
    """The paths of the images that have one of these keys."""
    return [path for split in splits for path in split[np.isin(image_keys(split), keys)].paths]


def _some(names: list[str]) -> str:
    if len(names) <= MOST_NAMED:
        return ", ".join(names)
    return f"{', '.join(names[:MOST_NAMED])} and {len(names) - MOST_NAMED:,} more"
