"""PyTorch as a runtime to time. As a script, it prints the peak memory of one prediction."""

import json
import os
import subprocess
import sys
from functools import cache
from typing import Any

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
        graph = torch.cuda.CUDAGraph()
        inputs = torch.zeros(shape, device=machine.device)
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
    entry = job.study.models[job.arch]
    size = job.spec.recipe.image_size
    task = {
        "model": [entry.model, job.dataset.classes, size, entry.args, entry.weights],
        "size": size,
        "device": str(machine.device),
        "threads": job.study.evaluation.timing.threads,
    }
    printed = subprocess.check_output([sys.executable, "-m", __name__, json.dumps(task)])
    return json.loads(printed.splitlines()[-1])  # a user's model may print too


def _peak_of_one_prediction(task: dict[str, Any]) -> float | None:
    torch.set_num_threads(task["threads"])
    machine = Machine(torch.device(task["device"]), "fp32")
    model = build_unloaded(*task["model"]).to(machine.device).eval()
    image = np.zeros((1, 3, task["size"], task["size"]), np.float32)
    eager(model, machine)(image)
    return machine.peak_memory_mib() if machine.device.type == "cuda" else own_peak_mib()


if __name__ == "__main__":
    print(json.dumps(_peak_of_one_prediction(json.loads(sys.argv[1]))), flush=True)
    os._exit(0)  # PyTorch takes half a second to tidy up
