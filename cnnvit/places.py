"""Where things live: the project, its runs and reports, the cache, and what cnnvit ships."""

import os
from pathlib import Path

from platformdirs import user_cache_path

PACKAGE = Path(__file__).resolve().parent
# A wheel packs notebooks, studies and records inside the package; a checkout has them beside it.
SHIPPED = PACKAGE / "shipped" if (PACKAGE / "shipped").is_dir() else PACKAGE.parent


def project() -> Path:
    """The nearest folder from here upwards that has notebooks/train.ipynb, or else this one."""
    here = Path.cwd()
    return next((p for p in (here, *here.parents) if (p / "notebooks/train.ipynb").is_file()), here)


def in_project(path: str | Path) -> Path:
    """JupyterLab starts in notebooks/ and papermill anywhere, so paths start at the project.

    What exists only in the working folder, as after %%writefile, is found there.
    """
    there, here = (folder / Path(path).expanduser() for folder in (project(), Path.cwd()))
    return here if here.exists() and not there.exists() else there


def tidy(path: Path) -> Path:
    """One spelling for each path, however it was reached. A link keeps its own name."""
    return path.resolve() if path.name == ".." else path.absolute().parent.resolve() / path.name


def code_folders() -> list[Path]:
    """Where a user's modules are found without being installed, as a notebook's kernel would."""
    return list(dict.fromkeys([project(), Path.cwd()]))


def cache() -> Path:
    moved = os.environ.get("CNNVIT_CACHE")
    return project() / Path(moved).expanduser() if moved else user_cache_path("cnnvit")


def runs(path: str | Path | None = None) -> Path:
    return project() / Path(path or os.environ.get("CNNVIT_RUNS") or "runs").expanduser()


def local_report(study: str) -> Path:
    return project() / "reports" / "local" / study


def published_report(study: str) -> Path:
    return project() / "reports" / study


def roots() -> list[Path]:
    """Where notebooks, studies and published reports are looked for: the project's come first."""
    return list(dict.fromkeys([project(), SHIPPED]))
