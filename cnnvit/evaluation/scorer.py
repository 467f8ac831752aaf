"""A finished run's selected weights, ready to give fp32 logits."""

import copy
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace

import numpy as np
import torch
from safetensors.torch import load
from torch import Tensor, nn

from cnnvit.data.dataset import Dataset, open_dataset
from cnnvit.errors import Refusal
from cnnvit.metrics import Array
from cnnvit.models.budget import build_arch
from cnnvit.models.restoring import borrowed, isolated
from cnnvit.records.run import WEIGHTS, RunFolder
from cnnvit.records.verify import OTHER_SPLIT, Outdated, verify, without_weights
from cnnvit.study.identity import Job
from cnnvit.study.recipe import Recipe
from cnnvit.training.attempt import remember_run
from cnnvit.training.batch_norm import batch_norms, shuffled_batches
from cnnvit.training.device import Machine
from cnnvit.training.fast.layers import accelerated, keep_freed_memory, place
from cnnvit.training.loop import fit_statistics, predict, seed_epoch
from cnnvit.training.probes import same_outputs

Loader = Callable[[Job, RunFolder], nn.Module]
CACHED_PIXELS = 2**16


@isolated()
def load_model(job: Job, run: RunFolder) -> nn.Module:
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


def fitted_model(job: Job, run: RunFolder) -> nn.Module:
    """As `load_model`, for a user: it knows its classes, its inputs and its training images."""
    model, dataset = load_model(job, run), None
    with suppress(Refusal):  # a record opens without its images
        dataset = open_own_split(job, run)
    vars(model)["normalisation"] = run.recipe().normalisation
    remember_run(model, job, run, dataset)
    return model


def open_own_split(job: Job, run: RunFolder) -> Dataset:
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
    recipe: Recipe  # with the mean and standard deviation that the model expects
    model: nn.Module
    machine: Machine
    statistics: dict[nn.Module, dict[str, Tensor]] | None = None  # in place of BatchNorm's own
    # Of a model whose head has learnt from the validation images: what takes each one's logits to
    # those of a head that has not.
    offsets: Array | None = None

    def held_out(self, logits: Array, split: str, places: Array | None) -> Array:
        """The logits of these images of a split, as if the model had never seen them."""
        if split != "validation" or self.offsets is None:
            return logits
        return np.asarray(logits + self.offsets[places])

    def logits(self, images: Array) -> Array:
        batch_size = self.job.study.evaluation.batch_size
        with isolated(), borrowed(self.model) if self.statistics else nullcontext():
            seed_epoch(self.job.seed, 0)  # for a model that draws in evaluation mode too
            for norm, values in (self.statistics or {}).items():
                norm.load_state_dict(values)
            return exact_logits(self.model, images, self.recipe, self.machine, batch_size)

    @property
    def has_batch_norm(self) -> bool:
        return bool(batch_norms(self.model))

    def adapted(self, images: Array) -> "Scorer":
        """A scorer whose BatchNorm statistics are those of `images`. No label is used."""
        pixels, batches = torch.from_numpy(images), shuffled_batches(len(images))
        with isolated(), borrowed(self.model):
            seed_epoch(self.job.seed, 0)
            fit_statistics(self.model, pixels, batches, self.recipe, self.machine)
            statistics: dict[nn.Module, dict[str, Tensor]] = {
                norm: copy.deepcopy(norm.state_dict()) for norm in batch_norms(self.model)
            }
        return replace(self, statistics=statistics)


def open_scorer(job: Job, run: RunFolder, machine: Machine, load: Loader = load_model) -> Scorer:
    exact = Machine(machine.device, "fp32")
    # An exported file has no layout to try.
    size = job.spec.recipe.image_size if load is load_model else None
    model = place(load(job, run), exact, size)
    folds = run.folds()
    return Scorer(job, run.recipe(), model, exact, offsets=folds.offsets if folds else None)
