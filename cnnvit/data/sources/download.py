"""Fetches data sets. CIFAR comes from the Hugging Face Hub, or else from its authors."""

import hashlib
import os
import sys
from collections.abc import Mapping
from pathlib import Path

from cnnvit.errors import NO_ROOM, Refusal

HUB = "hf://datasets/"
HUB_FILES = ("train-00000-of-00001.parquet", "test-00000-of-00001.parquet")
ARCHIVE_URL = "https://www.cs.toronto.edu/~kriz/cifar-100-python.tar.gz"
ARCHIVE_HASH = "md5:eb9058c3a382ffc7106e4002c42a8d85"
CIFAR10_SHA256 = (  # of the Hub's files of those names
    "8428b53a88a11ac374111006708df51469e315a22ac6d66470afd9c78d2ae883",
    "841389e6f2d64f28bf17310e430aebac20ec3ba611a3c5e231dc93c645ce84de",
)
TIMEOUT_SECONDS = (3, 30)  # to connect, and between two pieces of a file
ADVICE = (
    "Use a copy that you have (Hugging Face Parquet, or cifar-100-python.tar.gz, packed or not):\n"
    "    cnnvit run STUDY --data PATH        (in Python: data=PATH; with papermill: -p data PATH)\n"
    "or run the study that needs no download:\n"
    "    cnnvit run demo"
)


def mirrors() -> list[dict[str, str | None]]:
    """Each mirror's files, with their hashes. All are verified by their pixels once decoded."""
    on_hub = dict.fromkeys(f"{HUB}uoft-cs/cifar100/cifar100/{name}" for name in HUB_FILES)
    return [on_hub, {ARCHIVE_URL: ARCHIVE_HASH}]


def fetch(mirror: Mapping[str, str | None], folder: Path) -> None:
    """A file of the Hub keeps its folders, and any other is checked against its hash."""
    import pooch
    from huggingface_hub import HfApi

    pooch.get_logger().setLevel("WARNING")
    for url, known_hash in mirror.items():
        try:
            if url.startswith(HUB):
                owner, name, file = url.removeprefix(HUB).split("/", 2)
                hub = HfApi(os.environ.get("HF_ENDPOINT"), token=False)
                hub.hf_hub_download(f"{owner}/{name}", file, repo_type="dataset", local_dir=folder)
            else:
                downloader = pooch.HTTPDownloader(True, 2**16, timeout=TIMEOUT_SECONDS)
                pooch.retrieve(url, known_hash, Path(url).name, folder, downloader=downloader)
        except Exception as error:  # the clients' errors have no common base
            if getattr(error, "errno", None) in NO_ROOM:
                raise
            cause = str(error.__cause__ or error).strip().partition("\n")[0]
            raise Refusal(f"{url}: {cause or type(error).__name__}") from None


def file_hash(file: Path, kind: str = "sha256") -> str:
    with file.open("rb") as opened:
        return hashlib.file_digest(opened, kind).hexdigest()


def is_hub_cifar10(folder: Path) -> bool:
    files = sorted(folder.glob("*.parquet"), reverse=True)
    named = tuple(file.name for file in files) == HUB_FILES
    return named and tuple(map(file_hash, files)) == CIFAR10_SHA256


def hub_cifar10(folder: Path) -> Path | None:
    """Where the Hub's copy now is, or None if the authors' archive must serve."""
    copy = folder / "plain_text"
    if is_hub_cifar10(copy):
        return copy
    for name in HUB_FILES:
        (copy / name).unlink(missing_ok=True)  # or the client might keep a damaged one
    try:
        fetch({f"{HUB}uoft-cs/cifar10/{copy.name}/{name}": None for name in HUB_FILES}, folder)
        if is_hub_cifar10(copy):
            return copy
        why = "a wrong checksum"
    except Refusal as failure:
        why = str(failure)
    print(f"The Hub did not give cifar10 ({why}), so its authors' host is asked.", file=sys.stderr)
    return None
