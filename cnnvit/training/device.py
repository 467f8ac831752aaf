"""Chooses the device and precision by what the machine has."""

import ctypes
import gc
import os
import platform
import re
import shutil
import sys
import warnings
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import psutil
import torch
from filelock import FileLock

from cnnvit import places
from cnnvit.errors import Refusal
from cnnvit.records import provenance
from cnnvit.records.formats import Hardware
from cnnvit.stopwatch import own_peak_mib

Precision = Literal["fp32", "bf16", "fp16", "fp64"]
HALF = {"bf16": torch.bfloat16, "fp16": torch.float16}
OTHER_BUILD = """install another build:
    pip uninstall -y torch torchvision
    pip install torch torchvision --index-url https://download.pytorch.org/whl/{}"""
OLD_CUDA, NEW_CUDA = "cu126", "cu130"  # CUDA 13 dropped the GPUs before capability 7.5


@dataclass(frozen=True)
class Machine:
    device: torch.device
    precision: Precision
    compiled: bool = False
    known_layers: bool = False  # none of the model's is a user's own
    plain_steps: bool = False  # a user's optimiser or augmentation rules out a CUDA graph

    @property
    def replays(self) -> bool:
        """Whether steps are replayed from a CUDA graph. It repeats what Python did once, and a
        user's layer may draw or count in Python. A loss scaler decides in Python too."""
        safe = (self.known_layers or self.compiled) and self.precision != "fp16"
        return safe and not self.plain_steps and self.device.type == "cuda"

    @property
    def dtype(self) -> torch.dtype:
        """Of weights and inputs. Mixed precision keeps both in fp32."""
        return torch.float64 if self.precision == "fp64" else torch.float32

    @property
    def hardware(self) -> Hardware:
        if self.device.type == "cuda":
            return provenance.hardware(torch.cuda.get_device_name(self.device))
        return provenance.hardware("Apple GPU" if self.device.type == "mps" else None)

    def autocast(self) -> AbstractContextManager[Any]:
        if self.precision in HALF:
            return torch.autocast(self.device.type, HALF[self.precision])
        return torch.autocast("cpu", enabled=False)

    def synchronise(self) -> None:
        if self.device.type != "cpu":
            torch.accelerator.synchronize(self.device)

    def turn(self) -> AbstractContextManager[Any]:
        """Runs that share a GPU take turns, so that each one's training seconds are its own."""
        gpu = torch.cuda.get_device_properties(self.device).uuid
        return FileLock(places.cache() / f"gpu-{gpu}.lock", poll_interval=0.002)

    def peak_memory_mib(self) -> float:
        """On CUDA the tensors' peak; elsewhere the whole process's."""
        if self.device.type == "cuda":
            return torch.cuda.max_memory_allocated(self.device) / 2**20
        if sys.platform == "win32":
            return psutil.Process().memory_info().peak_wset / 2**20
        return own_peak_mib() or 0

    def reset_peak_memory(self) -> None:
        """Forgets what earlier work in this process needed. Windows and macOS cannot."""
        if self.device.type == "cuda":
            gc.collect()
            torch.cuda.reset_peak_memory_stats(self.device)
            return
        if platform.libc_ver()[0] == "glibc":
            ctypes.CDLL(None).malloc_trim(0)  # freed memory would still count
        if sys.platform == "linux":
            with suppress(OSError):
                Path("/proc/self/clear_refs").write_text("5")


def repeatable(wanted: bool) -> AbstractContextManager[Any]:
    """Keeps cuDNN to its deterministic kernels. A CPU's always are."""
    return torch.backends.cudnn.flags(enabled=True, deterministic=True) if wanted else nullcontext()


def _has_kernels(gpu: int) -> bool:
    """Machine code serves later GPUs of its own generation, and PTX serves all later ones."""
    major, minor = torch.cuda.get_device_capability(gpu)
    built = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    return not built or any(  # a build for AMD's GPUs lists neither
        (int(first), int(second)) <= (major, minor) and (kind == "compute" or int(first) == major)
        for kind, first, second in built
    )


def devices() -> list[str]:
    """The best kind of device here, each by name. It says so if a GPU goes unused."""
    with warnings.catch_warnings(record=True, action="always") as warned:
        gpus = range(torch.cuda.device_count() if torch.cuda.is_available() else 0)
        usable = [f"cuda:{gpu}" for gpu in gpus if _has_kernels(gpu)]
    if usable:
        return usable
    if gpus:
        build = OLD_CUDA if torch.cuda.get_device_capability(0) < (7, 5) else NEW_CUDA
        raise Refusal(
            f"PyTorch {torch.__version__} has no kernels for the {torch.cuda.get_device_name(0)}. "
            f"Set CUDA_VISIBLE_DEVICES=-1 to use the CPU, or {OTHER_BUILD.format(build)}"
        )
    if warned:
        why = str(warned[0].message).partition(". ")[0]
        print(f"The GPU is not used. {why}. Update the driver, or {OTHER_BUILD.format(OLD_CUDA)}")
    elif not torch.backends.cuda.is_built() and shutil.which("nvidia-smi"):
        print(f"The GPU is not used, as PyTorch lacks CUDA; {OTHER_BUILD.format(NEW_CUDA)}")
    return ["mps" if torch.backends.mps.is_available() else "cpu"]


def choose_machine(name: str = "auto") -> Machine:
    name = name.lower()
    known = ["cpu"] if name == "cpu" else devices()
    if not re.fullmatch(r"auto|cpu|mps|cuda(:\d+)?", name):
        raise Refusal(f"device must be auto, cpu, mps, cuda or cuda:N, not {name!r}.")
    name = {"auto": known[0], "cuda": "cuda:0"}.get(name, name)
    if name not in ("cpu", *known):
        raise Refusal(f"This machine has no device {name}; it has {', '.join(known)}.")
    device = torch.device(name)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    torch.set_num_threads(_threads())
    return Machine(device, _precision(device), os.environ.get("CNNVIT_COMPILE") == "1")


def _threads() -> int:
    """torch counts the host's cores even inside a container that may use only a few, and it lets
    MKL_NUM_THREADS overrule OMP_NUM_THREADS."""
    limits = [torch.get_num_threads(), provenance.cores()]
    asked = os.environ.get("OMP_NUM_THREADS", "")
    if asked.isdigit() and int(asked) > 0:
        limits.append(int(asked))
    return min(limits)


def _precision(device: torch.device) -> Precision:
    asked = os.environ.get("CNNVIT_PRECISION") or "auto"
    if asked in ("fp32", "bf16", "fp16"):
        return asked  # type: ignore[return-value]
    if asked != "auto":
        raise Refusal(f"CNNVIT_PRECISION must be auto, fp32, bf16 or fp16, not {asked!r}.")
    if device.type == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    return "bf16" if device.type == "cpu" and cpu_has_bf16() else "fp32"


def cpu_has_bf16() -> bool:
    """Emulated bf16 is slower than fp32, so the CPU must have it and oneDNN be free to use it."""
    return bool(
        torch.backends.mkldnn.is_available()
        and torch.cpu._is_avx512_bf16_supported()
        and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    )
