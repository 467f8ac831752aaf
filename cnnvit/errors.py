"""The one exception for anything that the user can put right, and phrases for its messages."""

import errno
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)
MOST_LISTED = 20
# The folder above hub/ holds the user's access token.
OFFLINE = (
    "To work offline, run this study once on a machine that is online, and copy its folder "
    "~/.cache/huggingface/hub to the same place here. Or give each model 'weights: FILE' in a "
    "study file."
)


class Refusal(ValueError):
    """Bad input or a damaged record. The message names the cause and says what to do."""

    def _render_traceback_(self) -> list[str]:
        """IPython's hook: a notebook shows the message, not the library's call stack."""
        return [f"Refusal: {self}"]


class Stopped(KeyboardInterrupt):
    """An interrupt that says what is kept. It still ends a Run All."""

    def _render_traceback_(self) -> list[str]:
        return [f"Stopped. {self}"]


@contextmanager
def calmly(kept: str) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        raise Stopped(kept) from None


def cannot_write(path: Path, error: OSError) -> Refusal:
    return Refusal(
        f"Cannot write {path}: {error.strerror or error}. What was saved before is intact. Make "
        "room, allow writing there or close the program that has it open, and run the same command "
        "again; or choose another folder (--runs, --out or CNNVIT_CACHE)."
    )


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """A full disk's error names no file, so this names `path`."""
    try:
        yield
    except OSError as error:
        if error.errno not in NO_ROOM:
            raise
        raise cannot_write(path, error) from None


def nearest(wrong: object, known: Iterable[str]) -> str:
    """A sentence that offers the closest of `known`, or lists them."""
    from difflib import get_close_matches

    names = list(known)
    close = get_close_matches(str(wrong).lower(), names, n=1)
    if close:
        return f"Did you mean {close[0]!r}?"
    listed = ", ".join(names[:MOST_LISTED])
    ending = ", ..." if len(names) > MOST_LISTED else "."
    return f"Choose from: {listed}{ending}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def clock(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


def duration(seconds: float) -> str:
    for unit, length in (("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.1f} {unit}"
    return f"{seconds:.0f} seconds"
