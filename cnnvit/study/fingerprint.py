"""Digests of plain values, of Python source and of weights files."""

import ast
import hashlib
import json
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any

from cnnvit.errors import Refusal
from cnnvit.study.values import is_file


def digest(value: Any) -> str:
    """SHA-256 of a JSON value, whatever the order of its keys."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def fingerprint(files: Iterable[Path]) -> str:
    """A digest of what the files do: comments, docstrings, layout and file names play no part."""
    return digest(sorted(digest(_plain(ast.parse(f.read_bytes(), str(f)))) for f in files))[:16]


def _plain(node: Any) -> Any:
    """The syntax tree as lists. `ast.dump` would differ between Python versions: each adds fields
    that are empty in older code, and some put empty strings into f-strings."""
    if isinstance(node, list):
        return [plain for item in node if (plain := _plain(item)) != ""]
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
        return ""
    if isinstance(node, ast.Constant):
        return ascii(node.value)
    if isinstance(node, ast.JoinedStr):
        return ["JoinedStr", [part for part in _plain(node.values) if part != "''"]]
    if isinstance(node, ast.AST):
        fields = {name: _plain(value) for name, value in ast.iter_fields(node)}
        return [type(node).__name__, {k: v for k, v in fields.items() if v not in (None, [])}]
    return node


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
