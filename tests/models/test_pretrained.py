"""Library models and pretrained weights. No test reaches a model hub."""

from pathlib import Path

import pytest
import timm
import torch
import torchvision
from helpers import TINY_CNN, cpu, train, variant
from safetensors.torch import save_file

import cnnvit
from cnnvit.errors import Refusal
from cnnvit.evaluation.scorer import load_model
from cnnvit.models.budget import matched_costs
from cnnvit.models.pretrained import weights_digest
from cnnvit.records.store import Store
from cnnvit.study.datasets import BUILT_IN
from cnnvit.study.identity import plan_job
from cnnvit.study.load import load_study
from cnnvit.training import loop


def changed(model):
    """Its tensors, each unlike a fresh model's."""
    return {key: value + 1 for key, value in model.state_dict().items()}


def kept(model, tensors):
    return {key for key, value in model.state_dict().items() if torch.equal(value, tensors[key])}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Puts made-up weights where torchvision looks before it downloads."""
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    (folder := tmp_path / "hub/checkpoints").mkdir(parents=True)

    def stock(name, **args):
        tensors = changed(torchvision.models.get_model(name, **args))
        url = torchvision.models.get_model_weights(name)["IMAGENET1K_V1"].url
        torch.save(tensors, folder / Path(url).name)
        return tensors

    return stock


@pytest.mark.parametrize(
    ("name", "head"),
    [("squeezenet1_1", "classifier.1"), ("mobilenet_v3_small", "classifier.3"), ("resnet18", "fc")],
)
@pytest.mark.parametrize("classes", [7, 1000])
def test_a_tag_fills_all_but_the_head(hub, name, head, classes):
    tensors = hub(name)
    model = cnnvit.build_model(f"torchvision:{name}", classes, weights="IMAGENET1K_V1")
    assert tensors.keys() - kept(model, tensors) == {f"{head}.weight", f"{head}.bias"}
    assert model.eval()(torch.zeros(2, 3, 64, 64)).shape == (2, classes)


def test_pretrained_googlenet_keeps_its_input_rescaling(hub):
    hub("googlenet", init_weights=False)
    model = cnnvit.build_model("torchvision:googlenet", 7, weights="IMAGENET1K_V1")
    assert model.transform_input and model(torch.zeros(2, 3, 64, 64)).shape == (2, 7)


@pytest.mark.parametrize("form", ["w.safetensors", "w.PT", "compiled.pth"])
def test_a_file_fills_all_but_the_head(tmp_path, form):
    tensors = changed(cnnvit.build_model("cnn", 3, **TINY_CNN))
    prefix = "_orig_mod." if "compiled" in form else ""
    save = save_file if "safetensors" in form else torch.save
    save({prefix + key: value for key, value in tensors.items()}, tmp_path / form)
    model = cnnvit.build_model("cnn", 10, weights=tmp_path / form, **TINY_CNN)
    assert tensors.keys() - kept(model, tensors) == {"head.weight", "head.bias"}


@pytest.mark.parametrize(
    ("content", "told"),
    [
        (lambda: changed(cnnvit.build_model("cnn", 3, widths=[8, 16], depths=[2, 1])), "left over"),
        (lambda: changed(cnnvit.build_model("cnn", 3, widths=[8], depths=[1])), "missing"),
        (lambda: changed(cnnvit.build_model("cnn", 3, widths=[8, 9], depths=[1, 1])), "shape"),
        (lambda: cnnvit.build_model("cnn", 3, **TINY_CNN), "holds more than tensors"),
        (lambda: {"epoch": 3, "model": {}}, "no plain state dict"),
    ],
)
def test_a_file_of_something_else_is_refused(tmp_path, content, told):
    torch.save(content(), tmp_path / "w.pt")
    with pytest.raises(Refusal, match=told):
        cnnvit.build_model("cnn", 10, weights=tmp_path / "w.pt", **TINY_CNN)


@pytest.mark.parametrize(
    ("name", "args", "told"),
    [
        ("torchvision:mobilenet_v2", {"weights": "DEFAULT"}, "IMAGENET1K_V1, IMAGENET1K_V2"),
        ("timm:resnet18.a9", {}, "a1_in1k"),
        ("timm:resnet81", {}, "Did you mean 'resnet"),
        ("timm:resnet18", {"pretrained": True}, "write 'weights: TAG'"),
        ("cnn", {"weights": "IMAGENET1K_V1"}, "has no tags"),
    ],
)
def test_wrong_weights_are_refused(name, args, told):
    with pytest.raises(Refusal, match=told):
        cnnvit.build_model(name, 10, **args)


def test_a_timm_tag_is_adapted_to_the_image_size(tmp_path, monkeypatch):
    name = "test_vit"
    tensors = changed(timm.create_model(name))
    torch.save(tensors, tmp_path / "w.pth")
    (full,) = timm.list_pretrained(f"{name}.*")
    monkeypatch.setattr("cnnvit.models.hub.fetch", lambda _: tmp_path / "w.pth")
    model = cnnvit.build_model(f"timm:{full}", 7, image_size=32)
    assert tensors.keys() - kept(model, tensors) == {"head.weight", "head.bias", "pos_embed"}
    assert model(torch.zeros(2, 3, 32, 32)).shape == (2, 7)


def test_an_id_follows_the_weights_and_not_their_spelling_or_place(tmp_path):
    def run_id(entry):
        study = variant(tmp_path, f"models: {{new: {{{entry}}}}}")
        return plan_job(study, "new", 1, BUILT_IN["digits"]).spec.id

    for name, content in (("a", b"1"), ("b", b"1"), ("c", b"2")):
        (tmp_path / f"{name}.pt").write_bytes(content)
    a, b, c = (run_id(f"model: 'timm:resnet18', weights: {name}.pt") for name in "abc")
    tagged = run_id("model: 'timm:resnet18.a1_in1k'")
    assert a == b and tagged == run_id("model: 'timm:resnet18', weights: a1_in1k")
    assert len({a, c, tagged, run_id("model: 'timm:resnet18'")}) == 4


def test_a_run_starts_from_the_weights_and_records_them(tmp_path):
    tensors = cnnvit.build_model("cnn", 3, **TINY_CNN).state_dict()
    save_file(tensors, tmp_path / "w.safetensors")
    study = variant(tmp_path, "recipe: {lr: 1e-9}\nmodels: {cnn: {weights: w.safetensors}}")
    job = (store := Store(tmp_path / "runs")).jobs(study)[0]
    run = train(job, store)
    assert run.completion().attempts[0].pretrained == weights_digest(tensors)
    (tmp_path / "w.safetensors").unlink()  # the run's own weights need no other
    torch.testing.assert_close(load_model(job, run).stem[0].weight, tensors["stem.0.weight"])


@pytest.mark.parametrize(
    ("entry", "told"),
    [
        ("model: 'torchvision:alexnet'", "fails on 8-pixel images"),
        ("model: 'torchvision:vit_b_32'", "cannot be built for 8-pixel images"),
        ("model: 'own.py:make'", r"must give \(2, 10\) logits, not \(2, 192\)"),
    ],
)
def test_a_model_that_does_not_fit_is_refused_before_training(tmp_path, entry, told):
    (tmp_path / "own.py").write_text(
        "from torch import nn\nmake = lambda num_classes: nn.Flatten()"
    )
    with pytest.raises(Refusal, match=f"models.new: .*{told}"):
        matched_costs(variant(tmp_path, f"models: {{new: {{{entry}}}}}"), 10)


def test_shipped_tags_exist_and_transfer_is_of_like_size():
    assert matched_costs(load_study("transfer"), 100)["params_gap"].max() < 0.1
    for name in ("lightweight", "transfer", "photos-plain"):
        for entry in filter(lambda e: e.weights, load_study(name).models.values()):
            library, _, model = entry.model.partition(":")
            if library == "timm":
                assert f"{model}.{entry.weights}" in timm.list_pretrained()
            else:
                assert entry.weights in torchvision.models.get_model_weights(model).__members__


@pytest.mark.parametrize("arch", list(load_study("lightweight").models)[:7])
def test_each_lightweight_model_trains_under_its_recipe(arch):
    study = load_study("lightweight")
    recipe = study.recipe.model_copy(update={"epochs": 1, "batch_size": 2})
    torch.manual_seed(0)
    model = cnnvit.build_model(study.models[arch].model, 200)
    before = [parameter.clone() for parameter in model.parameters()]
    examples = torch.randint(256, (4, 224, 224, 3)).byte(), torch.arange(4)
    list(loop.fit(loop.start(model, recipe, cpu()), recipe, 0, examples, examples, cpu()))
    assert not any(map(torch.equal, before, model.parameters()))
