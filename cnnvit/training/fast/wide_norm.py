"""BatchNorm over few channels, computed on whole image rows.

torch's CPU kernel works through channels-last data one pixel at a time. With 24 channels its
vectors are part empty, and its threads' running sums share cache lines, so two threads are slower
than one. Seen as (batch x height, width x channels), the same memory has neither fault.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import batch_norm

NARROW_CHANNELS = 48  # from here on, torch's own kernel is as fast


def _rows(x: Tensor) -> Tensor:
    batch, channels, height, width = x.shape
    return x.permute(0, 2, 3, 1).reshape(batch * height, width * channels)


def _images(rows: Tensor, like: Tensor) -> Tensor:
    batch, channels, height, width = like.shape
    return rows.view(batch, height, width, channels).permute(0, 3, 1, 2)


def _apply(x: Tensor, statistics: tuple[Tensor, ...], eps: float) -> Tensor:
    """Rows of (x - mean) / sqrt(variance + eps) * weight + bias, from those four per channel."""
    mean, variance, weight, bias = (vector.repeat(x.shape[3]) for vector in statistics)
    return batch_norm(_rows(x), mean, variance, weight, bias, eps=eps)


class _Normalise(torch.autograd.Function):
    """`mean` and `variance` are x's own, and the gradient accounts for that."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, mean: Tensor, variance: Tensor, w: Tensor, b: Tensor, eps: float
    ) -> Tensor:
        ctx.save_for_backward(x, mean, variance, w)
        ctx.eps = eps
        # Detached, because autograd forbids changing a view that was made here in place.
        return _images(_apply(x, (mean, variance, w, b), eps), x).detach()

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, mean, variance, w = ctx.saved_tensors
        width, count, dy = x.shape[3], x.numel() // len(w), _rows(dy)
        tiled = (vector.repeat(width) for vector in (w, mean, variance))
        _, *sums = torch.ops.aten.native_batch_norm_backward(
            dy, _rows(x), *tiled, None, None, False, ctx.eps, [False, True, True]
        )
        dw, db = (columns.view(width, -1).sum(dim=0) for columns in sums)
        # dx = gain * (dy - mean(dy) - normalised x * mean(dy * normalised x))
        gain = (w * (variance + ctx.eps).rsqrt()).to(x.dtype)
        dx = _apply(x, (mean, variance, -gain * dw / count, -gain * db / count), ctx.eps)
        return _images(dx.addcmul_(dy, gain.repeat(width)), x), None, None, dw, db, None


def wide_batch_norm(module: nn.BatchNorm2d, x: Tensor) -> Tensor:
    usual = module.training and module.affine and module.momentum is not None
    if not usual or module.running_mean is None or len(x) < 2:
        return nn.BatchNorm2d.forward(module, x)
    assert module.running_var is not None and module.num_batches_tracked is not None
    with torch.no_grad():
        rows, count = _rows(x), x.numel() // module.num_features
        unused = module.weight.new_ones(2, rows.shape[1])  # their type sets the results'
        means, variances = (
            columns.view(x.shape[3], -1)
            for columns in torch.batch_norm_update_stats(rows, unused[0], unused[1], 0.0)
        )
        # The law of total variance, over the image's columns.
        mean, variance = means.mean(dim=0), variances.mean(dim=0) + means.var(dim=0, correction=0)
        module.running_mean.lerp_(mean, module.momentum or 0)
        module.running_var.lerp_(variance * count / (count - 1), module.momentum or 0)
        module.num_batches_tracked.add_(1)
    return _Normalise.apply(x, mean, variance, module.weight, module.bias, module.eps)
