"""Whether the Hugging Face Hub answers, and what is here already. This needs no torch."""

from functools import cache
from pathlib import Path

import requests
from huggingface_hub import constants, try_to_load_from_cache

CONNECT_SECONDS = 5
FILES = ("model.safetensors", "pytorch_model.bin")


@cache
def in_reach() -> bool:
    """If it is not, the Hub's client is told so. It would try each checkpoint for a minute."""
    try:
        if not constants.HF_HUB_OFFLINE:
            requests.head(constants.ENDPOINT, timeout=CONNECT_SECONDS)
    except requests.ConnectionError:
        constants.HF_HUB_OFFLINE = True
    except requests.RequestException:  # it is there, if slow
        pass
    return not constants.HF_HUB_OFFLINE


def is_fetched(repository: str) -> bool:
    found = (try_to_load_from_cache(repository, file) for file in FILES if repository)
    return any(isinstance(path, str) and Path(path).is_file() for path in found)
