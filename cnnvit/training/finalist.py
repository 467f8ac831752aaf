"""How a screen's finalist starts: with a fitted head, and only its last layers left to train."""

import io
import time
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from cnnvit.data.dataset import Dataset, open_dataset
from cnnvit.models.budget import build_arch
from cnnvit.records.run import CURVE, FOLDS, Folds
from cnnvit.study.identity import Job, teacher_job
from cnnvit.training.curve import learning_curve
from cnnvit.training.device import Machine
from cnnvit.training.frozen import Frozen
from cnnvit.training.linear import Validated
from cnnvit.training.loop import State, validated
from cnnvit.training.teaching import Teaching

TUNED_SHARE, TAUGHT_SHARE = 1 / 3, 1 / 2  # of a pretrained model's layers are trained


@dataclass(frozen=True)
class Fitted:
    frozen: Frozen
    folds: Validated
    train_images: int
    seconds: float

    def epoch(self, state: State) -> dict[str, float]:
        """A frozen run's one row of history. Its validation scores are cross-validated."""
        count, recipe = self.train_images, self.frozen.recipe
        labels = torch.from_numpy(self.frozen.labels)
        own, held_out = map(torch.from_numpy, (self.frozen.logits(), self.folds.logits))
        on_train, _ = validated(state, own[:count], labels[:count], recipe)
        scores, merits = validated(state, held_out[count:], labels[count:], recipe)
        row = {"epoch": 1, "train_loss": on_train["val_loss"], **scores, "lr": 0}
        return row | {"train_seconds": self.seconds} | merits

    def files(self) -> dict[str, bytes]:
        """What a frozen run keeps of its cross-validation."""
        frozen, folds = self.frozen, self.folds
        offsets = (folds.logits - frozen.logits())[self.train_images :]
        stored = Folds(folds.logits, frozen.labels, frozen.families, offsets)
        content = io.BytesIO()
        np.savez_compressed(content, **stored._asdict())
        curve = learning_curve(folds.answer, frozen.labels, frozen.families, folds.held_out)
        table = curve.to_csv(index=False, lineterminator="\n")
        return {FOLDS: content.getvalue(), CURVE: table.encode()}


def _cross_validate(job: Job, dataset: Dataset, model: nn.Module, machine: Machine) -> Fitted:
    started = time.perf_counter()
    frozen = Frozen(job, [dataset["train"], dataset["validation"]], model, machine)
    folds = frozen.cross_validate(np.arange(len(frozen.complete())))
    return Fitted(frozen, folds, len(dataset["train"]), time.perf_counter() - started)


def fit_head(job: Job, dataset: Dataset, model: nn.Module, machine: Machine) -> Fitted:
    """A model that stays frozen learns from the validation images too. The folds judge it."""
    fitted = _cross_validate(job, dataset, model, machine)
    count = len(fitted.frozen.labels) if job.spec.head == "frozen" else fitted.train_images
    fitted.frozen.head.load_state_dict(fitted.folds.head(np.arange(count)))
    return fitted


def leave_last_layers(job: Job, fitted: Fitted) -> None:
    """Freezes the other layers, and the head, whose weights differ in scale by thousands."""
    model, head = fitted.frozen.model, fitted.frozen.head
    body = [
        each for each in model.parameters() if each is not head.weight and each is not head.bias
    ]
    if not (job.spec.weights and body):
        return
    share = TAUGHT_SHARE if job.spec.teacher else TUNED_SHARE
    for parameter in [*body[: int((1 - share) * len(body))], *head.parameters()]:
        parameter.requires_grad_(False)
    model.eval()  # so that the frozen layers stay in that mode


def teaching(job: Job, fitted: Fitted, machine: Machine) -> Teaching:
    """The teacher's features are those that its cross-validation chose."""
    of_teacher = teacher_job(job.study, job.arch, job.dataset)
    model = build_arch(of_teacher.study, of_teacher.arch, job.dataset.classes)
    dataset = open_dataset(job.dataset, of_teacher.spec.recipe)
    teacher = _cross_validate(of_teacher, dataset, model, machine).folds.ridge.inputs
    frozen, count = fitted.frozen, fitted.train_images
    student = torch.from_numpy(frozen.features[:count, : frozen.widths[0]])
    return Teaching(frozen.head, student, teacher[:count], job.spec.recipe.label_smoothing)
