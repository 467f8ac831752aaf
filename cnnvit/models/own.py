"""Imports a user's model, and the files beside it, the same way under every command."""

import sys
import sysconfig
from contextlib import suppress
from importlib import import_module, invalidate_caches, util
from importlib.machinery import ModuleSpec
from inspect import getattr_static
from pathlib import Path
from types import ModuleType

from cnnvit import places
from cnnvit.errors import Refusal

# These are never imported anew. In a checkout, cnnvit itself lies in the project's folder.
_ALREADY_IMPORTED = frozenset(sys.modules)
_folders: list[Path] = []  # where the latest model's imports are found
_sources: dict[str, bytes | None] = {}  # of the modules from there, as they were imported


def import_own(origin: str) -> ModuleType:
    """`origin` is a file, such as nets.py, or a module, such as package.module."""
    file = places.in_project(origin) if origin.endswith(".py") else None
    folders = places.code_folders()
    if file:
        if not file.is_file():
            raise Refusal(f"There is no model file {file}.")
        folders.insert(0, file.resolve().parent)
    if folders != _folders or _read_sources() != _sources:
        _forget_modules()
        _search_in(folders)
    invalidate_caches()
    # Cached bytecode would hide an edit that keeps a file's length and falls in the same second.
    as_it_was, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    try:
        return _import_file(file) if file else import_module(origin)
    except ModuleNotFoundError as error:
        raise Refusal(
            f"{origin} needs {error.name}, which is not installed, and is neither beside it nor "
            "in the project's folder."
        ) from None
    except Exception as error:
        raise Refusal(f"{origin} cannot be imported: {type(error).__name__}: {error}") from error
    finally:
        sys.dont_write_bytecode = as_it_was
        _sources.clear()
        _sources.update(_read_sources())


def _import_file(file: Path) -> ModuleType:
    spec = util.spec_from_file_location(f"cnnvit_own_{file.stem}", file)
    assert spec and spec.loader
    module = util.module_from_spec(spec)
    sys.modules[spec.name] = module
    spec.loader.exec_module(module)
    return module


def _search_in(folders: list[Path]) -> None:
    """They stay on the path, since a model may import more while it is built or run.

    The standard library comes first, or a user's profile.py would break PyTorch's own imports.
    """
    standard = sysconfig.get_path("stdlib")
    if _folders:
        for entry in (standard, *map(str, _folders)):
            with suppress(ValueError):
                sys.path.remove(entry)
    sys.path[:0] = [standard, *map(str, folders)]
    _folders[:] = folders


def _own_modules() -> dict[str, ModuleSpec]:
    """The imported modules and packages that lie directly in the folders, and their submodules."""
    # Reading an attribute would make a lazily imported module load.
    specs = {name: getattr_static(m, "__spec__", None) for name, m in sys.modules.copy().items()}
    packages = set()
    for name, spec in specs.items():
        if spec and "." not in name and name not in _ALREADY_IMPORTED:
            locations = spec.submodule_search_locations or [spec.origin]
            if any(place and Path(place).parent in _folders for place in locations):
                packages.add(name)
    return {name: spec for name, spec in specs.items() if spec and name.split(".")[0] in packages}


def _read_sources() -> dict[str, bytes | None]:
    sources = {}
    for name, spec in _own_modules().items():
        file = Path(spec.origin or "")
        sources[name] = file.read_bytes() if file.is_file() else None
    return sources


def _forget_modules() -> None:
    for name, spec in _own_modules().items():
        del sys.modules[name]
        if spec.cached:
            with suppress(OSError):
                Path(spec.cached).unlink()
