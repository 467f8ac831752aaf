"""From files on disk to a scored model: `photos` against its peers, on the same splits.

    python -m benchmarks.photos WORK DATA [--label COLUMN ...] --sides quick whole fastai

Each side runs in turn, in a process of its own, and adds a row to WORK/results.csv. No download is
timed. `whole` goes on from `quick`, and its time is the sum of both.
"""

import argparse
import json
import os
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
# An earlier release's `photos`, with timm's weights standing in for torchvision's.
EARLIER = """extends: photos
data: split
models:
  mobilenet: {model: "timm:mobilenetv3_small_100", weights: lamb_in1k}
  efficientnet: {model: "timm:efficientnet_b0", weights: ra_in1k}
  resnet: {weights: "timm:resnet18.tv_in1k"}
"""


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


def ours(folder: Path, name: str, flags: list[str]) -> dict[str, Any]:
    spent = timed([*CNNVIT, "run", "photos", *flags], folder, name)
    report = cnnvit.load_report("photos", folder / "runs")
    runs, arch = report.by_dataset[0], str(report.choice)
    correct = runs.best_run(arch).scores["base", "test", "clean"]["correct"]
    return spent | scored(runs.labels["test", "clean"], correct) | {"model": arch}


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


def earlier(folder: Path, checkout: Path) -> dict[str, Any]:
    """Its chosen model, as a mean over seeds."""
    (folder / "earlier.yaml").write_text(EARLIER)
    words = [*CNNVIT, "run", "earlier.yaml", "--runs", "earlier", "--out", "earlier/report"]
    own = {"PYTHONPATH": str(checkout), "CNNVIT_CACHE": str(folder / "earlier/cache")}
    spent = timed(words, folder, "earlier", **own)
    label = pd.read_csv(folder / "earlier/report/tables/score.csv")["Model"][0]
    table = pd.read_csv(folder / "earlier/report/tables/accuracy.csv", index_col="Model")
    return spent | {"top1": table.at[label, "Clean top-1 (%)"], "model": label}


def shelf(folder: Path, data: Path, keys: dict[str, Any]) -> list[dict[str, Any]]:
    """Every model fine-tuned, with the first seed. The finalists' runs are reused."""
    study, rows = cnnvit.load_study("photos", data=str(data), **keys), []
    os.environ["CNNVIT_CACHE"] = str(folder / "cache")
    for arch in study.models:
        (run := cnnvit.plan_run(study, arch, study.seeds[0], runs=folder / "runs")).train()
        test, held = run.predictions(), run.predictions("validation")
        validation = scored(held["label"], held["correct"])["balanced"]
        rows.append(
            scored(test["label"], test["correct"]) | {"model": arch, "validation": validation}
        )
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path, help="a folder for the runs, the logs and the results")
    parser.add_argument("data", type=Path, help="a folder or a zip")
    for key in ("image", "label", "group"):
        parser.add_argument(f"--{key}")
    parser.add_argument("--exclude", action="append", default=[])
    sides = ["quick", "whole", "fastai", "earlier", "shelf"]
    parser.add_argument("--sides", nargs="+", choices=sides, default=sides[:3])
    parser.add_argument("--against", type=Path, help="the earlier release's checkout")
    options = parser.parse_args()
    keys = {k: v for k in ("image", "label", "group", "exclude") if (v := getattr(options, k))}
    data, results = options.data.absolute(), options.work / "results.csv"
    (folder := options.work.absolute() / data.stem).mkdir(parents=True, exist_ok=True)
    flags = [f"--{k}={v}" for k, v in ({"data": data} | keys).items() if k != "exclude"]
    flags += [f"--exclude={label}" for label in options.exclude]
    table = pd.read_csv(results) if results.exists() else pd.DataFrame(columns=["data", "side"])
    for side in options.sides:
        if side in ("fastai", "earlier") and not (folder / "split").exists():
            write_split(data, keys, folder / "split")
        if side == "quick" and (folder / "runs").exists():
            sys.exit(f"{folder} has runs already, so nothing would be timed. Give a new WORK.")
        if side in ("quick", "whole"):
            rows = [ours(folder, side, flags + ["--quick"] * (side == "quick"))]
            before = table[(table["data"] == data.stem) & (table["side"] == "quick")]
            rows[0]["seconds"] += before["seconds"].sum() if side == "whole" and len(before) else 0
        elif side == "shelf":
            rows = shelf(folder, data, keys)
        else:
            rows = [fastai(folder) if side == "fastai" else earlier(folder, options.against)]
        table = pd.concat([table, pd.DataFrame(rows).assign(data=data.stem, side=side)]).round(2)
        table.to_csv(results, index=False)
    print(table.to_string(index=False))


if __name__ == "__main__":
    main()
