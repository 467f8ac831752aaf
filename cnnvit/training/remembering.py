"""Gives a trained model its record, and keeps a copy in the cache under the digest of its weights.

So the record is found again whatever the weights were saved as, and whatever they are loaded into.
"""

from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn.parameter import is_lazy

from cnnvit import places
from cnnvit.data.dataset import Split
from cnnvit.errors import Refusal
from cnnvit.metrics import Array
from cnnvit.models.fitted import TrainingRecord, attach, record_of
from cnnvit.models.pretrained import weights_digest
from cnnvit.records.files import write_atomic

KEY = np.dtype("<u8")


def image_keys(split: Split) -> Array:
    """A number for each image, which is the same in any data set and at any size."""
    with np.load(split.file.with_suffix(".npz")) as index:
        hashes = index["hashes"][split.rows]
    return np.frombuffer(hashes[:, : KEY.itemsize].tobytes(), KEY)


def trained_on(model: nn.Module) -> Array:
    """The keys of the images that the model, or any part of it, was trained on."""
    records = filter(None, map(record_of, model.modules()))
    return np.frombuffer(b"".join(record.image_keys for record in records), KEY)


def remember(model: nn.Module, record: TrainingRecord) -> None:
    record = record.model_copy(update={"weights_digest": _digest(model)})
    attach(model, record)
    with suppress(OSError, Refusal):  # the model has it, even if the cache cannot be written
        write_atomic(_file(record.weights_digest), record.model_dump_json().encode())


def recall(model: nn.Module) -> TrainingRecord | None:
    """The record of these very weights, or else that from before they were last changed."""
    own, digest = record_of(model), _digest(model)
    if not (own and own.weights_digest == digest):
        with suppress(OSError, ValueError):
            attach(model, TrainingRecord.model_validate_json(_file(digest).read_bytes()))
    return record_of(model)


def _digest(model: nn.Module) -> str:
    """Without the tensors' names, which change when a model is wrapped or compiled."""
    values = model.state_dict(keep_vars=True).values()
    tensors = [each for each in values if torch.is_tensor(each) and not is_lazy(each)]
    return weights_digest({str(place): each.cpu() for place, each in enumerate(tensors)})[:32]


def _file(digest: str) -> Path:
    return places.cache() / "fitted" / f"{digest}.json"
