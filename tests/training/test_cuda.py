"""What only a GPU can show. Plain steps on the same GPU are the oracle for replayed ones."""

import copy

import pytest
import torch
from helpers import examples, interrupt, train, variant
from torch import nn

import cnnvit
from cnnvit.data.cache import prepare
from cnnvit.data.dataset import open_dataset
from cnnvit.data.distort import distort, draw_distortions
from cnnvit.deploy import eager
from cnnvit.records import run as files
from cnnvit.records.store import Store
from cnnvit.study.recipe import Recipe
from cnnvit.training import loop
from cnnvit.training.device import Machine
from cnnvit.training.examples import Streamed
from cnnvit.training.fast.layers import accelerated

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
GPU = torch.device("cuda:0")
REPLAYING = Machine(GPU, "fp32", compiled=True)


@pytest.fixture(autouse=True)
def _without_the_compiler(monkeypatch):
    """It would take a minute a model, and round differently."""
    monkeypatch.setattr(torch, "compile", lambda model, **_: model)


def losses(model, recipe, machine):
    """Of four epochs that each end with a partial batch, and the graphs' replays."""
    data, graphs = examples(72), []
    state = loop.start(copy.deepcopy(model), recipe, machine)
    with pytest.MonkeyPatch.context() as patch:
        real = torch.cuda.CUDAGraph.replay
        patch.setattr(torch.cuda.CUDAGraph, "replay", lambda g: graphs.append(g) or real(g))
        list(loop.fit(state, recipe, 0, data, data, machine))
    return [row[key] for row in state.history for key in ("train_loss", "val_loss")], len(graphs)


@pytest.mark.parametrize("optimiser", ["adamw", "muon"])
@pytest.mark.parametrize("arch", ["cnn", "vit"])
def test_replayed_steps_are_the_plain_ones(study, arch, optimiser):
    recipe = Recipe(epochs=4, image_size=8, batch_size=16, lr=0.01, optimiser=optimiser)
    recipe = recipe.model_copy(update={"deterministic": True})
    torch.manual_seed(0)
    model = cnnvit.build_model(arch, 3, image_size=8, **study.models[arch].args)
    # In fp32 a GPU's convolutions keep 10 bits, and Muon magnifies what that rounds away.
    ours, replays = losses(model, recipe, Machine(GPU, "fp64", known_layers=True))
    plain, none = losses(model, recipe, Machine(GPU, "fp64"))
    assert (replays, none) == (20, 0)
    assert ours == pytest.approx(plain, abs=1e-5)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("optimiser", ["adamw", "muon"])
@pytest.mark.parametrize("place", [0, 2], ids=["cnn", "vit"])
def test_an_interrupted_run_is_the_same_run(tmp_path, place, optimiser, precision):
    study = variant(tmp_path, f"recipe: {{deterministic: true, optimiser: {optimiser}}}")
    whole, broken = Store(tmp_path / "a"), Store(tmp_path / "b")
    job, machine = whole.jobs(study)[place], Machine(GPU, precision)
    expected = train(job, whole, machine)
    interrupt(job, broken, machine, 1)
    assert train(job, broken, machine).checked(files.WEIGHTS) == expected.checked(files.WEIGHTS)
    assert expected.history()["val_top1"].max() > 0.2


@pytest.mark.parametrize(("model", "is_replayed"), [("cnn", True), ("nets.py:make", False)])
def test_only_a_users_own_layers_need_leave_to_be_replayed(
    tmp_path, monkeypatch, model, is_replayed
):
    (tmp_path / "nets.py").write_text(
        "import cnnvit\ndef make(num_classes): return cnnvit.build_model('cnn', num_classes)"
    )
    study, store = (
        variant(tmp_path, f"models: {{new: {{model: '{model}'}}}}"),
        Store(tmp_path / "a"),
    )
    graphs, real = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda g: graphs.append(g) or real(g))
    train(store.jobs(study)[-1], store, Machine(GPU, "bf16"))
    assert bool(graphs) == is_replayed


def test_a_gpu_distorts_as_the_cpu_does():
    torch.manual_seed(0)
    recipe = cnnvit.load_study("lightweight").recipe
    images, drawn = torch.randint(256, (4, 224, 224, 3)).byte(), draw_distortions(4, recipe)
    ours = distort(images.to(GPU), drawn.to(GPU, torch.float32), recipe, 0)
    torch.testing.assert_close(
        ours.cpu().double(), distort(images, drawn, recipe, 0), atol=1e-3, rtol=0
    )


def test_streamed_images_move_to_a_gpu_that_has_room(study, monkeypatch):
    split = open_dataset(prepare("digits", 8), study.recipe).splits["train"]
    assert (Streamed(split).to(GPU).cpu().numpy() == split.images).all()
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (1000, 10**9))
    assert Streamed(split).to(GPU) == Streamed(split, GPU)


class Waits(nn.Module):
    def forward(self, x):
        return x * x.detach().abs().max().item()


def test_a_step_that_waits_for_the_gpu_is_not_replayed():
    model = nn.Sequential(nn.Flatten(), nn.Linear(192, 3), Waits())
    recipe, machine = Recipe(epochs=4, image_size=8, batch_size=16), Machine(GPU, "fp32")
    plain, _ = losses(model, recipe, machine)
    assert losses(model, recipe, REPLAYING) == (pytest.approx(plain, abs=1e-4), 0)


@pytest.mark.parametrize("name", ["efficientnet_b0", "shufflenet_v2_x1_0"])
def test_library_models_are_replayed(name):
    model = cnnvit.build_model(f"torchvision:{name}", 3, image_size=8)
    found, replays = losses(
        model, Recipe(epochs=4, image_size=8, batch_size=32), Machine(GPU, "bf16", True)
    )
    assert replays == 12 and found[-2] != found[0]


def test_fused_attention_and_a_timed_graph_give_the_models_logits():
    torch.manual_seed(0)
    model, x = cnnvit.build_model("vit", 10).to(GPU).eval(), torch.randn(4, 3, 32, 32)
    for block in model.blocks:  # at its initial size, attention is nearly uniform
        block.attention.query.weight.data *= 30
    expected, machine = model(x.to(GPU)).detach(), Machine(GPU, "bf16", True)
    for runtime in (eager.eager, eager.graphed):
        logits = runtime(model, machine)(x.numpy()).float()
        torch.testing.assert_close(logits, expected, atol=0.02, rtol=0)
    with accelerated(model, machine):
        logits = eager.eager(model, machine)(x.numpy()).float()
    torch.testing.assert_close(logits, expected, atol=0.02, rtol=0)
