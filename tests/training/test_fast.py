"""Every fast path against the plain one."""

import copy
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import stats
from torch import nn
from torchvision.transforms import functional as tv

from cnnvit import build_model, count_macs
from cnnvit.data.augment import channel_statistics, crop_and_flip, draw_views, normalise
from cnnvit.models.vit import EncoderBlock
from cnnvit.study.recipe import Recipe
from cnnvit.training.device import Machine
from cnnvit.training.fast.layers import accelerated, place, word_dropout
from cnnvit.training.fast.vit import fused_attention
from cnnvit.training.fast.wide_norm import wide_batch_norm

CPU = torch.device("cpu")
NO_DROPOUT = {"cnn": {}, "vit": {"dropout": 0.0}}


def logits_and_gradient(model, machine):
    generator = torch.Generator().manual_seed(1)
    images = torch.randn(8, 3, 32, 32, generator=generator).to(machine.dtype)
    with machine.autocast():
        logits = model(images)
        nn.functional.cross_entropy(logits, torch.arange(8)).backward()
    gradient = torch.cat([p.grad.flatten() for p in model.parameters()])
    return logits.detach().double(), gradient.double()


def error(found, wanted):
    return float((found - wanted).norm() / wanted.norm())


@pytest.mark.parametrize("arch", ["cnn", "vit"])
@pytest.mark.parametrize("precision", ["fp64", "fp32", "bf16"])
def test_outputs_gradients_and_statistics_are_the_plain_models(arch, precision):
    torch.manual_seed(0)
    machine, plain = Machine(CPU, precision), build_model(arch, 10, **NO_DROPOUT[arch])
    for parameter in plain.parameters():  # zero biases would hide a mistake in handling them
        parameter.data += 0.02 * torch.randn_like(parameter)
    exact, fast = copy.deepcopy(plain).double(), place(copy.deepcopy(plain), machine)
    wanted = logits_and_gradient(exact, Machine(CPU, "fp64"))
    unaided = logits_and_gradient(plain.to(machine.dtype), machine)
    with accelerated(fast, machine):
        assert any("forward" in vars(module) for module in fast.modules())
        found = logits_and_gradient(fast, machine)
    # One ReLU that rounds to the other side of zero moves an fp32 gradient by about 1e-3.
    floors = {"fp64": (1e-12, 1e-12), "fp32": (1e-5, 5e-3), "bf16": (0, 0)}[precision]
    for ours, theirs, truth, floor in zip(found, unaided, wanted, floors, strict=True):
        assert error(ours, truth) <= 1.5 * error(theirs, truth) + floor
    for ours, theirs in zip(fast.buffers(), exact.buffers(), strict=True):
        assert error(ours.double(), theirs.double()) < (0.02 if precision == "bf16" else 1e-5)


def test_depthwise_layers_get_the_exact_gradient_as_closely_as_bf16_does():
    torch.manual_seed(0)
    layers = [nn.Conv2d(16, 16, size, stride, 1, groups=16) for size, stride in [(3, 2), (5, 1)]]
    plain = nn.Sequential(nn.Conv2d(3, 16, 3), *layers, nn.Flatten(), nn.LazyLinear(10))
    plain(torch.zeros(1, 3, 32, 32))
    machine, exact, fast = Machine(CPU, "bf16"), copy.deepcopy(plain).double(), copy.deepcopy(plain)
    wanted = logits_and_gradient(exact, Machine(CPU, "fp64"))
    unaided = logits_and_gradient(plain, machine)
    with accelerated(place(fast, machine), machine):
        assert ["forward" in vars(layer) for layer in fast[:3]] == [False, True, True]
        found = logits_and_gradient(fast, machine)
    for ours, theirs, truth in zip(found, unaided, wanted, strict=True):
        assert error(ours, truth) <= 1.5 * error(theirs, truth)


@pytest.mark.parametrize("channels", [1, 4, 6, 12, 16, 24])
@pytest.mark.parametrize("options", [{"stride": 2}, {"stride": (1, 3), "groups": 2}])
def test_narrow_strided_shortcuts_get_the_right_gradient(channels, options):
    """oneDNN's own gets it wrong on two threads, and crashes on one."""
    torch.manual_seed(0)
    machine, inputs = Machine(CPU, "fp32"), channels * options.get("groups", 1)
    exact, x = nn.Conv2d(inputs, 2 * inputs, 1, **options).double(), torch.randn(64, inputs, 16, 16)
    exact(x.double()).square().mean().backward()
    ours, threads = place(copy.deepcopy(exact), machine), torch.get_num_threads()
    ours.zero_grad()
    torch.set_num_threads(2)
    try:
        with accelerated(ours, machine):
            ours(x.contiguous(memory_format=torch.channels_last)).square().mean().backward()
    finally:
        torch.set_num_threads(threads)
    assert error(ours.weight.grad.double(), exact.weight.grad) < 1e-5


@pytest.mark.parametrize("dropout", [0, 0.1, 0.5])
@pytest.mark.parametrize("training", [True, False])
def test_the_class_token_alone_gives_the_whole_last_blocks_run(dropout, training):
    """The same logits and gradient, and the same random numbers left for the next step."""
    machine, tokens, results = Machine(CPU, "fp64"), [], []
    for whole in (False, True):
        torch.manual_seed(0)
        model = build_model("vit", 10, depth=2, dropout=dropout).double().train(training)
        model.blocks.register_forward_hook(lambda module, x, y: tokens.append(y.shape[1]))
        last = model.blocks[-1]
        with accelerated(model, machine):
            if whole:
                last.forward = partial(EncoderBlock.forward, last)
            results.append((*logits_and_gradient(model, machine), torch.rand(4)))
    assert tokens == [1, 65]
    torch.testing.assert_close(*results, rtol=0, atol=1e-12)


@pytest.mark.parametrize(
    ("name", "layer"),
    [
        ("attention.query", partial(nn.Linear, 32, 32, bias=False)),
        ("attention.key", lambda: nn.Sequential(nn.Linear(32, 32), nn.Tanh())),
        ("mlp.2", partial(nn.Linear, 64, 32, bias=False)),
        ("mlp_dropout", nn.Identity),
    ],
)
def test_a_vit_with_a_layer_replaced_still_computes_its_own(name, layer):
    torch.manual_seed(0)
    model = build_model("vit", 10, depth=2, width=32, mlp_width=64).double().eval()
    for block in model.blocks:
        block.set_submodule(name, layer().double())
    machine = Machine(CPU, "fp64")
    wanted = logits_and_gradient(copy.deepcopy(model), machine)
    with accelerated(model, machine):
        torch.testing.assert_close(logits_and_gradient(model, machine), wanted)


def test_the_gpus_attention_is_the_plain_one():
    torch.manual_seed(0)
    module = build_model("vit", 10).blocks[0].attention.double()
    for parameter in module.parameters():  # at its initial size, attention is nearly uniform
        parameter.data += 0.2 * torch.randn_like(parameter)
    x = torch.randn(2, 7, module.query.in_features, dtype=torch.float64)
    torch.testing.assert_close(fused_attention(module, x), module(x))


@pytest.mark.parametrize("shape", [(2, 5, 1, 1), (3, 24, 7, 4), (1, 4, 3, 3)])
@pytest.mark.parametrize("options", [{}, {"affine": False}, {"momentum": None}])
def test_wide_batch_norm_on_any_shape_and_before_an_in_place_relu(shape, options):
    torch.manual_seed(0)
    x = (3 + torch.randn(shape, dtype=torch.float64)).requires_grad_()
    plain, wide = (nn.BatchNorm2d(shape[1], **options).double() for _ in range(2))
    wanted, found = plain(x).relu_(), wide_batch_norm(wide, x).relu_()
    dy = torch.randn_like(x)
    torch.testing.assert_close(found, wanted)
    torch.testing.assert_close(*(torch.autograd.grad(y, x, dy) for y in (found, wanted)))
    torch.testing.assert_close(wide.state_dict(), plain.state_dict())


# For 64 patches, the last block's query, output and MLP layers, and attention's two products.
SKIPPED_MACS = 64 * (2 * 128 * 128 + 2 * 128 * 256 + 2 * 65 * 128)


@pytest.mark.parametrize(("arch", "skipped"), [("cnn", 0), ("vit", SKIPPED_MACS)])
def test_only_unread_tokens_are_skipped_and_the_model_is_given_back(arch, skipped):
    model = build_model(arch, 100)
    macs, names = count_macs(model), list(model.state_dict())
    with accelerated(model, Machine(CPU, "fp32")):
        assert (count_macs(model), list(model.state_dict())) == (macs - skipped, names)
    assert count_macs(model) == macs
    assert not any("forward" in vars(module) for module in model.modules())


@pytest.mark.parametrize("p", [0.1, 0.5])
def test_dropout_masks_are_independent_bernoulli_draws(p):
    torch.manual_seed(0)
    module, x = nn.Dropout(p), torch.ones(100_001, 3, requires_grad=True)
    first, second = word_dropout(module, x), word_dropout(module, x)
    kept, again = ((y.detach().numpy() > 0).ravel() for y in (first, second))
    assert stats.binomtest(int(kept.sum()), kept.size, 1 - p).pvalue > 1e-3
    assert first.unique().tolist() == pytest.approx([0, 1 / (1 - p)], rel=1e-4)
    # Neighbours come from one 64-bit word, and the next call from another seed.
    for other in (*(np.roll(kept, lag) for lag in (1, 2, 3, 4)), again):
        assert abs(np.corrcoef(kept, other)[0, 1]) < 4 / np.sqrt(kept.size)
    assert torch.equal(torch.autograd.grad(first.sum(), x)[0], first)
    torch.manual_seed(0)
    assert torch.equal(word_dropout(module, x), first)
    assert torch.equal(word_dropout(module.eval(), x), x)


def test_crops_flips_and_normalisation_are_torchvisions():
    torch.manual_seed(0)
    recipe = Recipe(mean=(0.5, 0.4, 0.3), std=(0.2, 0.25, 0.3))
    images, views = torch.randint(256, (60, 32, 32, 3)).byte(), draw_views(60, recipe)
    statistics = channel_statistics(recipe, CPU, torch.float32)
    batch = normalise(crop_and_flip(images, views, 4), statistics)
    for image, (top, left, mirrored), found in zip(images, views.tolist(), batch, strict=True):
        picture = tv.crop(tv.pad(Image.fromarray(image.numpy()), 4), top, left, 32, 32)
        picture = tv.hflip(picture) if mirrored else picture
        wanted = tv.normalize(tv.to_tensor(picture), recipe.mean, recipe.std)
        torch.testing.assert_close(found, wanted)


def test_every_crop_and_flip_is_equally_likely():
    torch.manual_seed(0)
    _, counts = draw_views(81_000, Recipe()).unique(dim=0, return_counts=True)
    assert len(counts) == 9 * 9 * 2
    assert stats.chisquare(counts.numpy()).pvalue > 1e-3
    assert not draw_views(100, Recipe(flip=False, crop_padding=0)).any()


def test_importing_cnnvit_imports_no_torch_and_its_modules_change_no_setting():
    script = """
import os, sys, cnnvit
assert not {"torch", "numpy"} & set(sys.modules)
import ctypes, torch
def settings():
    return (torch.get_num_threads(), torch.get_default_dtype(), torch.backends.cudnn.benchmark,
            torch.get_rng_state().tolist(), os.environ.get("OMP_NUM_THREADS"))
before, calls = settings(), []
sys.addaudithook(lambda event, args: event == "ctypes.dlsym" and calls.append(args[1]))
import cnnvit.api.studies
assert settings() == before and "mallopt" not in calls
"""
    subprocess.run([sys.executable, "-c", script], check=True)
