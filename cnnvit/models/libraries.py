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
FETCH_ELSEWHERE = "You can also download the weights elsewhere, and write 'weights: FILE'."


def _library(library: str, name: str) -> Any:
    """The library, once it is known to have this model."""
    if library == "timm":
        module = import_module("timm")
        known = module.list_models()
    else:
        module = import_module("torchvision.models")
        known = module.list_models(module)  # only the classifiers
    if name not in known:
        raise Refusal(f"{library} has no {name!r}. {nearest(name, known)}")
    return module


def library_maker(library: str, name: str, size: int, pretrained: bool) -> Callable[..., nn.Module]:
    """A call that builds the model with random weights, for images of this size."""
    module = _library(library, name)
    defaults = {}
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
    """Each tag, and the mean and standard deviation that its weights were trained with."""
    module = _library(library, name)
    if library == "timm":
        tagged = module.list_pretrained(f"{name}.*")
        found = {full.partition(".")[2]: module.get_pretrained_cfg(full) for full in tagged}
    else:
        found = {weights.name: weights.transforms() for weights in module.get_model_weights(name)}
    normalisations = {}
    for tag, inputs in found.items():
        if len(inputs.mean) == 3:
            normalisations[tag] = Normalisation(mean=tuple(inputs.mean), std=tuple(inputs.std))
        elif len(inputs.mean) == 1:  # trained on grey images
            mean, std = tuple(inputs.mean), tuple(inputs.std)
            normalisations[tag] = Normalisation(mean=3 * mean, std=3 * std)
    return normalisations


def published_weights(library: str, name: str, tag: str, size: int) -> dict[str, Tensor]:
    """Downloaded into the library's own cache, and adapted by it where it can."""
    tags = published_pairs(library, name)
    if tag not in tags:
        raise Refusal(
            f"{library}:{name} has no weights tagged {tag!r}. Give a weights file, or an exact "
            f"tag, since a default changes between releases: {', '.join(tags) or 'it has none'}."
        )
    try:
        if library == "timm":
            model = _pretrained_timm(name, tag, size)
        else:
            model = _library(library, name).get_model(name, weights=tag)
    except Refusal as error:
        raise Refusal(f"{error} {FETCH_ELSEWHERE}") from error
    except Exception as error:  # from the network, a damaged file, or weights that do not fit
        raise Refusal(
            f"Could not load {library}:{name}'s weights {tag} ({str(error)[:200]}). "
            f"{FETCH_ELSEWHERE}"
        ) from error
    extra = ("AuxLogits.", "aux1.", "aux2.") if name in INCEPTIONS else ()
    return {key: value for key, value in model.state_dict().items() if not key.startswith(extra)}


def _pretrained_timm(name: str, tag: str, size: int) -> nn.Module:
    from cnnvit.models.hub import fetch  # the Hub's client is slow to import

    settings = _library("timm", name).get_pretrained_cfg(f"{name}.{tag}")
    source = {}
    if settings.hf_hub_id and not settings.file:
        # Left to itself, timm asks the Hub even for a file that is in the cache. Its custom
        # loaders are for the authors' own formats, and the Hub holds plain tensors.
        source = {"file": str(fetch(settings.hf_hub_id)), "custom_load": False}
    make = library_maker("timm", name, size, pretrained=True)
    return make(pretrained=True, pretrained_cfg=tag, pretrained_cfg_overlay=source)
