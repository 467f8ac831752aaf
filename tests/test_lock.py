"""Locks between the processes of one machine, and between machines."""

import os
import signal
import socket
import subprocess
import sys
import threading
import time

import pytest

from cnnvit import lock
from cnnvit.errors import Refusal

pytestmark = [pytest.mark.fault, pytest.mark.skipif(os.name != "posix", reason="needs signals")]

HOLDER = """
import pathlib, signal, socket, sys, time
socket.gethostname = lambda: sys.argv[2]
signal.signal(signal.SIGINT, signal.default_int_handler)
from cnnvit import lock
lock.LEASE_SECONDS = int(sys.argv[3])
with lock.locked(pathlib.Path(sys.argv[1]), "Busy."):
    print(flush=True)
    for _ in range(600):
        time.sleep(0.1)
"""


def hold(folder, monkeypatch, host, lease_seconds):
    monkeypatch.setattr(lock, "LEASE_SECONDS", lease_seconds)
    monkeypatch.setattr(lock, "WAIT_SECONDS", 1)
    words = [sys.executable, "-c", HOLDER, folder / "lock", host, str(lease_seconds)]
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as holder:
        holder.stdout.readline()
        yield holder
        holder.kill()


@pytest.fixture
def elsewhere(tmp_path, monkeypatch):
    yield from hold(tmp_path, monkeypatch, "node2", 2)


@pytest.fixture
def here(tmp_path, monkeypatch):
    yield from hold(tmp_path, monkeypatch, socket.gethostname(), 60)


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


def test_on_one_machine_nobody_waits_for_the_lease_to_run_out(tmp_path, here):
    path, started = tmp_path / "lock", time.monotonic()
    assert lock.is_held(path) and not lock.other_host(path)
    with pytest.raises(Refusal, match="Busy"), lock.locked(path, "Busy."):
        pass
    here.kill()
    here.wait()
    assert not lock.is_held(path)
    with lock.locked(path, "Busy."):
        assert lock.is_held(path)
    assert time.monotonic() - started < 30


def test_a_folder_that_cannot_be_written_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(Refusal, match="Cannot write"), lock.locked(tmp_path / "file/lock"):
        pass


def test_a_lease_that_was_left_empty_is_taken_over(tmp_path, monkeypatch):
    """As after a kill between making the file and writing it, or after a power cut."""
    monkeypatch.setattr(lock, "LEASE_SECONDS", 10)
    monkeypatch.setattr(lock, "WAIT_SECONDS", 0.1)
    (tmp_path / "lock.lease").touch()
    with lock.locked(tmp_path / "lock", "Busy."):
        assert lock.is_held(tmp_path / "lock")


def test_a_lease_that_is_written_late_is_left_alone(tmp_path, here):
    file = tmp_path / "lock.lease"
    record = file.read_bytes()
    file.write_bytes(b"")
    threading.Timer(0.2, file.write_bytes, [record]).start()
    with pytest.raises(Refusal, match="Busy"), lock.locked(tmp_path / "lock", "Busy."):
        pass
    assert file.read_bytes() == record
