"""Files that are either whole or absent, and that show when they have been changed."""

import hashlib
import json
import os
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel

from cnnvit.errors import Refusal, cannot_write
from cnnvit.lock import patiently
from cnnvit.records.formats import FORMAT
from cnnvit.study.fingerprint import digest

Model = TypeVar("Model", bound=BaseModel)


def checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def write_atomic(path: Path, content: bytes) -> str:
    """Replaces `path` in one step, and returns the checksum. The caller holds the folder's lock."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            patiently(partial.replace, path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise cannot_write(path, error) from None
    return checksum(content)


def read_checked(path: Path, expected: str) -> bytes:
    if not path.is_file():
        raise Refusal(f"{path} is missing.")
    if checksum(content := path.read_bytes()) != expected:
        raise Refusal(f"bad checksum: {path} has changed since it was written.")
    return content


def write_sealed(path: Path, record: BaseModel) -> str:
    """JSON that carries its format version and its own checksum."""
    body = {"format": FORMAT, **record.model_dump(mode="json")}
    text = json.dumps({**body, "seal": digest(body)}, indent=1, ensure_ascii=False)
    return write_atomic(path, f"{text}\n".encode())


def read_sealed(path: Path, kind: type[Model]) -> Model:
    try:
        body = json.loads(patiently(path.read_bytes))
        intact = body.pop("seal") == digest(body)
    except FileNotFoundError:
        raise Refusal(f"{path} is missing.") from None
    except (ValueError, KeyError, TypeError, AttributeError):
        intact = False
    if not intact:
        raise Refusal(f"bad checksum: {path} has changed since it was written.")
    if body.pop("format") > FORMAT:
        raise Refusal(f"{path} was written by a newer cnnvit. Upgrade to read it.")
    return kind.model_validate(body)
