import os

if os.environ.get("NETS_MUST_NOT_RUN"):
    raise SystemExit("nets.py was imported")


def make(num_classes):
    from torch import nn

    return nn.Sequential(nn.Flatten(), nn.Linear(192, num_classes))
