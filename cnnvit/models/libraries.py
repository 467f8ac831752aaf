"""torchvision's and timm's models by name, and their published weights by tag."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

from torch import Tensor, nn

from cnnvit.errors import Refusal, nearest
from cnnvit.study.recipe import Normalisation

# Weights that came in through these would be missing from the run's record.
LOADING_ARGS = {"weights", "pretrained", "checkpoint_path", "pretrained_cfg_overlay"}
# These two have extra training heads, and their published weights expect rescaled pixels.
INCEPTIONS = ("googlenet", "inception_v3")


def _library(library: str, name: str) -> Any:
    """The library, once it is known to have this model."""
    try:
        module = import_module("torchvision.models" if library == "torchvision" else library)
    except ModuleNotFoundError:
        raise Refusal(f"{library}:{name} needs {library}: pip install {library}") from None
    known = module.list_models(module) if library == "torchvision" else module.list_models()
    if name not in known:
        raise Refusal(f"{library} has no {name!r}. {nearest(name, known)}")
    return module


def library_maker(library: str, name: str, size: int, pretrained: bool) -> Callable[..., nn.Module]:
    """A call that builds the model with random weights, for images of this size."""
    module, defaults = _library(library, name), {}
    if library == "timm":
        settings = module.get_pretrained_cfg(name)
        if settings and settings.fixed_input_size:
            defaults["img_size"] = size
        return partial(module.create_model, name, **defaults)
    if name.startswith("vit_"):
        defaults["image_size"] = size
    if name in INCEPTIONS:
        defaults |= {"aux_logits": False, "init_weights": True, "transform_input": pretrained}
    return partial(module.get_model, name, **defaults)


def published_pairs(library: str, name: str) -> dict[str, Normalisation]:
    """Each tag, and the mean and deviation that its weights were trained with."""
    module = _library(library, name)
    if library == "timm":
        tagged = module.list_pretrained(f"{name}.*")
        found = {full.partition(".")[2]: module.get_pretrained_cfg(full) for full in tagged}
    else:
        found = {weights.name: weights.transforms() for weights in module.get_model_weights(name)}
    # A checkpoint of grey images has one value for all channels.
    return {
        tag: Normalisation(mean=(*each.mean,) * (n := 3 // len(each.mean)), std=(*each.std,) * n)
        for tag, each in found.items()
        if len(each.mean) in (1, 3)
    }


def published_weights(library: str, name: str, tag: str, size: int) -> dict[str, Tensor]:
    """Downloaded by the library into its own cache, and adapted by it where it can."""
    tags = published_pairs(library, name)
    if library == "timm":
        load = partial(library_maker(library, name, size, True), pretrained_cfg=tag)
        load = partial(load, pretrained=True)
    else:
        load = partial(_library(library, name).get_model, name, weights=tag)
    if tag not in tags:
        raise Refusal(
            f"{library}:{name} has no weights tagged {tag!r}. Give a weights file, or an exact "
            f"tag, since a default changes between releases: {', '.join(tags) or 'it has none'}."
        )
    try:
        if library == "timm":
            from cnnvit.models.hub import in_reach  # the Hub's client is slow to import

            in_reach()
        tensors = load().state_dict()
    except Exception as error:  # each library, and each version of its HTTP client, has its own
        raise Refusal(
            f"Could not fetch {library}:{name}'s weights {tag} ({str(error)[:200]}). Check the "
            "network, or download them elsewhere and write 'weights: FILE'."
        ) from error
    extra = ("AuxLogits.", "aux1.", "aux2.") if name in INCEPTIONS else ()
    return {key: value for key, value in tensors.items() if not key.startswith(extra)}
