"""Which notebooks make a study's report, and how their tables and figures are had without a kernel.

A cell's tags say what it shows, as in `table:accuracy` and `figure:score`. A name may go on from
there, as in `score-tier1`.
"""

import ast
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from cnnvit import places
from cnnvit.errors import Refusal
from cnnvit.study.datasets import NAMES, PUBLISHED, DataName
from cnnvit.study.schema import Study

HIDDEN = "not-in-report"
SKIPPED = {HIDDEN, "load"}  # the last makes `report`, which is given instead
COMPARING = ("aggregate", "robustness", "select")


def shipped_notebooks(study: Study, datasets: Sequence[DataName]) -> list[str]:
    """In the order of the page."""
    if study.candidates:
        return ["photos"]
    pretrained = {bool(entry.weights) for entry in study.models.values()}
    wanted = {
        "overview": len(datasets) > 1,
        "aggregate": True,
        "photos": any(each.name not in NAMES and each.digest not in PUBLISHED for each in datasets),
        "tiers": len(study.tiers) > 1,
        "pretraining": pretrained == {True, False},
        "reproduction": study.published or study.baseline or study.appendix,
        "search": study.search,
        "robustness": True,
        "select": True,
    }
    return [name for name, is_wanted in wanted.items() if is_wanted]


def notebook_path(name: str) -> Path:
    """A bare name is a shipped notebook's, never that of a project's copy."""
    return Path(name) if name.endswith(".ipynb") else places.SHIPPED / f"notebooks/{name}.ipynb"


def file_stem(name: str, dataset: str) -> str:
    """Of a table, a figure or a notebook, which may be about one of several data sets."""
    return name + re.sub(r"[^\w-]+", "-", f"-{dataset}") if dataset else name


def _code_cells(name: str) -> list[tuple[set[str], str]]:
    try:
        cells = json.loads(notebook_path(name).read_bytes())["cells"]
    except (OSError, ValueError, KeyError) as error:
        raise Refusal(f"notebooks: cannot read {notebook_path(name)}: {error}") from None
    code = [cell for cell in cells if cell["cell_type"] == "code"]
    return [(set(cell["metadata"].get("tags", ())), "".join(cell["source"])) for cell in code]


_shipped_cells = cache(_code_cells)


def parameters_of(name: str) -> set[str]:
    """A notebook that has `dataset` is about one data set, and is executed for each."""
    sources = [source for tags, source in _code_cells(name) if "parameters" in tags]
    nodes = ast.walk(ast.parse("\n".join(sources)))
    return {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}


def _names(tags: set[str], kind: str, wanted: str | None) -> bool:
    named = [tag.partition(":")[2] for tag in tags if tag.startswith(f"{kind}:")]
    return any(wanted is None or f"{wanted}-".startswith(f"{name}-") for name in named)


def may_show(notebook: str, kind: str, name: str | None) -> bool:
    return any(_names(tags, kind, name) for tags, _ in _shipped_cells(notebook))


def _keep_quiet(*_: object) -> None:
    """What a cell prints is for the notebook's reader."""


@dataclass(frozen=True)
class Shown:
    kind: str  # "table" or "figure"
    name: str
    dataset: str  # empty unless it is about one of several
    thing: Any


@dataclass
class Replay:
    """One shipped notebook, run in this process. What it shows is gathered in `shown`."""

    notebook: str
    shown: list[Shown] = field(default_factory=list)
    _drawing: list[tuple[set[str], str, dict[str, Any]]] = field(default_factory=list)

    def run(self, report: object) -> None:
        """Cells that draw are put aside, each with the names as they stood."""
        names: dict[str, Any] = {"report": report, "print": _keep_quiet}
        self._execute("import cnnvit", names)
        for tags, source in _shipped_cells(self.notebook):
            if _names(tags, "figure", None):
                self._drawing.append((tags, source, dict(names)))
            elif not tags & SKIPPED:
                self._execute(source, names)

    def figures(self, name: str | None) -> Iterator[Shown]:
        """New ones each time, from the cells that may draw this one."""
        for tags, source, names in self._drawing:
            if _names(tags, "figure", name):
                before = len(self.shown)
                self._execute(source, dict(names))
                drawn, self.shown[before:] = self.shown[before:], []
                yield from drawn

    def _execute(self, source: str, names: dict[str, Any]) -> None:
        exec(compile(source, f"<a cell of {self.notebook}.ipynb>", "exec"), names)
