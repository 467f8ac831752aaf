"""Checks a notebook's parameters. papermill only warns of a misspelt one, and goes on."""

import ast
import re
from pathlib import Path
from typing import Annotated, Any

from IPython.core.getipython import get_ipython
from pydantic import BeforeValidator, ValidationError

from cnnvit import places
from cnnvit.errors import Refusal, nearest
from cnnvit.records.store import Store
from cnnvit.study.load import explain, load_study
from cnnvit.study.schema import Study
from cnnvit.study.values import Count, Epochs, Frozen, Seed, Text

INJECTED_HEADER = "# Parameters\n"


def _words(value: Any) -> Any:
    """From a list, or from text such as "width depth" or "[width, depth]"."""
    return re.findall(r"\w+", value) if isinstance(value, str) else value or ()


class Parameters(Frozen):
    """Coerced by type, so that `11`, `"11"` and `11.0` name the same run."""

    study: Text
    arch: Text = "cnn"
    seed: Seed = 11
    trial: Count | None = None
    data: str | None = None
    epochs: Epochs | None = None
    device: Text = "auto"
    runs: str | None = None
    out: str | None = None
    again: bool = False
    free: Annotated[tuple[Text, ...], BeforeValidator(_words)] = ()

    @property
    def store(self) -> Store:
        return Store(places.runs(self.runs))

    def load(self) -> Study:
        study = load_study(self.study)
        recipe = study.recipe.model_copy(update={"epochs": self.epochs or study.recipe.epochs})
        return study.model_copy(update={"recipe": recipe})


def read_parameters(**declared: Any) -> Parameters:
    for name in _injected():
        if name not in declared:
            raise Refusal(f"This notebook has no parameter {name!r}. {nearest(name, declared)}")
    given = {key: str(v) if isinstance(v, Path) else v for key, v in declared.items()}
    try:
        return Parameters.model_validate(given)
    except ValidationError as error:
        raise Refusal(explain(error, "Parameter ", Parameters)) from None


def _injected() -> list[str]:
    """The names that papermill's cell set, if that is the cell before this one."""
    shell = get_ipython()
    cells = shell.user_ns["In"][-2:-1] if shell else []
    return [
        node.id
        for cell in cells
        if cell.startswith(INJECTED_HEADER)
        for node in ast.walk(ast.parse(cell))
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)
    ]
