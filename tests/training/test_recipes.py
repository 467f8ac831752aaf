"""Muon, linear decay and the convolutional stem."""

import copy

import pytest
import torch
from helpers import cpu, interrupt, train, variant
from torch import nn

import cnnvit
from cnnvit.records import run as files
from cnnvit.records.store import Store
from cnnvit.study.recipe import Recipe
from cnnvit.training import loop, muon


@pytest.mark.parametrize("shape", [(3, 8, 20), (3, 20, 8)])
def test_orthogonalising_is_the_quintic_on_the_singular_values(shape):
    matrices = torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    left, values, right = torch.linalg.svd(matrices, full_matrices=False)
    values = values / values.norm(dim=1, keepdim=True)
    for _ in range(4):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    found = muon.orthogonalise(matrices, torch.float64)
    torch.testing.assert_close(found, left * values[:, None] @ right)
    assert 0.6 < values.min() < values.max() < 1.25


def test_muon_is_torchs_on_flattened_convolutions_and_adamw_on_the_rest():
    torch.manual_seed(0)
    convolutions = nn.Conv2d(3, 6, 3), nn.Conv2d(6, 6, 3, groups=6), nn.Conv2d(6, 8, 3)
    linear = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 3)
    model = nn.Sequential(*convolutions, nn.Flatten(), *linear).to(
        memory_format=torch.channels_last
    )
    ours, before = dict(model.named_parameters()), copy.deepcopy(model.state_dict())
    hidden = ["2.weight", "4.weight", "5.weight"]
    theirs = {k: (v.flatten(1) if k in hidden else v).detach().clone() for k, v in ours.items()}
    shared = {"lr": 0.01, "weight_decay": 0.3}
    own = {"momentum": 0.9, "ns_steps": 4, "adjust_lr_fn": "match_rms_adamw"}
    optimisers = [
        muon.Muon(model, torch.float32, **shared),
        torch.optim.Muon([theirs[k] for k in hidden], **shared, **own),
        torch.optim.AdamW([v for k, v in theirs.items() if k not in hidden], **shared),
    ]
    for _ in range(3):
        for name, weight in ours.items():
            weight.grad = torch.randn_like(weight)
            theirs[name].grad = weight.grad.reshape(theirs[name].shape).clone()
        for optimiser in optimisers:
            optimiser.step()
    for name, weight in ours.items():
        expected = theirs[name].reshape(weight.shape)
        error = (weight - expected).norm() / (expected - before[name]).norm()
        assert error < (0.05 if name in hidden else 1e-4), name  # torch's works in bf16


def test_linear_decay_by_hand():
    recipe = Recipe(lr=0.01, warmup_fraction=0.2, decay="linear")
    rates = [loop.learning_rate(step, 10, recipe) for step in (0, 1, 2, 6, 9)]
    assert rates == pytest.approx([0.005, 0.01, 0.01, 0.005, 0.00125])


@pytest.mark.parametrize("place", [0, 2], ids=["cnn", "vit"])
def test_an_interrupted_muon_run_is_the_same_run(tmp_path, trained, place):
    study = variant(tmp_path, "recipe: {optimiser: muon, decay: linear}")
    whole, broken = Store(tmp_path / "a"), Store(tmp_path / "b")
    job = whole.jobs(study)[place]
    expected = train(job, whole)
    interrupt(job, broken, cpu(), 1)
    assert train(job, broken).checked(files.WEIGHTS) == expected.checked(files.WEIGHTS)
    assert expected.history()["train_loss"].is_monotonic_decreasing


def test_a_stem_costs_what_its_layers_do_and_keeps_the_tokens():
    plain, stem = (cnnvit.build_model("vit", 100, stem=s) for s in ([], [16, 40]))
    layers = 32 * 32 * 27 * 16 + 16 * 16 * 9 * 16 * 40 + 64 * 4 * 40 * 128
    assert cnnvit.count_macs(stem) - cnnvit.count_macs(plain) == layers - 64 * 48 * 128
    assert stem.positions.shape == plain.positions.shape
