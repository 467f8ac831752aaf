"""The one exception for anything that the user can put right."""

from collections.abc import Iterable
from difflib import get_close_matches


class Refusal(ValueError):
    """Bad input or a damaged record. The message names the cause and says what to do."""

    def _render_traceback_(self) -> list[str]:
        """IPython's hook: a notebook shows the message, not the library's call stack."""
        return [f"Refusal: {self}"]


def nearest(wrong: object, known: Iterable[str]) -> str:
    """A sentence that offers the closest of `known`, or lists them."""
    names = list(known)
    if close := get_close_matches(str(wrong).lower(), names, n=1):
        return f"Did you mean {close[0]!r}?"
    return f"Choose from: {', '.join(names[:20])}{', ...' if len(names) > 20 else '.'}"
