"""What a model knows of its training, and the mean and standard deviation that its inputs need.

None of it is a key of the state dict, which must load strictly into a model that cnnvit has never
seen. It travels in the state dict's metadata, which `torch.save` keeps.
"""

from typing import Any

import torch
from pydantic import ConfigDict
from torch import nn

from cnnvit.errors import Refusal
from cnnvit.study.recipe import Normalisation, Recipe
from cnnvit.study.values import Frozen

METADATA_KEY = "cnnvit"
RAW_PIXELS = Normalisation(mean=(0, 0, 0), std=(1, 1, 1))


class TrainingRecord(Frozen):
    """A fitted model has one as `model.training_record`."""

    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")

    classes: tuple[str, ...]  # in the order of the logits
    image_size: int
    normalisation: Normalisation
    log_prior: tuple[float, ...]
    data_digest: str
    split_digest: str
    image_keys: bytes  # eight bytes for each image that it, or a part of it, was trained on
    weights_digest: str = ""

    def __repr__(self) -> str:
        return f"TrainingRecord({self.model_dump(exclude={'image_keys'})})"

    __str__ = __repr__


def record_of(model: nn.Module) -> TrainingRecord | None:
    return vars(model).get("training_record")


def attach(model: nn.Module, record: TrainingRecord) -> None:
    carry_records(model)
    vars(model).update(training_record=record, log_prior=record.log_prior)
    if vars(model).get("normalisation"):
        vars(model)["normalisation"] = record.normalisation


def carry_records(model: nn.Module) -> None:
    """From now on, the model's record is saved and loaded with its state dict."""
    takes_hooks = not isinstance(model, torch.jit.ScriptModule)
    if takes_hooks and "training_record" not in vars(model):
        vars(model)["training_record"] = None
        model.register_state_dict_post_hook(_save_record)
        model.register_load_state_dict_pre_hook(_load_record)


def _save_record(model: nn.Module, tensors: Any, prefix: str, metadata: dict[str, Any]) -> None:
    record = record_of(model)
    if record:
        metadata[METADATA_KEY] = record.model_dump_json()


def _load_record(
    model: nn.Module, tensors: dict[str, Any], prefix: str, metadata: dict[str, Any], *_: Any
) -> None:
    if not tensors.keys() >= model.state_dict(prefix=prefix).keys():
        return  # only a part is replaced
    if METADATA_KEY in metadata:
        attach(model, TrainingRecord.model_validate_json(metadata[METADATA_KEY]))
    elif record_of(model):
        vars(model).update(training_record=None, log_prior=())


def expected_normalisation(model: nn.Module, recipe: Recipe) -> Normalisation | None:
    """That of the model's weights, or of its pretrained parts; None if the recipe decides."""
    record = record_of(model)
    if vars(model).get("normalisation"):
        return Normalisation(**dict(vars(model)["normalisation"]))
    if record:
        return record.normalisation
    if "normalisation" in vars(model):
        return None
    if _is_pretrained_by_timm(model):
        config = vars(model)["pretrained_cfg"]
        repeats = 3 // len(config["mean"])  # a checkpoint of grey images has one value
        return Normalisation(mean=config["mean"] * repeats, std=config["std"] * repeats)
    if recipe.normalisation == RAW_PIXELS:  # for a wrapper that normalises them itself
        return None

    found = {expected_normalisation(part, recipe) for part in model.children()} - {None}
    if len(found) > 1:
        raise Refusal(
            "The model's parts were trained with different means and standard deviations. "
            "Normalise each part's inputs in forward, and give the recipe a mean of [0, 0, 0] and "
            "a std of [1, 1, 1]."
        )
    return found.pop() if found else None


def _is_pretrained_by_timm(model: nn.Module) -> bool:
    """timm describes a checkpoint whether or not it loaded it. But the scales and shifts of
    normalisation layers start out constant, and training makes them vary."""
    config = vars(model).get("pretrained_cfg")
    if not (isinstance(config, dict) and "mean" in config):
        return False
    layers = [layer for layer in model.modules() if "Norm" in type(layer).__name__]
    vectors = [each for layer in layers for each in layer.parameters(recurse=False)]
    return not vectors or any(vector.min() != vector.max() for vector in vectors)
