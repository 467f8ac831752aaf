"""Fetches data sets. CIFAR comes from the Hugging Face Hub, or else from its authors."""

import hashlib
import os
import sys
import time
from pathlib import Path

from tqdm import tqdm

from cnnvit.errors import Refusal

HUB_FILES = ("train-00000-of-00001.parquet", "test-00000-of-00001.parquet")
HUB_PATH = "datasets/uoft-cs/cifar100/resolve/main/cifar100"
ARCHIVE_URL = "https://www.cs.toronto.edu/~kriz/cifar-100-python.tar.gz"
ARCHIVE_HASH = "md5:eb9058c3a382ffc7106e4002c42a8d85"
CIFAR10_SHA256 = (  # of the Hub's files of those names
    "8428b53a88a11ac374111006708df51469e315a22ac6d66470afd9c78d2ae883",
    "841389e6f2d64f28bf17310e430aebac20ec3ba611a3c5e231dc93c645ce84de",
)
TIMEOUT_SECONDS = (3, 30)  # to connect, and between two pieces of a file
TRIES, PAUSE_SECONDS = 10, 0.5
ADVICE = (
    "Use a copy that you have (Hugging Face Parquet, or cifar-100-python.tar.gz, packed or not):\n"
    "    cnnvit run STUDY --data PATH        (in Python: data=PATH; with papermill: -p data PATH)\n"
    "or run the study that needs no download:\n"
    "    cnnvit run demo"
)


def mirrors() -> list[dict[str, str | None]]:
    """Each mirror's files, with their hashes. All are verified by their pixels once decoded."""
    hub = os.environ.get("HF_ENDPOINT", "https://huggingface.co").rstrip("/")
    return [{f"{hub}/{HUB_PATH}/{name}": None for name in HUB_FILES}, {ARCHIVE_URL: ARCHIVE_HASH}]


def _resuming(url: str, output: str, _: object) -> None:
    """After a break it asks for the rest. A host that has sent nothing gets only a second try."""
    import requests

    with Path(output).open("wb") as file, tqdm(unit="B", unit_scale=True) as bar:
        for tried in range(1, TRIES + 1):
            rest = {"Range": f"bytes={file.tell()}-", "Accept-Encoding": "identity"}
            try:
                with requests.get(url, headers=rest, stream=True, timeout=TIMEOUT_SECONDS) as got:
                    got.raise_for_status()
                    if got.status_code != requests.codes.partial_content:
                        file.truncate(file.seek(0))
                    bar.reset(int(got.headers.get("Content-Length", 0)))
                    for piece in got.iter_content(2**16):
                        bar.update(file.write(piece))
                return
            except requests.RequestException:
                if tried >= (TRIES if file.tell() else 2):
                    raise
                time.sleep(tried * PAUSE_SECONDS)


def fetch(mirror: dict[str, str | None], folder: Path) -> None:
    import pooch
    import requests

    pooch.get_logger().setLevel("WARNING")
    for url, known_hash in mirror.items():
        try:
            name = url.rpartition("/")[2]
            pooch.retrieve(url, known_hash, name, folder, downloader=_resuming)
        except requests.HTTPError as error:
            raise Refusal(str(error)) from None
        except requests.RequestException as error:
            raise Refusal(f"{url}: no answer, or half of one ({type(error).__name__})") from None
        except ValueError:
            raise Refusal(f"{url}: the file has the wrong checksum") from None


def file_hash(file: Path, kind: str = "sha256") -> str:
    with file.open("rb") as opened:
        return hashlib.file_digest(opened, kind).hexdigest()


def is_hub_cifar10(folder: Path) -> bool:
    files = sorted(folder.glob("*.parquet"), reverse=True)
    named = tuple(file.name for file in files) == HUB_FILES
    return named and tuple(map(file_hash, files)) == CIFAR10_SHA256


def hub_cifar10(folder: Path) -> Path | None:
    """Where the Hub's copy now is, or None if the authors' archive must serve."""
    if is_hub_cifar10(copy := folder / "plain_text"):
        return copy
    from huggingface_hub import HfApi

    hub, why = HfApi(os.environ.get("HF_ENDPOINT"), token=False), "a wrong checksum"
    try:
        for name in HUB_FILES:
            (copy / name).unlink(missing_ok=True)  # or the client might keep a damaged one
            file = f"{copy.name}/{name}"
            hub.hf_hub_download("uoft-cs/cifar10", file, repo_type="dataset", local_dir=folder)
    except Exception as error:  # the client's errors have no common base, and vary by release
        why = type(error).__name__
    if is_hub_cifar10(copy):
        return copy
    print(f"The Hub did not give cifar10 ({why}), so its authors' host is asked.", file=sys.stderr)
    return None
