"""Executes a study's notebooks with papermill: budget, training, evaluation, latency, report."""

import sys


def skip_slow_grammar() -> None:
    """jsonschema spends seconds on this optional grammar, which no notebook needs.

    It lasts for the process, so only cnnvit's own programs call it, before they import nbformat.
    """
    sys.modules.setdefault("rfc3987_syntax", None)  # type: ignore[arg-type]
