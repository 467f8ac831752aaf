"""The search that settles the models' args and recipes in params/robust.yaml.

    python examples/robust/search.py path/to/cifar100

Each family tries the same changes in the same order. A trial makes one change to that family's best
trial so far, and the change is kept if it raises the score. Only validation images are scored, and
never under a held-out corruption. Each finished trial is added to trials.csv and is not run again,
so the search can be stopped and started at any time. It takes about four hours of one core.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import pandas as pd
import torch

import cnnvit

Settings = dict[str, Any]

SEED = 11
ARGS = {"denoise": True, "even_contrast": True, "floor": 0.075}
RECIPE = {
    "epochs": 4,
    "batch_size": 256,
    "lr": 0.012,
    "weight_decay": 0.25,
    "noise": {"share": 0.3, "sigma": [0.03, 0.18]},
}
# Short trials compare first layers. They would undervalue augmentation, so that gets full ones.
CHANGES: list[Settings] = [
    {},
    {"denoise": False},
    {"floor": 0},
    {"even_contrast": False},
    {"epochs": 10},
    {"batch_size": 128, "lr": 0.008},
    {"noise": {"share": 0.15, "sigma": [0.03, 0.18]}},
    {"weight_decay": 0.12},  # noise regularises too
]
CORRUPTIONS = [
    "gaussian_noise",
    "shot_noise",
    "impulse_noise",
    "defocus_blur",
    "zoom_blur",
    "brightness",
    "contrast",
]
SEVERITY = 4
WEIGHTS = {"clean": 0.6, "noise": 0.2, "corruptions": 0.2}


def run_trial(study: Any, arch: str, settings: Settings, data: Any) -> dict[str, Any]:
    """The trial's cost, its validation top-1 under each condition, and its score."""
    args = {key: settings[key] for key in ARGS}
    changed = {key: value for key, value in settings.items() if key not in ARGS}
    recipe = cnnvit.load_study("tuned", recipe=changed).recipe
    torch.manual_seed(SEED)
    model = cnnvit.build_model(study.models[arch].model, len(data.classes), **args)
    history = cnnvit.fit(model, data, recipe, SEED)

    def top1(condition: str) -> float:
        return cnnvit.evaluate(model, data, recipe, "validation", condition)["correct"].mean()

    families = pd.Series({family: top1(f"{family}:{SEVERITY}") for family in CORRUPTIONS})
    accuracy = {"clean": top1("clean"), "noise": top1("noise"), "corruptions": families.mean()}
    return {
        "params": cnnvit.count_params(model),
        "macs": cnnvit.count_macs(model),
        "train_loss": history["train_loss"].iloc[-1],
        "score": sum(weight * accuracy[name] for name, weight in WEIGHTS.items()),
        **accuracy,
        **families,
    }


def best_trial(table: Path, arch: str) -> tuple[str, Settings]:
    """The name and settings of the family's best trial, among those with the most epochs."""
    trials = read_trials(table).query("arch == @arch")
    if trials.empty:
        return "", ARGS | RECIPE
    longest = trials[trials["epochs"] == trials["epochs"].max()]
    name = longest["score"].idxmax()
    return name, json.loads(trials.at[name, "settings"])


def read_trials(table: Path) -> pd.DataFrame:
    if not table.exists():
        return pd.DataFrame(columns=["arch"])
    return pd.read_csv(table, index_col="trial")


def search(study: Any, archs: list[str], data: Any, table: Path) -> None:
    for number, change in enumerate(CHANGES, 1):
        for arch in archs:
            name = f"{arch}{number}"
            if name in read_trials(table).index:
                continue
            parent, settings = best_trial(table, arch)
            settings = settings | change
            row = {
                "trial": name,
                "arch": arch,
                "from": parent,
                "change": json.dumps(change),
                "epochs": settings["epochs"],
                **run_trial(study, arch, settings, data),
                "settings": json.dumps(settings),
            }
            line = pd.DataFrame([row]).round(4)
            line.to_csv(table, mode="a", header=not table.exists(), index=False)
            print(f"{name} scores {row['score']:.4f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description="Runs the trials that trials.csv lacks.")
    parser.add_argument("data", nargs="?", default="cifar100", help="where CIFAR-100 is")
    parser.add_argument("--arch", choices=["cnn", "vit"], help="one family, to run both at once")
    options = parser.parse_args()
    study, table = cnnvit.load_study("robust"), Path(__file__).with_name("trials.csv")
    archs = [options.arch] if options.arch else list(study.models)
    search(study, archs, cnnvit.load_data(options.data, study.recipe), table)
    for arch in archs:
        name, settings = best_trial(table, arch)
        print(f"The best {arch} is {name}: {json.dumps(settings)}")


if __name__ == "__main__":
    main()
