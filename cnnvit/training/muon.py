"""Muon (Jordan and others, 2024): momentum whose matrices are made nearly orthogonal.

torch's own takes neither convolutions nor float64, which the probes need.
"""

import math
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

MOMENTUM = 0.9
STEPS = 4
QUINTIC = (3.4445, -4.7750, 2.0315)
ADAMW_SIZE = 0.2  # about the root mean square of AdamW's update, so that one `lr` serves both


def hidden_matrices(model: nn.Module) -> list[nn.Parameter]:
    """The weights of linear layers and ungrouped convolutions, but for those on pixels and the
    last, which is taken to be the head."""
    layers = [m for m in model.modules() if isinstance(m, nn.Linear | nn.Conv1d | nn.Conv2d)]
    weights = [
        layer.weight
        for layer in layers[:-1]
        if getattr(layer, "groups", 1) == 1 and getattr(layer, "in_channels", None) != 3
    ]
    return [weight for weight in dict.fromkeys(weights) if isinstance(weight, nn.Parameter)]


def orthogonalise(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """(count, rows, columns) -> the same singular vectors, with singular values near 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalise(matrices.mT, dtype).mT
    a, b, c = QUINTIC
    x = (matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)).to(dtype)
    for _ in range(STEPS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


class Muon(torch.optim.AdamW):
    """Muon for the model's hidden matrices, and AdamW for the rest."""

    def __init__(self, model: nn.Module, dtype: torch.dtype, **settings: Any) -> None:
        hidden = hidden_matrices(model)
        rest = [p for p in model.parameters() if not any(p is matrix for matrix in hidden)]
        super().__init__([{"params": rest}, {"params": hidden}], **settings)
        self.dtype = dtype
        self._step_supports_amp_scaling = False  # so a step that overflows is skipped whole

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        group, by_shape = self.param_groups[1], defaultdict(list)
        for weight in group["params"]:
            if weight.grad is not None:
                by_shape[weight.shape].append(weight)
        for weights in by_shape.values():
            self._update(weights, group["lr"], group["weight_decay"])
        super().step()

    def _update(self, weights: list[Tensor], lr: float | Tensor, weight_decay: float) -> None:
        """For weights of one shape, at once. It takes their gradients, so AdamW passes them by."""
        gradients: list[Any] = [weight.grad for weight in weights]
        for weight in weights:
            weight.grad = None
            if not self.state[weight]:  # AdamW expects a step in every state that it loads
                self.state[weight] = {"step": torch.zeros(()), "momentum": torch.zeros_like(weight)}
        momenta = [self.state[weight]["momentum"] for weight in weights]
        torch._foreach_lerp_(momenta, gradients, 1 - MOMENTUM)
        torch._foreach_lerp_(gradients, momenta, MOMENTUM)  # Nesterov's look ahead
        # The order of columns makes no difference, and channels last is how they lie in memory.
        stacked = torch.stack([gradient.movedim(1, -1) for gradient in gradients])
        matrices = stacked.flatten(2)
        matrices.copy_(orthogonalise(matrices, self.dtype))
        matrices.mul_(lr * (ADAMW_SIZE * math.sqrt(max(matrices.shape[1:]))))
        torch._foreach_mul_(weights, 1 - lr * weight_decay)
        torch._foreach_sub_([w.movedim(1, -1) for w in weights], list(matrices.view_as(stacked)))
