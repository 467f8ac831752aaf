"""Locks that hold between the machines of a cluster, and that a dead process does not keep.

The operating system's lock ends with its process, but on GPFS, BeeGFS and some Lustre mounts it
binds one machine alone, or is missing. So the holder also renews a lease file, which others may
take over once it has stood still for a minute.
"""

import errno
import socket
import time
from _thread import interrupt_main
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from filelock import FileLock, SoftFileLease, Timeout

from cnnvit.errors import Refusal, cannot_write

WAIT_SECONDS = 5  # a process that was just killed takes a moment to let go
LEASE_SECONDS = 60
PAUSES = (0.01, 0.03, 0.1, 0.3, 0.6, 1.0)
Result = TypeVar("Result")


def patiently(action: Callable[..., Result], *arguments: Path) -> Result:
    """Windows denies a rename while the file is being read, and a read while it is replaced."""
    for pause in PAUSES:
        with suppress(PermissionError):
            return action(*arguments)
        time.sleep(pause)
    return action(*arguments)


def _lease(path: Path) -> SoftFileLease:
    # A holder that was suspended until another took over stops, as on Ctrl-C.
    return SoftFileLease(
        f"{path}.lease", lease_duration=LEASE_SECONDS, on_compromise=lambda _: interrupt_main()
    )


def _is_here(host: str) -> bool:
    return host.partition("?pidns")[0] == socket.gethostname()


@contextmanager
def locked(path: Path, busy: str | None = None) -> Iterator[None]:
    """If another process holds it, refuses with the sentence `busy`, or without one waits."""
    with ExitStack() as held:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            lease = _lease(path)
            try:
                own = FileLock(path, fallback_to_soft=False)
                held.enter_context(own.acquire(WAIT_SECONDS if busy else -1))
                if lease.owner and _is_here(lease.owner.hostname):
                    lease.force_break()  # its holder is dead, or would have the other lock too
            except OSError as error:
                if error.errno not in (errno.ENOSYS, errno.ENOLCK):
                    raise
            held.enter_context(lease.acquire(LEASE_SECONDS + WAIT_SECONDS if busy else -1))
        except Timeout:
            where = f" on {host}" if (host := other_host(path)) else ""
            raise Refusal(f"{busy} Wait for it, or stop it. (It holds {path}{where}.)") from None
        except OSError as error:
            raise cannot_write(path, error) from None
        yield


def is_held(path: Path) -> bool:
    with suppress(OSError):  # a folder that we may only read
        if path.exists():
            try:
                FileLock(path, fallback_to_soft=False).acquire(0).lock.release()
            except Timeout:
                return True
    return other_host(path) is not None


def other_host(path: Path) -> str | None:
    """The machine that holds the lock, unless it is this one."""
    lease = _lease(path)
    with suppress(OSError):
        renewed = time.time() - Path(lease.lock_file).stat().st_mtime < LEASE_SECONDS
        if renewed and (owner := lease.owner) and not _is_here(owner.hostname):
            return owner.hostname
    return None
