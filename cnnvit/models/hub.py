"""Fetches checkpoints from the Hugging Face Hub into its client's cache. This needs no torch."""

from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

from huggingface_hub import (
    get_hf_file_metadata,
    hf_hub_download,
    hf_hub_url,
    try_to_load_from_cache,
)
from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError

from cnnvit.errors import Refusal

SAFETENSORS, PICKLE = "model.safetensors", "pytorch_model.bin"


def cached_file(repository: str) -> Path | None:
    for name in (SAFETENSORS, PICKLE):
        found = try_to_load_from_cache(repository, name)
        if isinstance(found, str):
            return Path(found)
    return None


def is_fetched(repository: str) -> bool:
    return bool(repository) and cached_file(repository) is not None


def fetch(repository: str) -> Path:
    """The file of a repository's weights. One that is in the cache costs no request."""
    cached = cached_file(repository)
    if cached:
        return cached
    try:
        return Path(hf_hub_download(repository, _file_name(repository)))
    except Exception as error:  # each version of the Hub's client has another HTTP library's errors
        raise Refusal(_why_not(repository, error)) from error


def _file_name(repository: str) -> str:
    """Asks once which file there is. Offline, this fails at once, while a download would retry."""
    try:
        get_hf_file_metadata(hf_hub_url(repository, SAFETENSORS))
    except EntryNotFoundError:
        return PICKLE
    except HfHubHTTPError:
        pass  # The Hub answers, and the download knows which answers are worth waiting out.
    return SAFETENSORS


def _why_not(repository: str, error: BaseException) -> str:
    url = urlsplit(hf_hub_url(repository, SAFETENSORS))
    route = f"from {url.hostname}"
    if getproxies().keys() & {url.scheme, "all"} and not proxy_bypass(url.netloc):
        route += " through the proxy"  # its address may hold a password
    # The client reports many causes as a file that is missing from the cache.
    if isinstance(error, FileNotFoundError) and error.__cause__:
        error = error.__cause__
    if isinstance(error, HfHubHTTPError):
        cause = f"HTTP {error.response.status_code}"
        if error.response.status_code == 429:
            cause += ": too many requests. Try again later, or log in with `hf auth login`"
    else:
        cause = f"{type(error).__name__}: {error}".rstrip(".")
    return f"Could not fetch {repository} {route} ({cause})."
