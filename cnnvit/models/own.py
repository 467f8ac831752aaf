"""Imports a user's model, and the files beside it, the same way under every command."""

import sys
from collections.abc import Sequence
from importlib import import_module, invalidate_caches, util
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType

from cnnvit import places
from cnnvit.errors import Refusal


class _FromSource(SourceFileLoader):
    """A cached .pyc misses an edit that keeps a file's length and falls in the same second."""

    def get_code(self, fullname: str) -> CodeType:
        _FINDER.sources[Path(self.path)] = source = Path(self.path).read_bytes()
        return self.source_to_code(source, self.path)


class _Finder(MetaPathFinder):
    """It stays in place after the import, as a model may import more while it is built or run."""

    def __init__(self) -> None:
        self.folders: list[Path] = []
        self.modules: set[str] = set()
        self.sources: dict[Path, bytes] = {}

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name in sys.stdlib_module_names or (path and name.partition(".")[0] not in self.modules):
            return None
        spec = PathFinder.find_spec(name, path or [*map(str, self.folders), *sys.path])
        if spec is None:
            return None
        place = Path(next(iter(spec.submodule_search_locations or [spec.origin or ""])))
        if not path and place.parent not in self.folders:
            return None
        self.modules.add(name)
        if isinstance(spec.loader, SourceFileLoader):
            spec.loader = _FromSource(name, spec.loader.path)
        return spec

    def look_in(self, folders: list[Path]) -> None:
        """Forgets what it imported if that has been edited, or was for a model somewhere else."""
        edited = any(not f.is_file() or f.read_bytes() != text for f, text in self.sources.items())
        if edited or folders != self.folders:
            for name in self.modules:
                sys.modules.pop(name, None)
            self.folders, self.modules, self.sources = folders, set(), {}
        if self not in sys.meta_path:
            sys.meta_path.insert(sys.meta_path.index(PathFinder), self)
        invalidate_caches()


_FINDER = _Finder()


def import_own(origin: str) -> ModuleType:
    """`origin` is a file, such as nets.py, or a module, such as package.module."""
    path = places.in_project(origin) if origin.endswith(".py") else None
    if path and not path.is_file():
        raise Refusal(f"There is no model file {path}.")
    _FINDER.look_in([*([path.resolve().parent] if path else []), *places.code_folders()])
    try:
        if not path:
            return import_module(origin)
        name = f"cnnvit_own_{path.stem}"
        spec = util.spec_from_file_location(name, path, loader=_FromSource(name, str(path)))
        assert spec and spec.loader
        sys.modules[name] = module = util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module
    except ModuleNotFoundError as error:
        raise Refusal(
            f"{origin} needs {error.name}, which is not installed, and is neither beside it nor "
            "in the project's folder."
        ) from None
    except Exception as error:
        raise Refusal(f"{origin} cannot be imported: {type(error).__name__}: {error}") from error
