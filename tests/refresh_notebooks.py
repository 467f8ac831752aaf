"""Rewrites the outputs that nbval checks: python tests/refresh_notebooks.py [NAME...]

Notebooks that replay published records keep their outputs in notebooks/. Those that need trained
weights have a twin in tests/twins/, which runs the tiny study.
"""

import os
import shutil
import sys
import tempfile
from pathlib import Path

import nbformat
from helpers import ROOT, TINY, complete_study
from nbclient import NotebookClient

REPLAYED = (
    "budget",
    "aggregate",
    "robustness",
    "gallery",
    "select",
    "explore",
    "essay",
    "reproduction",
    "photos",
    "overview",
    "pretraining",
    "tiers",
    "search",
    "tour",
    "data",
)
LIVE = ("train", "evaluate", "export", "latency", "screen")


def twin(name):
    notebook = nbformat.read(ROOT / f"notebooks/{name}.ipynb", 4)
    tagged = [cell.metadata.get("tags") == ["parameters"] for cell in notebook.cells]
    source = f'# Parameters\nstudy = "tests/{"screen" if name == "screen" else "tiny"}.yaml"'
    injected = nbformat.v4.new_code_cell(source, id="injected")
    notebook.cells.insert(tagged.index(True) + 1, injected)
    return notebook


def leave_work(name, store, study):
    """Takes from a finished study whatever this notebook makes."""
    run = store.own(store.jobs(study)[0])
    made = {"train": "", "evaluate": "eval", "export": "exports", "latency": "timing"}
    if name in made:
        shutil.rmtree(run / made[name])


def refresh(name, scratch):
    from cnnvit.records.store import Store
    from cnnvit.study.load import load_study

    os.environ.update(CNNVIT_RUNS=str(scratch / "runs"), CNNVIT_CACHE=str(scratch / "cache"))
    if name in LIVE[:-1]:
        study = load_study(TINY)
        leave_work(name, complete_study(study, Store(scratch / "runs")), study)
    path = ROOT / ("tests/twins" if name in LIVE else "notebooks") / f"{name}.ipynb"
    notebook = twin(name) if name in LIVE else nbformat.read(path, 4)
    here = {"metadata": {"path": path.parent}}
    NotebookClient(notebook, record_timing=False, coalesce_streams=True, resources=here).execute()
    notebook.metadata = {
        "kernelspec": notebook.metadata.kernelspec,
        "language_info": {"name": "python"},
    }
    for cell in notebook.cells:
        # The tour is read as a page too, so it keeps what differs between machines.
        if "nbval-ignore-output" in cell.metadata.get("tags", ()) and name != "tour":
            cell.outputs = []
    nbformat.write(notebook, path)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for name in sys.argv[1:] or (*REPLAYED, *LIVE):
            refresh(name, Path(folder))
