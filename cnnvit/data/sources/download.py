"""Fetches data sets. CIFAR-100 comes from the Hugging Face Hub, or else from its authors."""

import os
from pathlib import Path

import pooch
import requests

from cnnvit.errors import Refusal

HUB_FILES = ("train-00000-of-00001.parquet", "test-00000-of-00001.parquet")
HUB_PATH = "datasets/uoft-cs/cifar100/resolve/main/cifar100"
ARCHIVE_URL = "https://www.cs.toronto.edu/~kriz/cifar-100-python.tar.gz"
ARCHIVE_HASH = "md5:eb9058c3a382ffc7106e4002c42a8d85"
TIMEOUT_SECONDS = (3, 10)  # to connect, and between two pieces of a file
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


def fetch(mirror: dict[str, str | None], folder: Path) -> None:
    pooch.get_logger().setLevel("WARNING")
    for url, known_hash in mirror.items():
        downloader = pooch.HTTPDownloader(progressbar=True, timeout=TIMEOUT_SECONDS)
        try:
            name = url.rpartition("/")[2]
            pooch.retrieve(url, known_hash, name, folder, downloader=downloader)
        except requests.HTTPError as error:
            raise Refusal(str(error)) from None
        except requests.RequestException as error:
            raise Refusal(f"{url}: no answer, or half of one ({type(error).__name__})") from None
        except ValueError:
            raise Refusal(f"{url}: the file has the wrong checksum") from None
