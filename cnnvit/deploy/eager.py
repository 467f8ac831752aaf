"""PyTorch as a runtime to time. As a script, it prints the peak memory of one prediction."""

import json
import os
import subprocess
import sys
from functools import cache

import numpy as np
import torch
from torch import Tensor, nn

from cnnvit.metrics import Array
from cnnvit.models.build import build_unloaded
from cnnvit.stopwatch import Model, own_peak_mib
from cnnvit.study.identity import Job
from cnnvit.training.device import Machine


def eager(model: nn.Module, machine: Machine) -> Model:
    """From an array on the host until the logits exist."""

    @torch.inference_mode()
    def call(images: Array) -> Tensor:
        with machine.autocast():
            logits = model(torch.from_numpy(images).to(machine.device))
        machine.synchronise()
        return logits

    return call


def graphed(model: nn.Module, machine: Machine) -> Model:
    """The same through a CUDA graph, captured at the first call with each shape."""

    @cache
    def capture(shape: tuple[int, ...]) -> tuple[torch.cuda.CUDAGraph, Tensor, Tensor]:
        graph, inputs = torch.cuda.CUDAGraph(), torch.zeros(shape, device=machine.device)
        with torch.cuda.stream(torch.cuda.Stream()):  # lazy set-up must not be captured
            machine.synchronise()
            for _ in range(3):
                eager(model, machine)(np.zeros(shape, np.float32))
        with torch.no_grad(), torch.cuda.graph(graph), machine.autocast():
            logits = model(inputs)
        return graph, inputs, logits

    def call(images: Array) -> Tensor:
        graph, inputs, logits = capture(images.shape)
        inputs.copy_(torch.from_numpy(images))
        graph.replay()
        machine.synchronise()
        return logits

    return call


def memory_mib(job: Job, machine: Machine) -> float | None:
    """In a new process, as `script.memory_mib`. On CUDA it is the tensors' peak."""
    entry, size = job.study.models[job.arch], job.spec.recipe.image_size
    model = [entry.model, job.dataset.classes, size, entry.args, entry.weights]
    task = [model, str(machine.device), job.study.evaluation.timing.threads]
    told = subprocess.check_output([sys.executable, "-m", __name__, json.dumps(task)])
    return json.loads(told.splitlines()[-1])


if __name__ == "__main__":
    arguments, device, threads = json.loads(sys.argv[1])
    torch.set_num_threads(threads)
    here, side = Machine(torch.device(device), "fp32"), arguments[2]
    eager(build_unloaded(*arguments).to(device).eval(), here)(np.zeros((1, 3, side, side), "f"))
    print(json.dumps(here.peak_memory_mib() if "cuda" in device else own_peak_mib()), flush=True)
    os._exit(0)  # PyTorch takes half a second to tidy up
