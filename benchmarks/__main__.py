"""Interleaves rounds of each contestant, and prints medians, spread and ratios."""

import argparse
import os
import subprocess
import sys
import time
from contextlib import ExitStack
from importlib.util import find_spec

import pandas as pd
import torch

from cnnvit.api.studies import device_memory
from cnnvit.data.cache import prepare
from cnnvit.errors import Refusal
from cnnvit.models.budget import costs
from cnnvit.pipeline.slots import Slot, share
from cnnvit.records.provenance import cores
from cnnvit.study.identity import plan_jobs
from cnnvit.study.load import load_study
from cnnvit.training.device import HALF, Machine, choose_machine

Team = list[subprocess.Popen[str]]


def peak_gflops(machine: Machine) -> float:
    """The best of a few large products, as a matrix product and as a 1x1 convolution."""
    size = 1024 if machine.device.type == "cpu" else 8192
    dtype = HALF.get(machine.precision, torch.float32)
    a, b = (torch.randn(n, size).to(machine.device, dtype) for n in (4096, size))
    pixels, kernel = a.view(4, 32, 32, size).permute(0, 3, 1, 2), b[:, :, None, None]
    seconds = []
    for product in (lambda: a @ b, lambda: torch.conv2d(pixels, kernel)) * 6:
        machine.synchronise()
        started = time.perf_counter()
        product()
        machine.synchronise()
        seconds.append(time.perf_counter() - started)
    return 2 * len(a) * size**2 / min(seconds) / 1e9


def _answers(team: Team) -> float:
    lines = [member.stdout.readline() for member in team if member.stdout]
    if not all(lines):
        raise Refusal("A contestant stopped; its error is above.")
    return sum(map(float, lines))


def _turn(team: Team, seconds: float) -> float:
    for member in team:
        print(seconds, file=member.stdin, flush=True)
    return _answers(team)


def race(
    entries: dict[str, list[tuple[list[str], Slot]]], rounds: int, seconds: float
) -> pd.DataFrame:
    """Images a second of each entry (columns) in each round (rows)."""
    with ExitStack() as stack:
        teams = {}
        for name, members in entries.items():
            teams[name] = [
                stack.enter_context(
                    subprocess.Popen(
                        [sys.executable, "-m", "benchmarks.worker", *words],
                        stdin=subprocess.PIPE,
                        stdout=subprocess.PIPE,
                        text=True,
                        env=os.environ | {"OMP_NUM_THREADS": str(slot.threads)},
                    )
                )
                for words, slot in members
            ]
            _answers(teams[name])  # it has warmed up
        rates = [
            {name: _turn(team, seconds) for name, team in teams.items()} for _ in range(rounds)
        ]
    return pd.DataFrame(rates)


def summarise(rates: pd.DataFrame, macs: int, peak: float) -> pd.DataFrame:
    """Stock and peer each get their best worker count. A ratio is the median of the rounds'."""
    median = rates.median()
    best = {who: median.filter(like=who).idxmax() for who in ("stock", "peer")}
    table = pd.DataFrame({"images/s": median, "min": rates.min(), "max": rates.max()}).round()
    for who, column in best.items():
        table[f"× {who}"] = rates.div(rates[column], axis=0).median().round(2)
    return table.assign(**{"% of peak": (100 * median * 6 * macs / 1e9 / peak).round()})


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("--study", default="paper")
    parser.add_argument("--data", help="a local copy of the study's data")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=4, help="of each turn")
    parser.add_argument("--workers", type=int, nargs="+", default=[0, min(8, max(1, cores() // 2))])
    options = parser.parse_args()
    if not find_spec("lightning"):
        raise Refusal('The benchmark needs Lightning: pip install -e ".[benchmark]"')
    study, machine = load_study(options.study), choose_machine()
    dataset = prepare(options.data or study.data[0], study.recipe.image_size, study)
    devices, _ = device_memory()
    jobs = plan_jobs(study, [dataset])
    alone, together = share(jobs[:1], devices)[0], share(jobs, devices)
    peak = peak_gflops(machine)
    print(f"{machine.hardware}; {machine.precision}; torch {torch.__version__}; {dataset.name}")
    for arch, macs in costs(study, dataset.classes)["macs"].items():
        task = [str(study.path), str(arch), dataset.model_dump_json()]
        entries = {
            f"{who}, {workers} workers": [([who, *task, str(workers)], alone)]
            for who in ("stock", "peer")
            for workers in options.workers
        }
        entries["cnnvit, one run"] = [(["cnnvit", *task, "0"], alone)]
        entries[f"cnnvit, study ({len(together)} jobs)"] = [
            (["cnnvit", *task, "0"], slot) for slot in together
        ]
        rates = race(entries, options.rounds, options.seconds)
        peak = max(peak, peak_gflops(machine))
        print(f"\n{arch}: {options.rounds} rounds; matrix-multiply peak {peak:.0f} GFLOPS\n")
        print(summarise(rates, macs, peak).to_markdown(), flush=True)


if __name__ == "__main__":
    try:
        main()
    except Refusal as refusal:
        sys.exit(str(refusal))
