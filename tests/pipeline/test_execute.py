"""How a notebook is executed: forked or plainly, on others' machines, and when it need not be."""

import json
import os
import signal
import subprocess
import sys
from contextlib import nullcontext

import nbformat
import psutil
import pytest
from cpuinfo import get_cpu_info
from helpers import TINY, command, variant, wait_for

from cnnvit.analysis.handover import VARIABLE, handing_over, read_findings
from cnnvit.errors import Refusal
from cnnvit.pipeline import plan, preloads, run, warm
from cnnvit.pipeline.execute import executing
from cnnvit.pipeline.plan import make_plan
from cnnvit.pipeline.preloads import JUPYTER, TORCH
from cnnvit.pipeline.sharing import Slot
from cnnvit.records.provenance import hardware

linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks")
both_ways = pytest.mark.parametrize("way", [nullcontext, warm.forking], ids=["plain", "forked"])
# Windows' deadlock, as an error: reading the standard input blocks every library that then loads.
WINDOWS = """
import os
read = os.read
def checked(file, count):
    if os.path.sameopenfile(file, 0):
        os._exit(3)
    return read(file, count)
os.read = checked
"""
COLAB = """
c.IPKernelApp.kernel_class = "google.colab._kernel.Kernel"
c.InteractiveShellApp.extensions = ["google.colab"]
c.InteractiveShellApp.reraise_ipython_extension_failures = True
"""
SEEN = """
import json, os, pandas, threadpoolctl, torch, torch._dynamo, cnnvit.api.studies, beside
from cnnvit.stopwatch import own_peak_mib
pools = {pool["num_threads"] for pool in threadpoolctl.threadpool_info()}
seen = [torch.get_num_threads(), *pools, pandas.options.display.max_columns, hasattr(os, "mark")]
os.mark = (torch.ones(999, 999) @ torch.ones(999, 999)).sum()
print(json.dumps([seen, os.environ["MPLBACKEND"], own_peak_mib()]))
"""


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Executes one cell as a notebook of a new project."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "notebooks").mkdir()

    def started(cell, environment=None, imports=JUPYTER):
        kernel = {"name": "python3", "language": "python", "display_name": "Python"}
        cells = [nbformat.v4.new_code_cell(cell)]
        notebook = nbformat.v4.new_notebook(cells=cells, metadata={"kernelspec": kernel})
        nbformat.write(notebook, tmp_path / "notebooks/train.ipynb")
        warm.preload(imports)
        return executing("train", tmp_path / "out.ipynb", {}, environment)

    return started


def printed(started):
    with started as execution:
        execution.check()
    return nbformat.read(execution.output, 4).cells[-1].outputs[-1].text.strip()


@both_ways
def test_kernels_ignore_colabs_configuration(start, tmp_path, monkeypatch, way):
    (profile := tmp_path / "ipython/profile_default").mkdir(parents=True)
    (profile / "ipython_config.py").write_text(COLAB)
    monkeypatch.setenv("IPYTHONDIR", str(profile.parent))
    with way():
        assert printed(start("print(type(get_ipython().kernel).__name__)")) == "IPythonKernel"


def test_no_thread_waits_on_the_standard_input(start, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(WINDOWS)
    path = os.pathsep.join([str(tmp_path), *filter(None, [os.environ.get("PYTHONPATH")])])
    assert printed(start("print(1)", {**os.environ, "PYTHONPATH": path})) == "1"


@linux
def test_a_forked_kernel_is_like_a_new_one(start, tmp_path):
    (tmp_path / "beside.py").touch()
    environment = Slot("cpu", min(2, len(os.sched_getaffinity(0)))).environment()
    *plain, peak = json.loads(printed(start(SEEN, environment)))
    with warm.forking():
        for _ in range(2):
            *forked, forked_peak = json.loads(printed(start(SEEN, environment, TORCH)))
            assert forked == plain and forked_peak == pytest.approx(peak, rel=0.12)


@linux
def test_a_forked_kernel_stays_in_our_session_where_nice_counts(start):
    with warm.forking():
        session, group = printed(start("import os; print(os.getsid(0), os.getpgrp())")).split()
    assert int(session) == os.getsid(0) and int(group) != os.getpgrp()


@linux
@pytest.mark.parametrize("victim", ["stand-in", "papermill", "kernel", None])
def test_no_forked_kernel_is_left_behind(start, tmp_path, victim):
    cell = "import os, time; os.symlink(str(os.getpid()), 'pid'); time.sleep(100)"
    with warm.forking():
        with start(cell) as execution:
            wait_for((tmp_path / "pid").is_symlink)
            kernel = psutil.Process(int(str((tmp_path / "pid").readlink())))
            assert "ipykernel_launcher" not in kernel.cmdline()
            family = {"stand-in": execution.process, "papermill": kernel.parent(), "kernel": kernel}
            if victim:
                family[victim].send_signal(signal.SIGKILL)
                assert execution.failure()
        wait_for(lambda: not kernel.is_running() or kernel.status() == "zombie", 10)


@linux
@pytest.mark.parametrize(
    ("imported", "forks"),
    [
        ("", True),
        ("raise RuntimeError", True),
        ("import os; os._exit(1)", False),
        ("import __main__; held = open(__file__); __main__.GPU_FILES = [__file__]", False),
        ("import __main__; __main__._source = dict", False),
    ],
    ids=["sound", "failed import", "crash", "GPU started", "source edited"],
)
def test_where_a_fork_would_be_unsafe_the_start_is_plain(tmp_path, monkeypatch, imported, forks):
    (tmp_path / "first.py").write_text(imported)
    (tmp_path / "then.py").write_text(
        "import gc, sys; print(input(), sys.argv[1], gc.get_freeze_count() > 999); sys.exit(7)"
    )
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path), *sys.path]))
    with warm.forking():
        words = [*warm.python("then", imports=["first"]), "b"]
        done = subprocess.run(words, input="a", capture_output=True, text=True, check=False)
    assert (done.returncode, done.stdout) == (7, f"a b {forks}\n"), done.stderr


def test_every_preload_exists():
    """The server passes over one that fails, so a misspelt one would only cost time."""
    names = {*preloads.SCREEN, *preloads.REPORT}
    code = "import pkgutil, sys\nfor name in sys.argv[1:]: found = pkgutil.resolve_name(name)\n"
    calls = "for name in sys.argv[1:]: ':' in name and pkgutil.resolve_name(name)()"
    status, told = command(sys.executable, "-c", code + calls, *sorted(names))
    assert status == 0, told


@pytest.mark.parametrize(
    ("cores", "allowed", "light_macs", "events"),
    [
        (2, "", plan.LIGHT_MACS, "+export:1 +evaluate:1 evaluate export"),
        (8, "", plan.LIGHT_MACS, "+export:4 +evaluate:4 evaluate export"),
        (8, "4", plan.LIGHT_MACS, "+export:2 +evaluate:2 evaluate export"),
        (8, "1", plan.LIGHT_MACS, "+evaluate:all evaluate +export:all export"),
        (1, "", plan.LIGHT_MACS, "+evaluate:all evaluate +export:all export"),
        (8, "", 1000, "+evaluate:all evaluate +export:all export"),
    ],
)
def test_only_a_light_study_is_exported_meanwhile(
    store, monkeypatch, cores, allowed, light_macs, events
):
    seen = []

    def started(_, name, environment=None):
        seen.append(f"+{name}:{environment['OMP_NUM_THREADS'] if environment else 'all'}")
        return nullcontext(name)

    for file in (*store.folder.glob("*/exports/*"), *store.folder.glob("*/eval/fog*")):
        file.unlink()
    monkeypatch.setattr(run, "_executing", started)
    monkeypatch.setattr(run, "_watch", lambda name, _: seen.append(name))
    monkeypatch.setattr(run, "cores", lambda: cores)
    monkeypatch.setenv("OMP_NUM_THREADS", allowed)
    monkeypatch.setattr(plan, "LIGHT_MACS", light_macs)
    run.evaluate(make_plan(TINY, [], store.folder, False, None, False))
    assert seen == events.split()


def test_handed_findings_serve_their_own_study_once(study, store, tmp_path, monkeypatch):
    with handing_over() as (environment, hand_over):
        (made,) = hand_over(study, store)
        next(store.folder.glob("*/eval/clean*.json")).unlink()  # so that reading anew must fail
        for asked, served in ((variant(tmp_path, "title: Other"), False), (study, True)):
            monkeypatch.setenv(VARIABLE, environment[VARIABLE])
            if served:
                (handed,) = read_findings(asked, store)
                assert handed.results.equals(made.results) and handed.verdict == made.verdict
            with pytest.raises(Refusal, match="lacks eval/clean"):
                read_findings(asked, store)


def test_the_cpu_keeps_its_stored_name():
    info = get_cpu_info()
    assert hardware(None).cpu.startswith(info.get("brand_raw", ""))
    assert "model" not in info or hardware(None).cpu.endswith(f"/{info['model']})")


def test_a_run_is_skipped_only_while_nothing_has_changed(tmp_path, store, monkeypatch, capsys):
    steps, page = [], tmp_path / "out/report.html"

    def report(*_):
        steps.append("report")
        page.parent.mkdir(exist_ok=True)
        page.write_text("page")
        return "the answer"

    def is_redone():
        steps.clear()
        run.run_here(
            make_plan(tmp_path / "mine.yaml", [], store.folder, False, page.parent, False), 1
        )
        return bool(steps)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CNNVIT_FORK", "0")
    monkeypatch.setattr(run, "report", report)
    monkeypatch.setattr(run, "checking_models", lambda _: nullcontext())
    monkeypatch.setattr(run, "time_models", lambda _: None)
    first = store.own(store.jobs(variant(tmp_path, ""))[0])
    assert is_redone() and not is_redone() and "the answer" in capsys.readouterr().out
    weights = variant(tmp_path, "").selection.weights.used
    (tmp_path / "notebooks").mkdir()
    for change in (
        lambda: variant(tmp_path, "title: Another"),
        lambda: variant(tmp_path, f"title: Another\nselection: {{weights: {weights}}}"),
        lambda: next(first.folder.glob("timing/*")).unlink(),
        (tmp_path / "notebooks/select.ipynb").touch,
        lambda: monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7"),
        lambda: page.write_text("edit"),
        page.unlink,
    ):
        change()
        assert is_redone() and not is_redone()
