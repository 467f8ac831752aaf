"""A model's name -> a module with a fresh head."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import torch
from pydantic import BeforeValidator
from torch import nn

from cnnvit.errors import Refusal, nearest
from cnnvit.models.cnn import CNN
from cnnvit.models.fitted import carry_records
from cnnvit.models.libraries import LOADING_ARGS, library_maker
from cnnvit.models.own import import_own
from cnnvit.models.pretrained import find_head, load_body, read_weights, shrink_head, trained_with
from cnnvit.models.vit import ViT
from cnnvit.study.arguments import checked
from cnnvit.study.values import LIBRARIES, Count, is_file, split_tag

BUILT_IN: dict[str, Callable[..., nn.Module]] = {"cnn": CNN, "vit": ViT}


def _not_code(name: Any) -> Any:
    if callable(name):
        own = getattr(name, "__name__", type(name).__name__)
        raise ValueError(
            f"give a name in quotes. Call {own}(...) yourself, or save it with %%writefile "
            f"nets.py and write 'nets.py:{own}'"
        )
    return name


ModelName = Annotated[str, BeforeValidator(_not_code)]


@checked
def build_model(
    name: ModelName,
    num_classes: Count,
    *,
    image_size: Count = 32,
    weights: str | Path | None = None,
    **args: Any,
) -> nn.Module:
    """`cnn`, `vit`, `torchvision:NAME`, `timm:NAME`, `nets.py:make` or `package.module:make`.

    The maker is called with `num_classes` and `args`, and with `image_size` if it names one.
    `weights`, a tag or a file, fill every layer but the head. The module then has their mean and
    standard deviation as `normalisation`, which `fit` and `evaluate` use.

    >>> model = cnnvit.build_model("vit", num_classes=10, depth=2)
    >>> len(model.blocks)
    2
    """
    name, weights = split_tag(name, str(weights) if weights else None)
    model = build_start(name, num_classes, image_size, args, weights)
    carry_records(model)
    if weights:
        with suppress(Refusal):  # if a file does not tell, the recipe's are used
            normalisation = trained_with(name, weights)
            if normalisation:
                vars(model)["normalisation"] = normalisation
    elif name.startswith("timm:"):  # timm describes a checkpoint that was not loaded
        vars(model)["normalisation"] = None
    return model


def build_start(
    name: str, classes: int, size: int, args: dict[str, Any], weights: str | None
) -> nn.Module:
    """The model as training starts from it."""
    model = build_unloaded(name, classes, size, args, weights)
    if weights or name.partition(":")[0] in LIBRARIES:
        with torch.random.fork_rng(devices=[]):  # so a twin from scratch meets the same draws
            head = find_head(model, build_unloaded(name, classes + 1, size, args, weights))
            if weights:
                load_body(model, head, read_weights(name, weights, size))
        shrink_head(model, head)
    return model


def build_unloaded(
    name: str, classes: int, image_size: int, args: dict[str, Any], weights: str | None = None
) -> nn.Module:
    """The model that `weights` would go into, still with random ones."""
    make = find_maker(name, image_size, published=bool(weights and not is_file(weights)))
    accepted = inspect.signature(make).parameters
    in_library = name.partition(":")[0] in LIBRARIES
    for key in sorted(args.keys() & (LOADING_ARGS if in_library else {"weights"})):
        raise Refusal(f"leave {key} out of args: write 'weights: TAG' or a file beside 'model'.")
    if "image_size" in accepted:
        args = {**args, "image_size": image_size}
    if not any(p.kind is p.VAR_KEYWORD for p in accepted.values()):
        if "num_classes" not in accepted:
            raise Refusal(f"{name} must take an argument named num_classes.")
        for key in sorted(args.keys() - accepted.keys()):
            raise Refusal(f"{name} takes no argument {key!r}. {nearest(key, accepted)}")
    try:
        model = make(num_classes=classes, **args)
    except (TypeError, ValueError, RuntimeError, AssertionError, ArithmeticError) as error:
        raise Refusal(
            f"{name} cannot be built for {image_size}-pixel images with {args}: {error}"
        ) from error
    if not isinstance(model, nn.Module):
        raise Refusal(f"{name} returned {type(model).__name__}, not a torch.nn.Module.")
    return model


def find_maker(name: str, image_size: int, published: bool = False) -> Callable[..., Any]:
    origin, _, attribute = name.rpartition(":")
    if not origin:
        if name not in BUILT_IN:
            raise Refusal(
                f"There is no built-in model {name!r}. {nearest(name, BUILT_IN)} "
                "Others are written torchvision:NAME, timm:NAME or nets.py:make."
            )
        return BUILT_IN[name]
    if origin in LIBRARIES:
        return library_maker(origin, attribute, image_size, published)
    module = import_own(origin)
    known = [key for key, value in vars(module).items() if callable(value)]
    if attribute not in known:
        raise Refusal(f"{Path(origin).name} has no {attribute!r}. {nearest(attribute, known)}")
    return getattr(module, attribute)
