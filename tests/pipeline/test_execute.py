"""Kernels that execute one notebook after another."""

import os
import subprocess
import sys

import nbformat
import psutil
import pytest
from helpers import wait_for

from cnnvit.errors import Refusal
from cnnvit.pipeline.execute import Kernels

COLAB = """
c.IPKernelApp.kernel_class = "google.colab._kernel.Kernel"
c.InteractiveShellApp.extensions = ["google.colab"]
c.InteractiveShellApp.reraise_ipython_extension_failures = True
"""
THREADS = """
import numpy, os, threadpoolctl
pools = {pool["num_threads"] for pool in threadpoolctl.threadpool_info()}
print(pools, os.environ["OMP_NUM_THREADS"])
"""
DRIVER = """
import time
from cnnvit.pipeline.execute import Kernels
(kernel,) = Kernels().first(1)
print(kernel.call("os:getpid").result(), flush=True)
time.sleep(100)
"""


@pytest.fixture
def kernels():
    with Kernels() as started:
        yield started


@pytest.fixture
def start(tmp_path, kernels):
    def started(cell, threads=1):
        about = {"kernelspec": {"name": "private", "display_name": "Mine"}}
        notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell)], metadata=about)
        nbformat.write(notebook, tmp_path / "in.ipynb")
        (kernel,) = kernels.first(1)
        return kernel.execute(
            tmp_path / "in.ipynb", tmp_path / "out.ipynb", {"runs": None}, threads
        )

    return started


@pytest.fixture
def printed(tmp_path, start):
    def last_line(*arguments):
        start(*arguments).result()
        return nbformat.read(tmp_path / "out.ipynb", 4).cells[-1].outputs[-1].text.strip()

    return last_line


def has_ended(pid):
    return not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE


def test_kernels_ignore_colabs_configuration(printed, tmp_path, monkeypatch):
    (profile := tmp_path / "ipython/profile_default").mkdir(parents=True)
    (profile / "ipython_config.py").write_text(COLAB)
    monkeypatch.setenv("IPYTHONDIR", str(profile.parent))
    assert printed("print(type(get_ipython().kernel).__name__)") == "IPythonKernel"


def test_a_reused_kernel_forgets_names_and_takes_each_notebooks_threads(printed):
    cell = "import os; print(os.getpid(), 'mark' in dir(), len(In)); mark = 1"
    assert printed(cell) == printed(cell)
    assert [printed(THREADS, threads) for threads in (1, 2, 1)] == ["{1} 1", "{2} 2", "{1} 1"]


def test_no_socket_is_left_open_for_each_notebook(printed):
    counts = [printed("print(1)") and len(psutil.Process().threads()) for _ in range(4)]
    assert counts[-1] <= counts[0]


@pytest.mark.parametrize(
    ("cell", "told"),
    [
        ("import cnnvit; raise cnnvit.Refusal('Type this.')", r"^Type this\.$"),
        ("1 / 0", r"^ZeroDivisionError: division by zero \(see .*out.ipynb\)$"),
        ("raise MemoryError", "lower --jobs"),
        ("import os; os._exit(0)", "kernel was stopped.*lower --jobs"),
    ],
)
def test_a_failure_is_told_and_the_next_notebook_runs(start, printed, cell, told):
    with pytest.raises(Refusal, match=told):
        start(cell).result()
    assert printed("print(1)") == "1"


def test_leaving_stops_a_busy_kernel(start, kernels, tmp_path):
    file = tmp_path / "pid"
    notebook = start(
        f"import os, time; open({str(file)!r}, 'w').write(str(os.getpid())); time.sleep(99)"
    )
    wait_for(lambda: file.exists() and file.read_text())
    kernels.__exit__()
    assert has_ended(int(file.read_text())) and notebook.exception()


def test_no_kernel_outlives_a_killed_command():
    with subprocess.Popen([sys.executable, "-c", DRIVER], stdout=subprocess.PIPE) as driver:
        kernel = int(driver.stdout.readline())
        assert kernel not in (driver.pid, os.getpid())
        driver.kill()
    wait_for(lambda: has_ended(kernel), 10)
