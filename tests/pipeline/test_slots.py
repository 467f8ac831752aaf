"""How many runs train at once, and with how many threads."""

import os
from types import SimpleNamespace

import psutil
import pytest

from cnnvit.pipeline import slots
from cnnvit.records import provenance
from cnnvit.study.datasets import BUILT_IN
from cnnvit.study.identity import plan_jobs
from cnnvit.study.load import load_study

GIB = 2**30


def jobs(study, count):
    return plan_jobs(load_study(study), [BUILT_IN["digits"]])[:1] * count


@pytest.fixture
def host(tmp_path, monkeypatch):
    """64 GiB and 16 cores, with `tmp_path` as the root of the cgroups."""
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=64 * GIB))
    monkeypatch.setattr(slots, "cores", lambda: 16)
    monkeypatch.setattr(slots, "allowed_threads", lambda: 16)
    monkeypatch.setattr(slots, "GROUPS", tmp_path)
    monkeypatch.setattr(slots, "PROCESS_GROUPS", tmp_path / "own")
    for name in [name for name in os.environ if name.startswith("SLURM_")]:
        monkeypatch.delenv(name)


@pytest.mark.parametrize(
    ("own", "files", "expected"),
    [
        ("0::/", {"memory.max": 4 * GIB}, 4),
        ("0::/", {"memory.max": "max"}, 64),
        ("0::/job/step", {"job/memory.max": 8 * GIB, "job/step/memory.max": "max"}, 8),
        ("5:cpu:/\n4:memory:/docker/abc\n0::/", {"memory/memory.limit_in_bytes": 4 * GIB}, 4),
        ("4:memory:/a", {"memory/a/memory.limit_in_bytes": 2**63 - 4096}, 64),
        ("4:memory:/a", {"memory/a/memory.limit_in_bytes": GIB}, 1),
    ],
)
def test_jobs_fit_in_a_cgroup(host, tmp_path, own, files, expected):
    for name, text in {"own": own, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert slots.memory_gib() == expected
    assert len(slots.share(jobs("paper", 16), {"cpu": 0})) == {1: 1, 4: 2, 8: 4, 64: 16}[expected]


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"MEM_PER_NODE": "8192"}, 8),
        ({"MEM_PER_NODE": "0"}, 64),
        ({"MEM_PER_CPU": "1024", "CPUS_ON_NODE": "6"}, 6),
    ],
)
def test_slurms_allocation_is_a_limit(host, monkeypatch, given, expected):
    for name, value in given.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    assert slots.memory_gib() == expected


def test_large_images_make_for_fewer_jobs(host):
    def at_once(study, devices):
        return len(slots.share(jobs(study, 16), devices))

    assert (at_once("paper", {"cpu": 0}), at_once("paper", {"cuda:0": 24})) == (16, 6)
    assert (at_once("transfer", {"cpu": 0}), at_once("transfer", {"cuda:0": 24})) == (4, 1)


@pytest.mark.parametrize(
    ("cores", "runs", "devices", "expected"),
    [
        (2, 6, {"cpu": 0}, [("cpu", 1)] * 2),
        (2, 1, {"cpu": 0}, [("cpu", 2)]),
        (12, 6, {"cpu": 0}, [("cpu", 2)] * 6),
        (12, 6, {"cuda:0": 80, "cuda:1": 80}, [("cuda:0", 2), ("cuda:1", 2)] * 3),
        (12, 6, {"cuda:0": 8}, [("cuda:0", 6)] * 2),
    ],
)
def test_jobs_share_the_machine(host, monkeypatch, cores, runs, devices, expected):
    monkeypatch.setattr(slots, "cores", lambda: cores)
    shares = slots.share(jobs("paper", runs), devices)
    assert [(slot.device, slot.threads) for slot in shares] == expected


@pytest.mark.parametrize("at_once", [1, None])
def test_a_job_has_no_more_threads_than_the_user_allows(monkeypatch, at_once):
    for module in (slots, provenance):
        monkeypatch.setattr(module, "cores", lambda: 8)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    assert slots.share(jobs("paper", 1), {"cpu": 0}, at_once) == [slots.Slot("cpu", 1)]
