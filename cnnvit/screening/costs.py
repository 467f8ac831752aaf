"""What a screen's models cost on this machine. They have random weights, so nothing is fetched."""

import timeit
from functools import partial

import numpy as np
import torch

from cnnvit.deploy.eager import eager
from cnnvit.errors import Refusal
from cnnvit.lock import locked
from cnnvit.models.budget import build_arch, check_logits
from cnnvit.models.cost import count_macs, count_params
from cnnvit.models.pooled import head_of, widths_of
from cnnvit.models.pretrained import published_classes
from cnnvit.records.files import write_sealed
from cnnvit.records.formats import Cost, Costs
from cnnvit.records.screens import costs_file, read_costs
from cnnvit.study.finalists import of_finalists
from cnnvit.study.schema import FROZEN, Study
from cnnvit.training.device import Machine
from cnnvit.training.fast.layers import accelerated, keep_freed_memory, place
from cnnvit.training.frozen import BATCH
from cnnvit.training.loop import predict

CLASSES = 7  # any number that no hidden layer has
TIMINGS = 5


def costs_of(study: Study, archs: list[str], machine: Machine) -> Costs:
    """Each is measured once on a machine."""
    stored = read_costs(study)
    known = stored.models if stored and stored.hardware == machine.hardware else {}
    lacking = [arch for arch in archs if arch not in known]
    if lacking:
        keep_freed_memory()
        known = known | {arch: _measure(study, arch, machine) for arch in lacking}
        with locked(costs_file(study).with_suffix(".lock")):
            write_sealed(costs_file(study), Costs(hardware=machine.hardware, models=known))
    return Costs(hardware=machine.hardware, models={arch: known[arch] for arch in archs})


def _measure(whole: Study, arch: str, machine: Machine) -> Cost:
    study = of_finalists(whole, [arch + FROZEN])
    entry, size = study.models[arch + FROZEN], study.size_of(arch + FROZEN)
    model = build_arch(study, arch + FROZEN, CLASSES, loaded=False)
    try:
        check_logits(model, size, CLASSES)
        head = head_of(model, CLASSES)
        macs = count_macs(model, size)
    except Refusal as error:
        raise Refusal(f"{study.path}: models.{arch}: {error}") from error

    # One image is timed as in the latency step.
    exact = machine if machine.device.type == "cuda" else Machine(machine.device, "fp32")
    runtime = eager(model.to(machine.device).eval(), exact)
    one_image = partial(runtime, np.zeros((1, 3, size, size), "f"))
    threads = torch.get_num_threads()
    torch.set_num_threads(study.evaluation.timing.threads)
    latency = min(timeit.repeat(one_image, number=1, repeat=TIMINGS))
    torch.set_num_threads(threads)

    # A batch is timed as the screen will run it.
    images = torch.zeros((BATCH, size, size, 3), dtype=torch.uint8)
    with accelerated(place(model, machine, size), machine):
        one_batch = partial(predict, model, images, study.recipe, machine, BATCH)
        pace = min(timeit.repeat(one_batch, number=1, repeat=2)) / BATCH

    a_class = head.in_features + 1
    params = count_params(model) - CLASSES * a_class
    outputs = published_classes(entry.model, entry.weights)
    published_head = (outputs or 0) * (widths_of(model, head)[0] + 1)
    download_mib = 0 if outputs is None else 4 * (params + published_head) / 2**20
    return Cost(
        params=params,
        params_a_class=a_class,
        macs=macs,
        latency_ms=round(1e3 * latency, 2),
        batched_ms=round(1e3 * pace, 2),
        download_mib=round(download_mib, 1),
    )
