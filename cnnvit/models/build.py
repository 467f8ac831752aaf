"""A model's name -> a module with fresh weights."""

import inspect
import sys
from collections.abc import Callable
from functools import partial
from importlib import import_module, util
from pathlib import Path
from typing import Any

from torch import nn

from cnnvit import places
from cnnvit.errors import Refusal, nearest
from cnnvit.models.cnn import CNN
from cnnvit.models.vit import ViT

BUILT_IN: dict[str, Callable[..., nn.Module]] = {"cnn": CNN, "vit": ViT}


def build_model(name: str, num_classes: int, *, image_size: int = 32, **args: Any) -> nn.Module:
    """`cnn`, `vit`, `torchvision:NAME`, `timm:NAME`, `nets.py:make` or `package.module:make`.

    The maker is called with `num_classes` and `args`, and with `image_size` if it names one.
    """
    make = _maker(name)
    accepted = inspect.signature(make).parameters
    if "image_size" in accepted:
        args["image_size"] = image_size
    if not any(p.kind is p.VAR_KEYWORD for p in accepted.values()):
        if "num_classes" not in accepted:
            raise Refusal(f"{name} must take an argument named num_classes.")
        for key in sorted(args.keys() - accepted.keys()):
            raise Refusal(f"{name} takes no argument {key!r}. {nearest(key, accepted)}")
    try:
        model = make(num_classes=num_classes, **args)
    except (TypeError, ValueError, RuntimeError) as error:
        raise Refusal(f"{name} cannot be built with {args}: {error}") from error
    if not isinstance(model, nn.Module):
        raise Refusal(f"{name} returned {type(model).__name__}, not a torch.nn.Module.")
    return model


def _maker(name: str) -> Callable[..., Any]:
    origin, _, attribute = name.rpartition(":")
    if not origin:
        if name not in BUILT_IN:
            raise Refusal(
                f"There is no built-in model {name!r}. {nearest(name, BUILT_IN)} "
                "Others are written torchvision:NAME, timm:NAME or nets.py:make."
            )
        return BUILT_IN[name]
    try:
        module = _import_file(origin) if origin.endswith(".py") else import_module(origin)
    except ModuleNotFoundError as error:
        raise Refusal(f"{name} needs {error.name}, which is not installed.") from None
    if origin == "torchvision":
        known = module.models.list_models(module.models)
        maker = partial(module.models.get_model, attribute)
    elif origin == "timm":
        known, maker = module.list_models(), partial(module.create_model, attribute)
    else:
        known = [key for key, value in vars(module).items() if callable(value)]
        maker = getattr(module, attribute, None)  # type: ignore[assignment]
    if attribute not in known:
        raise Refusal(f"{Path(origin).name} has no {attribute!r}. {nearest(attribute, known)}")
    return maker


def _import_file(file: str) -> Any:
    path = places.in_project(file)
    spec = util.spec_from_file_location(f"cnnvit_own_{path.stem}", path)
    if not (path.is_file() and spec and spec.loader):
        raise Refusal(f"There is no model file {path}.")
    sys.modules[spec.name] = module = util.module_from_spec(spec)
    # Compiled from the source each time: a cached .pyc could be older than the run's id says.
    exec(compile(path.read_bytes(), path, "exec"), vars(module))
    return module
