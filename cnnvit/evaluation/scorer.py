"""A finished run's selected weights, ready to give fp32 logits."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from safetensors.torch import load
from torch import nn

from cnnvit.data.dataset import Dataset, open_dataset
from cnnvit.errors import Refusal
from cnnvit.metrics import Array
from cnnvit.models.budget import build_arch
from cnnvit.records.run import WEIGHTS, Run
from cnnvit.records.verify import OTHER_SPLIT, Outdated, verify, without_weights
from cnnvit.study.identity import Job
from cnnvit.study.recipe import Recipe
from cnnvit.training.batch_norm import batch_norms, shuffled_batches
from cnnvit.training.device import Machine
from cnnvit.training.fast.layers import accelerated, keep_freed_memory, place
from cnnvit.training.loop import fit_statistics, predict, seed_epoch
from cnnvit.training.probes import same_outputs

Loader = Callable[[Job, Run], nn.Module]
CACHED_PIXELS = 2**16


def load_model(job: Job, run: Run) -> nn.Module:
    """On the CPU, in evaluation mode."""
    if not run.is_complete:
        raise Refusal(f"{job.title} has not been trained yet: `cnnvit run` the study first.")
    verify(run, job.spec)
    if not (run / WEIGHTS).exists():
        raise Refusal(without_weights(run))
    seed_epoch(job.seed, 0)  # so that whatever a model draws, but does not save, is as it was
    model = build_arch(job.study, job.arch, job.dataset.classes, loaded=False)
    try:
        model.load_state_dict(load(run.checked(WEIGHTS)), strict=True)
    except RuntimeError:
        raise Outdated({job.title: ["its weights do not fit today's network"]}) from None
    recorded = run.completion().outputs
    if recorded and not same_outputs(model, job.spec.recipe.image_size, recorded):
        raise Outdated({job.title: ["with its weights, today's network gives other logits"]})
    return model.eval()


def open_own_split(job: Job, run: Run) -> Dataset:
    """The data as the run was trained on it. Under another split, it would meet training images."""
    dataset = open_dataset(job.dataset, job.spec.recipe)
    if dataset.split_digest != run.completion().data.split_digest:
        raise Outdated({job.title: [OTHER_SPLIT]})
    return dataset


def exact_logits(
    model: nn.Module, images: Array, recipe: Recipe, machine: Machine, batch_size: int
) -> Array:
    """(count, size, size, 3) images, uint8 or 0-1 -> (count, classes)."""
    keep_freed_memory()
    if machine.device.type == "cpu":  # it is fastest on as few as stay in its cache
        few = max(8, 2 * torch.get_num_threads(), CACHED_PIXELS // images.shape[1] ** 2)
        batch_size = min(batch_size, few)
    with accelerated(model, machine), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        return predict(model, torch.from_numpy(images), recipe, machine, batch_size).numpy()


@dataclass(frozen=True)
class Scorer:
    job: Job
    recipe: Recipe  # with the mean and deviation that the model was fed
    model: nn.Module
    machine: Machine

    def logits(self, images: Array) -> Array:
        batch_size = self.job.study.evaluation.batch_size
        return exact_logits(self.model, images, self.recipe, self.machine, batch_size)

    @property
    def has_batch_norm(self) -> bool:
        return bool(batch_norms(self.model))

    def adapted(self, images: Array) -> "Scorer":
        """A copy whose BatchNorm statistics are those of `images`. No weight or label is used."""
        model, batches = copy.deepcopy(self.model), shuffled_batches(len(images))
        fit_statistics(model, torch.from_numpy(images), batches, self.recipe, self.machine)
        return replace(self, model=model)


def open_scorer(job: Job, run: Run, machine: Machine, load: Loader = load_model) -> Scorer:
    exact = Machine(machine.device, "fp32")
    model = place(load(job, run), exact)
    return Scorer(job, run.recipe(), model, exact)
