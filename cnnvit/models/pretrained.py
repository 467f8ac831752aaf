"""Puts pretrained weights into every layer of a model but its head."""

import hashlib
import pickle
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from cnnvit import places
from cnnvit.errors import Refusal
from cnnvit.models.libraries import published_weights
from cnnvit.study.weights import LIBRARIES, is_file


def read_weights(model: str, weights: str, image_size: int) -> dict[str, Tensor]:
    """`weights` is a file, a tag of the model's own library, or timm:NAME.TAG."""
    if is_file(weights):
        return _read_file(places.in_project(weights))
    library, _, name = model.partition(":")
    if weights.startswith("timm:"):
        library, (name, _, weights) = "timm", weights.removeprefix("timm:").partition(".")
    if library not in LIBRARIES:
        raise Refusal(f"{model} has no tags: weights must be a .safetensors, .pt or .pth file.")
    return published_weights(library, name, weights, image_size)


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


def load_body(model: nn.Module, wider: nn.Module, tensors: dict[str, Tensor]) -> None:
    """`wider` is the model with one more class: the tensors whose shapes differ are the head."""
    own, other = model.state_dict(), wider.state_dict()
    head = {key for key, value in own.items() if value.shape != other[key].shape}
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
    if told := [f"{len(keys)} {why} ({min(keys)}, ...)" for why, keys in misfits.items() if keys]:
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
