"""Locks on a file system whose own locks bind one machine alone, or are missing."""

import errno
import os
import signal
import subprocess
import sys

import pytest

from cnnvit import lock
from cnnvit.errors import Refusal

pytestmark = [pytest.mark.fault, pytest.mark.skipif(os.name != "posix", reason="needs flock")]

# Another node of a GPFS cluster: it has its own name, and we do not see its flock.
ELSEWHERE = """
import fcntl, pathlib, signal, socket, sys, time
socket.gethostname, fcntl.flock = lambda: "node2", lambda *_: None
signal.signal(signal.SIGINT, signal.default_int_handler)
from cnnvit import lock
lock.LEASE_SECONDS = 2
with lock.locked(pathlib.Path(sys.argv[1]), "Busy."):
    print(flush=True)
    for _ in range(600):
        time.sleep(0.1)
"""


@pytest.fixture
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "LEASE_SECONDS", 2)
    monkeypatch.setattr(lock, "WAIT_SECONDS", 1)
    words = [sys.executable, "-c", ELSEWHERE, tmp_path / "lock"]
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as holder:
        holder.stdout.readline()
        yield holder
        holder.kill()


def test_another_machines_lock_holds_until_its_process_dies(tmp_path, elsewhere):
    path = tmp_path / "lock"
    assert lock.is_held(path) and lock.other_host(path) == "node2"
    with pytest.raises(Refusal, match=r"Busy\. .* on node2"), lock.locked(path, "Busy."):
        pass
    elsewhere.kill()
    with lock.locked(path, "Busy."):
        assert lock.is_held(path) and not lock.other_host(path)
    assert not lock.is_held(path)


def test_a_holder_that_slept_through_a_takeover_stops(tmp_path, elsewhere):
    elsewhere.send_signal(signal.SIGSTOP)
    with lock.locked(tmp_path / "lock", "Busy."):
        elsewhere.send_signal(signal.SIGCONT)
        assert b"KeyboardInterrupt" in elsewhere.communicate(timeout=20)[1]


def test_without_flock_the_lease_alone_serves(tmp_path, elsewhere, monkeypatch):
    def missing(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr("fcntl.flock", missing)
    with pytest.raises(Refusal, match="on node2"), lock.locked(tmp_path / "lock", "Busy."):
        pass
    elsewhere.kill()
    with lock.locked(tmp_path / "lock", "Busy."):
        assert (tmp_path / "lock.lease").exists()
