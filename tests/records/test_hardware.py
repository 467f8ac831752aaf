"""A machine's name, which stored timings are filed under."""

import cpuinfo
import pytest

from cnnvit.records import provenance

EPYC = "processor\t: 0\ncpu family\t: 26\nmodel\t\t: 2\nmodel name\t: AMD EPYC\n"
ARM = "processor\t: 0\nCPU part\t: 0xd0b\n"


def cpu_name():
    return provenance._cpu_name.__wrapped__()


def test_this_machine_has_the_name_that_py_cpuinfo_gives(monkeypatch):
    quick = cpu_name()
    monkeypatch.setattr(provenance, "_linux_x86_cpu", cpuinfo.get_cpu_info)
    assert quick == cpu_name()


@pytest.mark.parametrize(("text", "name"), [(EPYC, "AMD EPYC (26/2)"), (ARM, "the slow search")])
def test_only_other_machines_than_x86_linux_are_searched(tmp_path, monkeypatch, text, name):
    (tmp_path / "cpuinfo").write_text(text)
    monkeypatch.setattr(provenance, "CPU_INFO", tmp_path / "cpuinfo")
    monkeypatch.setattr(provenance, "get_cpu_info", lambda: {"brand_raw": "the slow search"})
    assert cpu_name() == name


@pytest.mark.parametrize(("asked", "threads"), [("1", 1), ("64", 8), ("0", 8), ("", 8)])
def test_omp_num_threads_limits_the_threads(monkeypatch, asked, threads):
    monkeypatch.setattr(provenance, "cores", lambda: 8)
    monkeypatch.setenv("OMP_NUM_THREADS", asked)
    assert provenance.allowed_threads() == threads
