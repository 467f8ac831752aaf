"""How a study names pretrained weights, and what stands for them in a run's id."""

import hashlib
from functools import cache
from pathlib import Path

from cnnvit.errors import Refusal

LIBRARIES = ("torchvision", "timm")
FILE_SUFFIXES = (".safetensors", ".pt", ".pth", ".bin")


def is_file(weights: str) -> bool:
    return weights.lower().endswith(FILE_SUFFIXES)


def split_tag(model: str, weights: str | None) -> tuple[str, str | None]:
    """timm:NAME.TAG is timm:NAME with the weights TAG."""
    name, _, tag = model.partition(".") if model.startswith("timm:") else (model, "", "")
    if weights and weights.startswith(f"{name}.") and name.startswith("timm:"):
        weights = weights.removeprefix(f"{name}.")
    if tag and weights not in (None, tag):
        raise Refusal(f"{model} names its weights already: write {name}, or leave weights out.")
    return name, tag or weights


def identify(weights: str | None, where: str) -> str | None:
    """A tag stands for itself, and a file's checksum for the file."""
    if not (weights and is_file(weights)):
        return weights
    if not (path := Path(weights)).is_file():
        raise Refusal(f"{where}: there is no weights file {path}.")
    return _checksum(path, path.stat().st_mtime_ns)


@cache
def _checksum(path: Path, modified: int) -> str:
    with path.open("rb") as file:
        return f"sha256:{hashlib.file_digest(file, 'sha256').hexdigest()}"
