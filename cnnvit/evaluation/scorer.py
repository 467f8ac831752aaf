"""A finished run's selected weights, ready to give fp32 logits."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from safetensors.torch import load
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from cnnvit.data.augment import channel_statistics, normalise
from cnnvit.errors import Refusal
from cnnvit.metrics import Array
from cnnvit.models.budget import build_arch
from cnnvit.records.run import WEIGHTS, Run
from cnnvit.records.verify import verify, without_weights
from cnnvit.study.identity import Job
from cnnvit.training.device import Machine
from cnnvit.training.fast import accelerated, place
from cnnvit.training.loop import batch_sizes, predict

Loader = Callable[[Job, Run], nn.Module]


def load_model(job: Job, run: Run) -> nn.Module:
    """On the CPU, in evaluation mode."""
    if not run.is_complete:
        raise Refusal(f"{job.title} has not been trained yet: `cnnvit run` the study first.")
    verify(run, job.spec)
    if not (run / WEIGHTS).exists():
        raise Refusal(without_weights(run))
    model = build_arch(job.study, job.arch, job.dataset.classes, loaded=False)
    try:
        model.load_state_dict(load(run.checked(WEIGHTS)), strict=True)
    except RuntimeError as error:
        raise Refusal(f"{run / WEIGHTS} does not fit today's {job.arch}: {error}") from None
    return model.eval()


@dataclass(frozen=True)
class Scorer:
    job: Job
    model: nn.Module
    machine: Machine

    def logits(self, images: Array) -> Array:
        """(count, size, size, 3) images, uint8 or 0-1 -> (count, classes)."""
        recipe, batch_size = self.job.spec.recipe, self.job.study.evaluation.batch_size
        exact = torch.backends.cudnn.flags(enabled=True, allow_tf32=False)
        with accelerated(self.model, self.machine), exact:
            pixels = torch.from_numpy(images)
            return predict(self.model, pixels, recipe, self.machine, batch_size).numpy()

    @property
    def has_batch_norm(self) -> bool:
        return bool(_batch_norms(self.model))

    @torch.no_grad()
    def adapted(self, images: Array) -> "Scorer":
        """A copy whose BatchNorm statistics are those of `images`. No weight or label is used."""
        model, recipe = copy.deepcopy(self.model).eval(), self.job.spec.recipe
        for norm in _batch_norms(model):
            norm.reset_running_stats()
            norm.momentum = None  # a plain average over the batches
            norm.train()
        statistics = channel_statistics(recipe, self.machine.device, self.machine.dtype)
        # Images are stored by class, and a batch of one class would understate the variance.
        order = torch.randperm(len(images), generator=torch.Generator().manual_seed(0))
        for batch in torch.from_numpy(images)[order].split(batch_sizes(len(images), 128)):
            model(normalise(batch.to(self.machine.device), statistics))
        return replace(self, model=model.eval())


def open_scorer(job: Job, run: Run, machine: Machine, load: Loader = load_model) -> Scorer:
    exact = Machine(machine.device, "fp32")
    return Scorer(job, place(load(job, run), exact), exact)


def _batch_norms(model: nn.Module) -> list[_BatchNorm]:
    return [m for m in model.modules() if isinstance(m, _BatchNorm) and m.track_running_stats]
