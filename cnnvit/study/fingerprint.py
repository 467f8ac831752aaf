"""Digests of plain values and of Python source."""

import ast
import hashlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any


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
