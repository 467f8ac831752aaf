"""Pretrained weights: what they expect, and how they go into every layer but the head."""

import hashlib
import json
import pickle
from contextlib import suppress
from importlib import import_module
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import Tensor, nn

from cnnvit import places
from cnnvit.errors import Refusal
from cnnvit.models.libraries import published_pairs, published_weights
from cnnvit.study.recipe import Normalisation
from cnnvit.study.values import LIBRARIES, is_file

NORMALISATION_KEY = "normalisation"  # in the metadata of a run's weights
LARGE_HEAD = 2  # times the standard deviation of torch's own linear layer


def _published_as(model: str, weights: str) -> tuple[str, str, str]:
    """The library, the model's name there and the tag."""
    library, _, name = model.partition(":")
    if weights.startswith("timm:"):
        library = "timm"
        name, _, weights = weights.removeprefix("timm:").partition(".")
    if library not in LIBRARIES:
        raise Refusal(f"{model} has no tags: weights must be a .safetensors, .pt or .pth file.")
    return library, name, weights


def read_weights(model: str, weights: str, image_size: int) -> dict[str, Tensor]:
    """`weights` is a file, a tag of the model's own library, or timm:NAME.TAG."""
    if is_file(weights):
        return _read_file(places.in_project(weights))
    return published_weights(*_published_as(model, weights), image_size)


def published_classes(model: str, weights: str | None) -> int | None:
    """How large a head comes with the download; None if nothing is downloaded."""
    if not weights or is_file(weights):
        return None
    library, name, tag = _published_as(model, weights)
    known = library == "timm" and tag in published_pairs(library, name)
    return import_module(library).get_pretrained_cfg(f"{name}.{tag}").num_classes if known else 1000


def trained_with(model: str, weights: str) -> Normalisation | None:
    """The mean and standard deviation that these weights expect; None if nothing tells."""
    if not is_file(weights):
        library, name, tag = _published_as(model, weights)
        return published_pairs(library, name).get(tag)
    path = places.in_project(weights)
    with suppress(SafetensorError, OSError), safe_open(path, "pt") as file:
        metadata = file.metadata() or {}
        if NORMALISATION_KEY in metadata:
            return Normalisation.model_validate_json(metadata[NORMALISATION_KEY])
    # An older run has them in spec.json, and a download from the Hub in config.json.
    for beside, key in (("spec.json", "recipe"), ("config.json", "pretrained_cfg")):
        with suppress(OSError, ValueError, KeyError, TypeError):
            keys = json.loads(path.with_name(beside).read_bytes())[key]
            return Normalisation(mean=keys["mean"], std=keys["std"])
    library, _, name = model.partition(":")
    published = set(published_pairs(library, name).values()) if library in LIBRARIES else set()
    if len(published) > 1:
        raise Refusal(
            f"{path} does not say which mean and standard deviation it was trained with, and "
            f"{model}'s published weights differ in them. Set recipe.mean and recipe.std."
        )
    return next(iter(published), None)


def _read_file(path: Path) -> dict[str, Tensor]:
    advice = "Save it with torch.save(model.state_dict(), FILE), or as safetensors."
    try:
        if path.suffix.lower() == ".safetensors":
            return load_file(path)
        tensors = torch.load(path, map_location="cpu", weights_only=True)
    except FileNotFoundError:
        raise Refusal(f"There is no weights file {path}.") from None
    except (SafetensorError, pickle.UnpicklingError, RuntimeError, EOFError, OSError, KeyError):
        raise Refusal(f"{path} is damaged, or holds more than tensors. {advice}") from None
    if not (isinstance(tensors, dict) and all(map(torch.is_tensor, tensors.values()))):
        raise Refusal(f"{path} is no plain state dict. {advice}")
    return tensors


def find_head(model: nn.Module, wider: nn.Module) -> set[str]:
    """`wider` is the model with one more class: the tensors whose shapes differ are the head."""
    other = wider.state_dict()
    return {key for key, value in model.state_dict().items() if value.shape != other[key].shape}


def shrink_head(model: nn.Module, head: set[str]) -> None:
    """Some libraries scale a head by its outputs, which suits a thousand classes. With four, its
    first logits are so large that their gradients wreck the layers below."""
    for key, weight in model.state_dict().items():
        if key in head and weight.ndim > 1 and weight.is_floating_point():
            usual = (3 * weight[0].numel()) ** -0.5
            found = weight.std()
            if found > LARGE_HEAD * usual:
                weight.mul_(usual / found)


def load_body(model: nn.Module, head: set[str], tensors: dict[str, Tensor]) -> None:
    own = model.state_dict()
    # The wrappers of torch.compile and DataParallel leave these in a saved model's names.
    if not own.keys() & tensors.keys():
        tensors = {
            k.removeprefix("_orig_mod.").removeprefix("module."): v for k, v in tensors.items()
        }
    body = {key: value for key, value in tensors.items() if key not in head}
    counters = {key for key in own if key.endswith("num_batches_tracked")}  # older files lack them
    misfits = {
        "missing": own.keys() - head - counters - body.keys(),
        "left over": body.keys() - own.keys(),
        "of another shape": {k for k in body.keys() & own.keys() if body[k].shape != own[k].shape},
    }
    told = [f"{len(keys)} {why} ({min(keys)}, ...)" for why, keys in misfits.items() if keys]
    if told:
        raise Refusal(
            f"The weights do not fit the model. Tensors {'; '.join(told)}. Check that they are "
            "this model's, with these args and this image size."
        )
    model.load_state_dict({**own, **body})


def weights_digest(tensors: dict[str, Tensor]) -> str:
    """SHA-256 of the names and fp32 values, whatever file format they came in."""
    whole = hashlib.sha256()
    for key, value in sorted(tensors.items()):
        if value.is_floating_point():
            whole.update(key.encode() + value.detach().float().numpy().tobytes())
    return whole.hexdigest()
