"""One's own parts in `fit` and `evaluate`. A plain PyTorch loop is the oracle."""

import copy
from collections import namedtuple
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.optim import SGD, lr_scheduler
from torchvision import transforms
from torchvision.transforms import v2

import cnnvit
from cnnvit.study.recipe import Recipe

# 64 training images: four steps an epoch, or one.
RECIPE = Recipe(epochs=3, image_size=8, crop_padding=0, flip=False, batch_size=16, lr=0.01)
WHOLE = RECIPE.model_copy(update={"batch_size": 64, "clip_norm": 1e9})


def colours(count, seed):
    """Each class is brighter in its own channel, and the fourth in none."""
    labels = np.arange(count) % 4
    images = np.random.default_rng(seed).integers(0, 200, (count, 8, 8, 3), np.uint8)
    return images + 50 * np.eye(4, 3, dtype=np.uint8)[labels][:, None, None], labels


@pytest.fixture(autouse=True)
def _exact(monkeypatch):
    monkeypatch.setenv("CNNVIT_PRECISION", "fp32")


@pytest.fixture(scope="module")
def data():
    splits = {"train": colours(64, 0), "val": colours(16, 1), "test": colours(16, 2)}
    return cnnvit.load_data(splits, RECIPE)


def net():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.Tanh(), nn.Flatten(), nn.Linear(144, 4))


def inputs(images):
    return (torch.from_numpy(images).permute(0, 3, 1, 2) / 255 - 0.5) / 0.25


class Tempered(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(()))

    def forward(self, logits, labels):
        return cross_entropy(self.scale * logits, labels)


def test_own_optimiser_scheduler_and_loss_train_as_in_a_plain_loop(data):
    def parts():
        model, loss = net(), Tempered()
        optimiser = SGD([*model.parameters(), *loss.parameters()], 0.1, 0.9, weight_decay=0.01)
        return model, loss, optimiser, lr_scheduler.StepLR(optimiser, 1, 0.5)

    model, loss, optimiser, scheduler = parts()
    history = cnnvit.fit(model, data, WHOLE, loss=loss, optimiser=optimiser, scheduler=scheduler)
    assert history["lr"].tolist() == [0.1, 0.05, 0.025]
    ours = nn.ModuleList([model, loss]).state_dict()

    model, loss, optimiser, scheduler = parts()
    images, labels = colours(64, 0)
    for row in history.itertuples():
        optimiser.zero_grad()
        value = loss(model(inputs(images)), torch.from_numpy(labels))
        assert row.train_loss == pytest.approx(value.item(), abs=1e-5)
        value.backward()
        optimiser.step()
        scheduler.step()
        if row.Index == history["val_top1"].idxmax():
            torch.testing.assert_close(ours, nn.ModuleList([model, loss]).state_dict())


def test_the_loss_keeps_its_parameters_of_the_best_epoch(data):
    loss, scales = Tempered(), []
    history = cnnvit.fit(
        net(), data, RECIPE, loss=loss, on_epoch=lambda _: scales.append(loss.scale.item())
    )
    best = history["val_top1"].idxmax()
    assert best < 2 and len({1, *scales}) == 4
    assert loss.scale.item() == scales[best]


def test_an_optimiser_alone_follows_the_recipes_schedule_and_can_be_used_again(data):
    usual = cnnvit.fit(net(), data, RECIPE)
    model = net()
    optimiser = torch.optim.AdamW(model.parameters(), 0.01, weight_decay=0.05, fused=True)
    other_rate = RECIPE.model_copy(update={"lr": 5})
    own = cnnvit.fit(model, data, other_rate, optimiser=optimiser)
    np.testing.assert_allclose(own[["train_loss", "lr"]], usual[["train_loss", "lr"]], rtol=1e-4)
    for parameter in model.parameters():
        assert optimiser.state[parameter]["exp_avg"].stride() == parameter.stride()
    again = cnnvit.fit(model, data, other_rate, optimiser=optimiser, loss=Tempered())
    assert again["lr"].equals(own["lr"])


def warmed_up(optimiser):
    parts = lr_scheduler.LinearLR(optimiser, total_iters=2), cosine(10)(optimiser)
    return lr_scheduler.SequentialLR(optimiser, parts, [2])


def cosine(length):
    return lambda optimiser: lr_scheduler.CosineAnnealingLR(optimiser, length)


@pytest.mark.parametrize(
    ("make", "interval", "steps"),
    [
        (cosine(3), None, 3),
        (cosine(12), None, 12),
        (cosine(12), "epoch", 3),
        (warmed_up, None, 12),
        (lambda own: lr_scheduler.OneCycleLR(own, 0.1, total_steps=12), None, 12),
        (lambda own: lr_scheduler.MultiStepLR(own, [1, 2]), None, 3),
        (lambda own: lr_scheduler.LambdaLR(own, lambda epoch: 0.9**epoch), None, 3),
        (lambda own: lr_scheduler.LambdaLR(own, lambda epoch: 1), None, 3),
        (lambda own: lr_scheduler.ExponentialLR(own, 0.9), None, 3),
        (lambda own: lr_scheduler.LambdaLR(own, lambda step: step / 12), "step", 12),
    ],
)
def test_a_scheduler_is_stepped_by_what_it_counts(data, make, interval, steps):
    model = net()
    scheduler = make(SGD(model.parameters(), 0.1))
    cnnvit.fit(model, data, RECIPE, scheduler=scheduler, scheduler_interval=interval)
    assert scheduler.last_epoch == steps


@pytest.mark.parametrize(("mode", "column"), [("min", "val_loss"), ("max", "val_top1")])
def test_a_plateau_is_judged_on_validation(data, mode, column):
    model = net()
    scheduler = lr_scheduler.ReduceLROnPlateau(SGD(model.parameters(), 0.1), mode, threshold=0)
    history = cnnvit.fit(model, data, RECIPE, scheduler=scheduler)
    assert (scheduler.best, scheduler.last_epoch) == (history[column].agg(mode), 3)


@pytest.mark.parametrize(
    "mix",
    [
        v2.MixUp(num_classes=4),
        v2.CutMix(num_classes=4),
        v2.Compose([v2.RandomHorizontalFlip(), v2.RandomApply([v2.MixUp(num_classes=4)])]),
        lambda images, labels: v2.MixUp(num_classes=4)(images, labels),
    ],
)
def test_mixed_labels_reach_the_loss_with_their_images(mix):
    """The images are flat, so a mixed image's mean colour is its label."""
    labels = np.arange(72) % 4
    images = np.broadcast_to(np.eye(4, 3)[labels][:, None, None], (72, 8, 8, 3))
    flat = cnnvit.load_data({name: (images, labels) for name in ("train", "val", "test")}, RECIPE)
    model, shown, targets = net(), [], []
    model.register_forward_pre_hook(lambda _, given: shown.append(given[0]))

    def loss(logits, labels):
        if logits.requires_grad and labels.ndim == 2:
            colour = shown[-1].mean(dim=(2, 3)) * 0.25 + 0.5
            torch.testing.assert_close(colour, labels[:, :3])
            targets.append(labels.amax(dim=1))
        return cross_entropy(logits, labels)

    cnnvit.fit(model, flat, RECIPE, augment=mix, loss=loss)
    assert torch.cat(targets).min() < 0.9
    assert np.isfinite(cnnvit.fit(net(), flat, RECIPE, augment=mix)["train_loss"]).all()


@pytest.mark.parametrize(
    "invert",
    [
        v2.RandomInvert(1),
        transforms.RandomInvert(1),
        v2.Compose([lambda images: 1 - images]),
        lambda images, white=1: white - images,
    ],
)
def test_an_augmentation_of_images_alone_is_given_no_labels(data, invert):
    expected = cnnvit.fit(net(), data, WHOLE, augment=lambda images: 1 - images)
    found = cnnvit.fit(net(), data, WHOLE, augment=invert)
    np.testing.assert_allclose(found["train_loss"], expected["train_loss"], rtol=1e-5)


OUTPUTS = {
    "tuple": lambda logits, x, training: (logits, -logits),
    "features first": lambda logits, x, training: [x.flatten(1), logits],
    "object": lambda logits, x, training: SimpleNamespace(loss=None, logits=logits),
    "dict": lambda logits, x, training: {"features": x, "logits": logits},
    "in training": lambda logits, x, training: (
        namedtuple("Outputs", "aux logits")(-logits, logits) if training else logits
    ),
}


class Talkative(nn.Module):
    def __init__(self, wrap):
        super().__init__()
        self.net, self.wrap = net(), wrap

    def forward(self, images):
        return self.wrap(self.net(images), images, self.training)


@pytest.mark.parametrize("form", OUTPUTS)
def test_a_model_may_give_more_than_logits(data, form):
    plain, model = net(), Talkative(OUTPUTS[form])
    for each in (plain, model):
        cnnvit.fit(each, data, RECIPE)
    torch.testing.assert_close(model.net.state_dict(), plain.state_dict())
    assert cnnvit.evaluate(model, data, RECIPE).equals(cnnvit.evaluate(plain, data, RECIPE))
    assert cnnvit.count_macs(model, 8) == 36 * 27 * 4 + 144 * 4
    assert not torch.is_tensor(model.train()(torch.zeros(2, 3, 8, 8)))


def test_all_of_an_outside_set_is_scored_in_its_order(data, capsys):
    model = net()
    cnnvit.fit(model, data, RECIPE)
    images, labels = colours(40, 3)
    expected = model(inputs(images)).softmax(1).amax(1).detach()
    halves = {"train": (images[:28], labels[:28]), "test": (images[28:], labels[28:])}
    for given in ((images, labels), halves, {"test": (images, labels)}):
        scores = cnnvit.evaluate(model, cnnvit.load_data(given, RECIPE), RECIPE, split="all")
        np.testing.assert_allclose(scores["confidence"], expected, atol=1e-5)
        assert scores["label"].tolist() == labels.tolist() and scores["path"].is_unique

    one_class = cnnvit.load_data({"test": (images[2:3], [2])}, RECIPE)
    assert cnnvit.evaluate(model, one_class, RECIPE)["confidence"][0] == pytest.approx(expected[2])
    assert not capsys.readouterr().out
    cnnvit.evaluate(model, cnnvit.load_data((images, labels), RECIPE), RECIPE)
    assert "split='all'" in capsys.readouterr().out


def test_training_images_are_never_among_all(data):
    model = net()
    cnnvit.fit(model, data, RECIPE)
    with pytest.raises(cnnvit.Refusal, match="trained on part of these images"):
        cnnvit.evaluate(model, data, RECIPE, "all")
    images, labels = colours(40, 3)
    images[5] = colours(64, 0)[0][5]
    with pytest.raises(cnnvit.Refusal, match=r"trained on 1 of these images.*image 5"):
        cnnvit.evaluate(model, cnnvit.load_data((images, labels), RECIPE), RECIPE, "all")


def test_scores_in_another_order_are_not_paired():
    images, labels = colours(8, 3)
    frames = [
        cnnvit.evaluate(net(), cnnvit.load_data({"test": (own, labels)}, RECIPE), RECIPE)
        for own in (images, np.roll(images, 4, axis=0))
    ]
    with pytest.raises(cnnvit.Refusal, match="not of the same images in the same order"):
        cnnvit.compare(dict(zip("ab", frames, strict=True)))


@pytest.mark.parametrize(
    ("keywords", "told"),
    [
        ("optimiser=SGD(net().parameters())", "none of this model's"),
        ("optimiser=SGD", "must be|cannot be"),
        ("optimiser=torch.optim.LBFGS(model.parameters())", "closure"),
        ("optimiser=SGD(model.parameters()), scheduler=cosine(3)(own)", "another optimiser"),
        ("scheduler=cosine(3)(own), loss=Tempered()", "no rate for the loss's parameters"),
        ("scheduler=cosine(200)(own)", "counts to 200.*3 epochs and 12 steps"),
        ("scheduler=lr_scheduler.LambdaLR(own, lambda step: step / 12)", "barely begin"),
        ("scheduler=lr_scheduler.LambdaLR(own, lambda step: 1 - step / 99)", "barely begin"),
        ("scheduler=lr_scheduler.OneCycleLR(own, 1, total_steps=9)", "total_steps=12"),
        ("scheduler_interval='step'", "needs a scheduler"),
        ("augment=v2.MixUp()", r"MixUp\(num_classes=4\)"),
        ("augment=v2.CutMix(num_classes=9)", r"MixUp\(num_classes=4\)"),
        ("augment=v2.MixUp(num_classes=4), loss=nn.NLLLoss()", "probabilities"),
    ],
)
def test_a_part_that_does_not_fit_is_refused_before_training(data, keywords, told):
    model = net()
    before = copy.deepcopy(model.state_dict())
    known = {"model": model, "data": data, "own": SGD(model.parameters())}
    with pytest.raises(cnnvit.Refusal, match=told):
        eval(f"cnnvit.fit(model, data, RECIPE, {keywords})", globals() | known)
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)


def test_arrays_are_sent_to_load_data():
    with pytest.raises(cnnvit.Refusal, match=r"give it to cnnvit\.load_data first"):
        cnnvit.fit(net(), colours(8, 0), RECIPE)
