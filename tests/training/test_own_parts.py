"""A given optimiser, and a loss with parameters or with the batch's rows."""

import copy

import pytest
import torch
from helpers import cpu, examples
from torch import nn
from torch.nn.functional import cross_entropy

from cnnvit.records.formats import Code
from cnnvit.study.recipe import Recipe
from cnnvit.training import checkpoint, loop

RECIPE = Recipe(epochs=4, image_size=8, crop_padding=0, flip=False, lr=0.5, clip_norm=0.3)
EXACT = cpu("fp64")


class Imitation(nn.Module):
    """Cross-entropy, and the distance of the projected logits from each image's own target."""

    def __init__(self, count):
        super().__init__()
        self.project = nn.Linear(3, 5)
        self.register_buffer("targets", torch.randn(count, 5), persistent=False)

    def forward(self, logits, labels, rows):
        distance = (self.project(logits) - self.targets[rows]).square().mean()
        return cross_entropy(logits, labels) + distance


def parts():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Tanh(), nn.Flatten(), nn.Linear(144, 3))
    groups = [{"params": model[0].parameters(), "lr": 0.001}, {"params": model[3].parameters()}]
    return model, Imitation(24), torch.optim.AdamW(groups, lr=0.02, fused=True)


def started(recipe):
    model, loss, optimiser = parts()
    return loop.start(model, recipe, EXACT, loss=loss, optimiser=optimiser, loss_takes_rows=True)


def test_groups_and_a_loss_with_parameters_train_as_in_a_textbook_loop():
    pixels, labels = data = examples(24)
    state = started(RECIPE)
    list(loop.fit(state, RECIPE, 0, data, data, EXACT))

    model, loss, optimiser = parts()
    both = nn.ModuleList([model, loss]).double()
    optimiser.add_param_group({"params": loss.parameters()})
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, RECIPE.epochs)
    for row in state.history:
        assert row["lr"] == pytest.approx(schedule.get_last_lr()[0])
        optimiser.zero_grad()
        inputs = (pixels.permute(0, 3, 1, 2).double().contiguous() / 255 - 0.5) / 0.25
        loss(model(inputs), labels, torch.arange(24)).backward()
        nn.utils.clip_grad_norm_(both.parameters(), RECIPE.clip_norm)
        optimiser.step()
        schedule.step()
    torch.testing.assert_close(state.modules.state_dict(), both.state_dict(), atol=1e-9, rtol=0)


def test_they_resume_as_the_same_run(tmp_path):
    recipe, data = RECIPE.model_copy(update={"batch_size": 8}), examples(24)
    whole = started(recipe)
    for step, _ in loop.fit(whole, recipe, 0, data, data, EXACT):
        if step == 6:
            code = Code(fingerprint="", recipe_probe=(), model_probe=())
            checkpoint.save_checkpoint(tmp_path / "saved", whole, "id", code)
    expected = copy.deepcopy(whole.modules.state_dict())

    resumed = started(recipe)
    checkpoint.restore(resumed, checkpoint.load_checkpoint(tmp_path / "saved", "id"))
    assert len(resumed.history) == 2
    list(loop.fit(resumed, recipe, 0, data, data, EXACT))
    torch.testing.assert_close(resumed.modules.state_dict(), expected, atol=0, rtol=0)
