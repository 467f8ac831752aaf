"""Trains the named trials, and prints a row for each. It never scores a test image."""

import json
import sys
from pathlib import Path

import designs
import torch
from ruamel.yaml import YAML

import cnnvit

TRIALS = YAML(typ="safe").load(Path(__file__).with_name("trials.yaml"))["trials"]


def build(name):
    design, args, _ = TRIALS[name]
    torch.manual_seed(0)
    if design.islower():
        return cnnvit.build_model(design, 100, **args)
    return getattr(designs, design)(100, **args)


if __name__ == "__main__":
    for name in sys.argv[1:]:
        recipe = cnnvit.load_study("tuned", search=None, recipe=TRIALS[name][2]).recipe
        model = build(name)
        costs = {"params": cnnvit.count_params(model), "macs": cnnvit.count_macs(model)}
        history = cnnvit.fit(model, cnnvit.load_data("cifar100", recipe), recipe)
        last = history.iloc[-1][["epoch", "train_loss", "val_loss", "val_top1"]].to_dict()
        seconds = history["train_seconds"].sum()
        print(json.dumps({"trial": name, **costs, **last, "seconds": seconds}), flush=True)
