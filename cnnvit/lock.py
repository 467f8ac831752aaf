"""Locks that hold between the machines of a cluster, and that a dead process does not keep.

On GPFS, BeeGFS and some Lustre mounts the operating system's lock binds one machine alone. So a
lock is a lease: a file that its holder keeps touching. filelock takes it over as soon as it knows
that the holder has ended, or else once the file has stood still for a minute.
"""

import socket
import time
from _thread import interrupt_main
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

import psutil
from filelock import SoftFileLease, Timeout

from cnnvit.errors import Refusal, cannot_write

WAIT_SECONDS = 5  # a process that was just killed takes a moment to let go
LEASE_SECONDS = 60
RENEWALS_PER_LEASE = 30  # a holder learns of a takeover only when it renews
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
    return SoftFileLease(
        f"{path}.lease",
        lease_duration=LEASE_SECONDS,
        heartbeat_interval=LEASE_SECONDS / RENEWALS_PER_LEASE,
        # A holder that was suspended until another took over stops, as on Ctrl-C.
        on_compromise=lambda _: interrupt_main(),
    )


def _expose_if_abandoned(file: Path) -> None:
    """A kill or a power cut can leave a lease empty, and filelock never takes an empty one over.

    It does take over one that it cannot parse.
    """
    with suppress(OSError):
        if file.stat().st_size:
            return
        with file.open("r+b", buffering=0) as lease:
            time.sleep(WAIT_SECONDS)  # a live holder is about to write it
            if not lease.read(1):
                lease.write(b"abandoned")


@contextmanager
def locked(path: Path, busy: str | None = None) -> Iterator[None]:
    """If another process holds it, refuses with the sentence `busy`, or without one waits."""
    lease = _lease(path)
    _expose_if_abandoned(Path(lease.lock_file))
    if busy is None:
        timeout = -1
    elif _holder(path) == socket.gethostname():
        timeout = WAIT_SECONDS
    else:  # only waiting shows whether a holder on another machine has died
        timeout = LEASE_SECONDS + WAIT_SECONDS
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        held = lease.acquire(timeout)
    except Timeout:
        host = other_host(path)
        where = f"{path} on {host}" if host else path
        raise Refusal(f"{busy} Wait for it, or stop it. (It holds {where}.)") from None
    except OSError as error:
        raise cannot_write(path, error) from None
    with held:
        yield


def _holder(path: Path) -> str | None:
    """The machine whose process holds the lock, if any. This writes nothing."""
    lease = _lease(path)
    try:
        age_seconds = time.time() - Path(lease.lock_file).stat().st_mtime
        owner = lease.owner
    except OSError:
        return None
    if owner is None or age_seconds > LEASE_SECONDS:
        return None
    host = owner.hostname.partition("?")[0]  # in a container, filelock appends its namespace
    if host == socket.gethostname() and not _is_running(owner.pid):
        return None
    return host


def _is_running(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def is_held(path: Path) -> bool:
    return _holder(path) is not None


def other_host(path: Path) -> str | None:
    """The machine that holds the lock, unless it is this one."""
    host = _holder(path)
    return None if host == socket.gethostname() else host
