"""Makes the recipe's optimiser, or readies a given one, and sets its learning rates."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from cnnvit.study.recipe import Recipe
from cnnvit.training.device import Machine
from cnnvit.training.muon import Muon


def recipe_optimiser(model: nn.Module, recipe: Recipe, machine: Machine) -> Optimizer:
    fused = machine.device.type != "mps"
    if recipe.optimiser == "muon":
        dtype = torch.bfloat16 if machine.precision == "bf16" else machine.dtype
        return Muon(model, dtype, lr=recipe.lr, weight_decay=recipe.weight_decay, fused=fused)
    return torch.optim.AdamW(
        model.parameters(), lr=recipe.lr, weight_decay=recipe.weight_decay, fused=fused
    )


def optimised(optimiser: Optimizer) -> list[Tensor]:
    return [parameter for group in optimiser.param_groups for parameter in group["params"]]


def add_missing(optimiser: Optimizer, parameters: Iterable[Tensor]) -> None:
    """Those that the optimiser lacks become a group with its default settings."""
    known = set(optimised(optimiser))
    missing = [each for each in parameters if each.requires_grad and each not in known]
    if missing:
        optimiser.add_param_group({"params": missing})


def align_state(optimiser: Optimizer) -> None:
    """Puts the moments where their parameters are. A fused step also assumes the same layout."""
    optimiser.load_state_dict(optimiser.state_dict())
    for parameter, moments in optimiser.state.items():
        for name, value in moments.items():
            if torch.is_tensor(value) and value.ndim and value.shape == parameter.shape:
                moments[name] = torch.empty_like(parameter).copy_(value)


def make_capturable(optimiser: Optimizer, device: torch.device) -> None:
    """A CUDA graph reads the rates from the GPU. Only Adam and its subclasses are captured."""
    if isinstance(optimiser, torch.optim.Adam):
        for group in optimiser.param_groups:
            group["lr"] = torch.tensor(float(group["lr"]), device=device)
            group["capturable"] = True


def is_capturable(optimiser: Optimizer) -> bool:
    on_gpu = [group.get("capturable", False) for group in optimiser.param_groups]
    return isinstance(optimiser, torch.optim.Adam) and all(on_gpu)


def rates(optimiser: Optimizer) -> tuple[float, ...]:
    return tuple(float(group["lr"]) for group in optimiser.param_groups)


def set_rates(optimiser: Optimizer, new_rates: Sequence[float]) -> None:
    for group, rate in zip(optimiser.param_groups, new_rates, strict=True):
        if torch.is_tensor(group["lr"]):
            group["lr"].fill_(rate)
        else:
            group["lr"] = rate
