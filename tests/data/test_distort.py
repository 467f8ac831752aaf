"""Resized crops and colour jitter, against torchvision's."""

import pytest
import torch
from hypothesis import given, strategies as st
from scipy.stats import ks_2samp
from torchvision.transforms import (
    ColorJitter,
    InterpolationMode,
    RandomResizedCrop,
    functional as reference,
)

from cnnvit.data.distort import ORDERS, distort, draw_distortions, stretch_all
from cnnvit.study.load import load_study
from cnnvit.study.recipe import Recipe

LIGHTWEIGHT = load_study("lightweight").recipe
CHANGES = [
    getattr(reference, f"adjust_{name}") for name in ("brightness", "contrast", "saturation", "hue")
]


@given(st.integers(0, 10_000))
def test_each_image_is_what_torchvision_makes_of_the_same_draws(step):
    torch.manual_seed(step)
    crop = {"scale": (0.1, 1), "ratio": (0.5, 2)}
    jitter = {"brightness": 0.4, "contrast": 0.4, "saturation": 0.4, "hue": 0.5}
    recipe = Recipe(image_size=16, resized_crop=crop, jitter=jitter)
    images, drawn = torch.randint(256, (3, 16, 16, 3)).byte(), draw_distortions(3, recipe)
    images[0] = images[0, ..., :1].clone()  # grey, which has no hue
    for image, own, ours in zip(images, drawn, distort(images, drawn, recipe, step), strict=True):
        x, box = image.permute(2, 0, 1).double() / 255, own[:4].int().tolist()
        x = reference.resized_crop(x, *box, [16, 16], InterpolationMode.BICUBIC).clamp(0, 1)
        for change in ORDERS[step % 24]:
            x = CHANGES[change](x, own[4 + change].item())
        torch.testing.assert_close(ours.permute(2, 0, 1), x, atol=1e-5, rtol=0)


@given(st.integers(0, 10_000))
def test_a_gpus_crops_are_torchvisions_too(seed):
    torch.manual_seed(seed)
    recipe = Recipe(image_size=16, resized_crop={"scale": (0.01, 1), "ratio": (0.5, 2)})
    images, boxes = torch.rand(3, 3, 16, 16).double(), draw_distortions(3, recipe)[:, :4]
    for image, box, ours in zip(images, boxes, stretch_all(images, boxes), strict=True):
        x = reference.resized_crop(image, *box.int().tolist(), [16, 16], InterpolationMode.BICUBIC)
        torch.testing.assert_close(ours, x)


@pytest.mark.parametrize("column", range(8))
def test_draws_have_torchvisions_distribution(column):
    torch.manual_seed(0)
    image, jitter = torch.empty(3, 224, 224), ColorJitter(0.15, 0.15, 0.15, 0.05)
    ranges = jitter.brightness, jitter.contrast, jitter.saturation, jitter.hue
    theirs = [
        RandomResizedCrop.get_params(image, (0.8, 1), (0.9, 1.1))[column]
        if column < 4
        else ColorJitter.get_params(*ranges)[column - 3]
        for _ in range(1500)
    ]
    assert ks_2samp(draw_distortions(5000, LIGHTWEIGHT)[:, column], theirs).pvalue > 0.001


def test_a_recipe_without_them_draws_nothing():
    before = torch.get_rng_state()
    draw_distortions(10, load_study("paper").recipe)
    assert torch.equal(torch.get_rng_state(), before)
