"""From files on disk to a scored model: `photos` against its peers, on the same splits.

    python -m benchmarks.photos WORK DATA [--label COLUMN ...] --sides quick whole small fastai

Each side runs in turn, in a process of its own, and adds a row to WORK/results.csv. No download is
timed. `whole` goes on from `quick`, and its time is the sum of both. `small` has a limit of 15 MiB.
CNNVIT_PRECISION=fp32 puts cnnvit in fastai's precision.
"""

import argparse
import json
import os
import subprocess
import sys
import time
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import psutil

import cnnvit
from cnnvit.metrics import balanced_top1

CNNVIT = [sys.executable, "-P", "-m", "cnnvit.cli"]
FLAGS = {"quick": ["--quick"], "whole": [], "small": ["--max-file-mib=15"]}
CHOICE = "import cnnvit; print(cnnvit.load_report('photos').choice)"


def timed(words: list[Any], folder: Path, name: str, **variables: str) -> dict[str, float]:
    """Seconds, and the peak of the memory of all its processes, with shared pages counted once."""
    environment = os.environ | {"CNNVIT_CACHE": str(folder / "cache"), **variables}
    started, peak = time.perf_counter(), 0
    with (folder / f"{name}.log").open("wb") as log:
        process = psutil.Popen(words, cwd=folder, env=environment, stdout=log, stderr=log)
        while process.poll() is None:
            with suppress(psutil.Error):
                tree = [process, *process.children(recursive=True)]
                peak = max(peak, sum(each.memory_full_info().pss for each in tree))
            with suppress(psutil.TimeoutExpired):
                code = process.wait(2)
                if code:
                    sys.exit(f"{name} failed: see {log.name}")
    return {"seconds": round(time.perf_counter() - started), "peak_gib": round(peak / 2**30, 1)}


def scored(labels: Any, correct: Any) -> dict[str, float]:
    labels, correct = np.asarray(labels), np.asarray(correct)
    return {"top1": 100 * correct.mean(), "balanced": 100 * balanced_top1(labels, correct)}


def write_split(data: Path, keys: dict[str, Any], folder: Path) -> None:
    """The split of `photos` as class folders, which every peer can read."""
    found = cnnvit.load_data(data, cnnvit.load_study("photos").recipe, **keys)
    for name, split in found.splits.items():
        for place, (path, label) in enumerate(zip(split.paths, split.labels, strict=True)):
            (own := folder / name / found.classes[label]).mkdir(parents=True, exist_ok=True)
            file = zipfile.Path(data, path) if data.is_file() else Path(path)
            (own / f"{place}{Path(path).suffix}").write_bytes(file.read_bytes())


def ours(folder: Path, side: str, flags: list[str], checkout: Path) -> dict[str, Any]:
    """The chosen model on the test images, as the file that ships, and as a mean over seeds."""
    folder.mkdir(exist_ok=True)
    if side != "whole" and (folder / "runs").exists():
        sys.exit(f"{folder} has runs already, so nothing would be timed. Give a new WORK.")
    words = [*CNNVIT, "run", "photos", *flags, *FLAGS[side], "--out", side]
    spent = timed(words, folder, side, PYTHONPATH=str(checkout))
    environment = os.environ | {"PYTHONPATH": str(checkout)}
    asking = [sys.executable, "-c", CHOICE]
    arch = subprocess.check_output(asking, cwd=folder, env=environment, text=True).strip()
    results = pd.read_csv(folder / side / "results.csv")
    own = results[results["arch"] == arch].query("split == 'test' and condition == 'clean'")
    variant = "int8" if "int8" in set(own["variant"]) else "base"
    figures = 100 * own[own["variant"] == variant].groupby("metric")["value"].mean()
    accuracy = {"top1": figures["top1"], "balanced": figures["balanced_top1"]}
    return spent | accuracy | {"model": arch if variant == "base" else f"{arch} (int8)"}


def fastai(folder: Path) -> dict[str, Any]:
    """timm has a copy of torchvision's ResNet18, which is put where torchvision would look."""
    import timm
    import torch

    (home := folder / "torch/hub/checkpoints").mkdir(parents=True, exist_ok=True)
    weights = timm.create_model("resnet18.tv_in1k", pretrained=True).state_dict()
    torch.save(weights, home / "resnet18-f37072fd.pth")
    script = Path(__file__).with_name("with_fastai.py")
    spent = timed([sys.executable, script, "split"], folder, "fastai", TORCH_HOME=f"{folder}/torch")
    answers = json.loads((folder / "fastai.log").read_bytes().splitlines()[-1])
    return spent | scored(answers["label"], answers["correct"]) | {"model": "resnet18"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path, help="a folder for the runs, the logs and the results")
    parser.add_argument("data", type=Path, help="a folder or a zip")
    for key in ("image", "label", "group"):
        parser.add_argument(f"--{key}")
    parser.add_argument("--exclude", action="append", default=[])
    parser.add_argument("--sides", nargs="+", choices=[*FLAGS, "fastai"], required=True)
    parser.add_argument("--checkout", type=Path, help="another release, to run in place of this")
    options = parser.parse_args()
    keys = {k: v for k in ("image", "label", "group", "exclude") if (v := getattr(options, k))}
    data, results = options.data.absolute(), options.work / "results.csv"
    folder = options.work.absolute() / data.stem
    folder.mkdir(parents=True, exist_ok=True)
    flags = [f"--{k}={v}" for k, v in ({"data": data} | keys).items() if k != "exclude"]
    flags += [f"--exclude={label}" for label in options.exclude]
    if (options.checkout or "fastai" in options.sides) and not (folder / "split").exists():
        write_split(data, keys, folder / "split")
    if options.checkout:
        flags = [f"--data={folder / 'split'}"]
    checkout = (options.checkout or Path(__file__).parents[1]).absolute()
    release = options.checkout.name if options.checkout else "this"

    quick_seconds = 0
    for side in options.sides:
        if side == "fastai":
            row = fastai(folder)
        else:
            place = f"{release}-{'small' if side == 'small' else 'unlimited'}"
            row = ours(folder / place, side, flags, checkout) | {"release": release}
        if side == "quick":
            quick_seconds = row["seconds"]
        if side == "whole":
            row["seconds"] += quick_seconds
        earlier = [pd.read_csv(results)] if results.exists() else []
        table = pd.concat([*earlier, pd.DataFrame([{"data": data.stem, "side": side} | row])])
        table.round(2).to_csv(results, index=False)
    print(table.round(2).to_string(index=False))


if __name__ == "__main__":
    main()
