"""Strikes a real `cnnvit run` at a chosen moment, and watches what it leaves."""

import os
import signal
import subprocess
import time
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import psutil
import torch
from helpers import CNNVIT, variant, wait_for

from cnnvit.records import run as files

STEPS_AN_EPOCH = 21
STARTS = count()
NET = """
import os
import torch
from torch import nn

class Net(nn.Sequential):
    def forward(self, x):
        if self.training and len(x) > 4 and torch.is_grad_enabled() and "STEPS" in os.environ:
            with open(os.environ["STEPS"], "ab") as steps:  # a count that owes nothing to cnnvit
                steps.write(b".")
        return super().forward(x)

def make(num_classes):
    net = Net(
        *(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU()),
        *(nn.Flatten(), nn.Dropout(0.1), nn.Linear(288, num_classes)),
    )
    net.register_buffer("ballast", torch.zeros(250_000))  # saving takes long enough to be hit
    return net
"""
# In a run's order: what the command has to have printed, and the longest wait after that.
MOMENTS = {
    "checking": ("", 4),
    "starting": ("to train", 3),
    "training": ("to train", 0.3),
    "saving": ("to train", 0),
    "evaluating": ("Evaluating", 0.2),
    "exporting": ("Exporting", 6),
    "timing": ("Timing", 3),
    "reporting": ("Writing the report", 4),
}


def struck_study(folder, keys=""):
    (folder / "net.py").write_text(NET)
    models = "models: {cnn: {model: 'net.py:make', args: null}, vit: null}"
    return variant(folder, f"seeds: 11\n{models}\nrecipe: {{epochs: 40}}\n{keys}")


@dataclass
class Target:
    """One runs folder, and the one command that is given again and again."""

    job: object
    store: object
    folder: Path

    def start(self):
        words = ["run", self.job.study.path, "--runs", self.store.folder, "--out", self.report]
        log = self.folder / f"{next(STARTS)}.log"
        with log.open("w") as file:
            driver = subprocess.Popen(
                [*CNNVIT, *words],
                env={**os.environ, "STEPS": str(self.folder / "steps")},
                stdout=file,
                stderr=subprocess.STDOUT,
                start_new_session=True,
                # A shell's background jobs ignore Ctrl-C, and so would their children.
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            )
        driver.said = log.read_text
        return driver

    @property
    def report(self):
        return self.store.folder.parent / "report"

    @property
    def run(self):
        return self.store.own(self.job)

    def steps_taken(self):
        return (self.folder / "steps").stat().st_size if (self.folder / "steps").exists() else 0

    def steps_saved(self):
        path = self.run / files.CHECKPOINT
        return STEPS_AN_EPOCH * len(torch.load(path)["history"]) if path.exists() else 0

    def finished_files(self):
        done = [self.run / files.COMPLETE, *self.run.folder.glob("eval/*.json")]
        return {path: path.read_bytes() for path in done if path.exists()}

    def processes(self):
        """All that the command started, even if their parents have gone."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get("STEPS") == str(self.folder / "steps"):
                    found.append(process)
        return found

    def wait_until(self, driver, moment, victim, random):
        """Returns the victim's process at that moment, or None if the command ended first."""
        line, longest = MOMENTS[moment]
        steps, stored = self.steps_taken(), len(self.finished_files())
        saving = self.run / "local/.checkpoint.pt.partial"
        saving.unlink(missing_ok=True)
        begun = {
            "training": lambda: self.steps_taken() > steps,
            "saving": saving.exists,
            "evaluating": lambda: len(self.finished_files()) > stored,
        }.get(moment, lambda: True)
        found = None
        while not found and driver.poll() is None:
            time.sleep(0.2)
            found = line in driver.said() and _find(driver, victim)
        while not begun() and driver.poll() is None:
            time.sleep(0.0005 if moment == "saving" else 0.02)
        time.sleep(random.uniform(0, longest))
        return found if driver.poll() is None and found and found.is_running() else None

    def wait_for_quiet(self):
        wait_for(lambda: not self.processes(), 20)


def _find(driver, victim):
    with suppress(psutil.Error):
        process = psutil.Process(driver.pid)
        kernels = [child for child in process.children() if "ipykernel_launcher" in child.cmdline()]
        if kernels:
            return process if victim == "driver" else min(kernels, key=psutil.Process.create_time)
    return None
