"""nbval on every notebook. After a deliberate change, run tests/refresh_notebooks.py."""

import os
import re
import shutil
import sys

import nbformat
import pytest
from helpers import ROOT, command
from refresh_notebooks import LIVE, REPLAYED, leave_work, twin

import cnnvit
from cnnvit.records.run import WEIGHTS
from cnnvit.records.store import Store
from cnnvit.study.load import load_study
from cnnvit.study.stages import core_stages


def nbval(path, runs):
    start = "import pytest; exit(pytest.main())"
    plugins = ["-p", "nbval.plugin", "-p", "no:cacheprovider", "--noconftest"]
    words = [sys.executable, "-c", start, *plugins, "--nbval", "--nbval-current-env", "-q", path]
    environment = {**os.environ, "CNNVIT_RUNS": str(runs), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    return command(*words, env=environment, cwd=ROOT)


def test_every_notebook_is_checked_and_portable():
    paths = sorted(ROOT.glob("notebooks/*.ipynb"))
    assert [path.stem for path in paths] == sorted(REPLAYED + LIVE)
    for path in paths:
        notebook = nbformat.read(path, 4)
        assert notebook.metadata.kernelspec.name == "python3"
        code = [cell for cell in notebook.cells if cell.cell_type == "code"]
        sources = "\n".join(cell.source for cell in code)
        assert not re.search(r"(from|import) cnnvit\b[. ]|\._[a-z]", sources)
        assert set(re.findall(r"\bcnnvit\.(\w+)", sources)) <= set(cnnvit.__all__)
        if path.stem != "tour":
            assert (
                code[0].metadata.tags == ["parameters"] and "check_parameters()" in code[1].source
            )
            assert all(line.count("=") == 1 for line in code[0].source.splitlines())
        if path.stem in LIVE:
            notebook = nbformat.read(ROOT / "tests/twins" / path.name, 4)
            assert [c.source for c in notebook.cells] == [c.source for c in twin(path.stem).cells]
        # nbval would compare nothing in a cell without one.
        assert all(c.execution_count for c in notebook.cells if c.cell_type == "code")


@pytest.mark.parametrize("name", REPLAYED)
def test_replayed_outputs(name, tmp_path, monkeypatch):
    monkeypatch.setenv("CNNVIT_CACHE", str(tmp_path / "cache"))
    code, told = nbval(ROOT / f"notebooks/{name}.ipynb", tmp_path / "runs")
    assert code == 0, told


@pytest.mark.parametrize("name", LIVE)
def test_live_outputs(name, study, store):
    leave_work(name, store, study)
    code, told = nbval(ROOT / f"tests/twins/{name}.ipynb", store.folder)
    assert code == 0, told


def test_one_altered_digit_in_a_notebook_fails(tmp_path):
    text = (ROOT / "notebooks/budget.ipynb").read_text("utf-8")
    (tmp_path / "altered.ipynb").write_text(text.replace("959452", "959453"), "utf-8")
    code, told = nbval(tmp_path / "altered.ipynb", tmp_path / "runs")
    assert code == 1 and re.search(r"\b1 failed", told), told


def test_one_altered_prediction_in_a_record_fails(tmp_path):
    """The record is sealed again, so that only nbval can notice."""
    study, store = load_study("paper"), Store(tmp_path / "runs")
    job, noise = store.jobs(study)[0], core_stages(study)[1]
    shutil.copytree(store.published(job).folder, store.own(job).folder)
    weights = store.own(job).completion().checksums[WEIGHTS]
    table, _ = store.own(job).read_stage(noise, weights)
    table.loc[((table["split"] == "test") & (table["rank"] == 2)).idxmax(), "rank"] = 1
    store.own(job).write_stage(noise, table, weights)
    code, told = nbval(ROOT / "notebooks/aggregate.ipynb", store.folder)
    assert code == 1 and "Cell outputs differ" in told, told
