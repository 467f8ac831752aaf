"""Checks what a public function is called with, and what papermill gave a notebook."""

import ast
import inspect
import reprlib
from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec, TypeVar

from pydantic import ConfigDict, ValidationError, create_model

from cnnvit.errors import Refusal, nearest
from cnnvit.interrupts import whole_imports
from cnnvit.study.recipe import Recipe

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
INJECTED_HEADER = "# Parameters\n"
LENIENT = ConfigDict(arbitrary_types_allowed=True, coerce_numbers_to_str=True, defer_build=True)


def checked(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Coerces each argument to its annotation, so that `11`, `"11"` and `11.0` name the same run.

    A wrong one is refused with the example from the function's docstring.
    """
    signature, name = inspect.signature(function), function.__name__
    fields: dict[str, Any] = {
        key: (each.annotation, None)
        for key, each in signature.parameters.items()
        if each.annotation is not each.empty and each.kind is not each.VAR_KEYWORD
    }
    types = create_model(name, __config__=LENIENT, **fields)
    lines = (function.__doc__ or "").splitlines()
    example = "".join(f"\n    {line.strip()[4:]}" for line in lines if ">>> " in line)

    def refusal(problem: str) -> Refusal:
        return Refusal(f"{name}: {problem}{' For example:' * bool(example)}{example}")

    @wraps(function)
    def call(*args: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        try:
            bound = signature.bind(*args, **keywords)
        except TypeError as error:
            for key in sorted(keywords.keys() - signature.parameters.keys()):
                if repr(key) in str(error) and key in Recipe.model_fields:
                    hint = f"load_study(STUDY, recipe={{{key!r}: ...}})"
                    raise refusal(f"{key} belongs to the recipe. Change it with {hint}.") from None
                if repr(key) in str(error):
                    raise refusal(f"there is no argument {key!r}. {nearest(key, fields)}") from None
            raise refusal(f"{error}.") from None
        given = {key: value for key, value in bound.arguments.items() if key in fields}
        try:
            coerced = types.model_validate(given)
        except ValidationError as error:
            first = error.errors()[0]
            key, told = str(first["loc"][0]), first["msg"].removeprefix("Value error, ")
            if isinstance(kind := fields[key][0], type) and kind.__module__ != "builtins":
                found = given[key]
                found = "the class itself" if isinstance(found, type) else type(found).__name__
                if first["type"] != "value_error" and len(first["loc"]) == 1:
                    raise refusal(f"{key} must be a {kind.__name__}, not {found}.") from None
            raise refusal(f"{key} cannot be {reprlib.repr(given[key])}: {told}.") from None
        bound.arguments.update({key: getattr(coerced, key) for key in given})
        with whole_imports():
            return function(*bound.args, **bound.kwargs)

    return call


def check_parameters() -> None:
    """Stops a notebook to which papermill gave a parameter that it lacks, such as `-p sead 29`.

    papermill itself only warns. Call this in the cell after the parameters.

    >>> cnnvit.check_parameters()
    """
    from IPython.core.getipython import get_ipython

    cells = shell.user_ns["In"] if (shell := get_ipython()) else []
    if len(cells) > 2 and cells[-2].startswith(INJECTED_HEADER):
        declared, injected = map(_assigned, cells[-3:-1])
        for name in (name for name in injected if name not in declared):
            raise Refusal(f"This notebook has no parameter {name!r}. {nearest(name, declared)}")


def _assigned(cell: str) -> list[str]:
    names = (node for node in ast.walk(ast.parse(cell)) if isinstance(node, ast.Name))
    return [node.id for node in names if isinstance(node.ctx, ast.Store)]
