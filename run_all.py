"""Sets a checkout up if needed, on any system, and then runs a study or the tests.

python run_all.py                  the whole demo study
python run_all.py STUDY [flags]    cnnvit run STUDY [flags]
python run_all.py test             lint, types, pytest and nbval
"""

import os
import shutil
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

ROOT = Path(__file__).resolve().parent
BUILDS = "https://download.pytorch.org/whl"
PATIENCE_SECONDS = 3
TEST_MODULES = (
    "pytest nbval xdist hatchling hypothesis selenium submitit timm ruff mypy importlinter"
)


def has(python: str, *modules: str) -> bool:
    find = "import importlib.util as u, sys; sys.exit(not all(map(u.find_spec, sys.argv[1:])))"
    # -P keeps the working folder off the path, or a checkout would pass for an installation.
    return Path(python).exists() and subprocess.call([python, "-P", "-c", find, *modules]) == 0


def torch_build() -> str:
    """The default build has CUDA on Linux alone. A cluster's GPUs are not on its login node."""
    asked = os.environ.get("CNNVIT_TORCH")
    if asked:
        return asked
    has_gpu = shutil.which("nvidia-smi")
    if sys.platform == "linux" and not (has_gpu or shutil.which("sbatch")):
        return "cpu"
    return "cu130" if sys.platform == "win32" and has_gpu else "default"


def answers(url: str) -> bool:
    """It asks in a thread, because no timeout covers the look-up of a host's name."""
    from urllib.request import Request, urlopen

    answered = threading.Event()

    def ask() -> None:
        request = Request(url, headers={"User-Agent": "cnnvit"})
        with suppress(OSError), urlopen(request, timeout=PATIENCE_SECONDS):
            answered.set()

    asking = threading.Thread(target=ask, daemon=True)
    asking.start()
    asking.join(PATIENCE_SECONDS)
    return answered.is_set()


def install(python: str, target: str) -> None:
    print("Installing cnnvit. PyTorch is large, so this takes a few minutes.", file=sys.stderr)
    pip = [python, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
    build = torch_build()
    if build != "default" and not has(python, "torch"):
        index = f"{BUILDS}/{build}"
        # What these two need comes with the rest, as PyTorch's index has only old copies of it.
        own = [*pip, "--no-deps", "--index-url", index, "torch", "torchvision"]
        if not answers(f"{index}/torch/") or subprocess.call(own):
            print(f"{index} gave no PyTorch, so the default build is used.", file=sys.stderr)
    subprocess.check_call([*pip, "--editable", target])


def set_up(testing: bool) -> str:
    """The Python to use: this one if it has cnnvit, or else that of .venv."""
    python = sys.executable
    installed = has(python, "cnnvit")
    if not installed:
        python = str(ROOT / ".venv" / ("Scripts/python.exe" if os.name == "nt" else "bin/python"))
    needed = ["cnnvit", *TEST_MODULES.split()] if testing else ["cnnvit"]
    if (installed and not testing) or has(python, *needed):
        return python
    if not installed and not has(python, "pip"):
        subprocess.check_call([sys.executable, "-m", "venv", ROOT / ".venv"])
    install(python, f"{ROOT}[test]" if testing else str(ROOT))
    return python


def become(*words: str) -> int:
    """Windows has no true exec. Its Ctrl-C reaches the child too, which must be left to tidy up."""
    if os.name != "nt":
        os.execv(words[0], words)
    child = subprocess.Popen(words)
    while child.returncode is None:
        with suppress(KeyboardInterrupt):
            child.wait()
    return child.returncode


def main(words: list[str]) -> int:
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("cnnvit needs Python 3.11 or later.")
    testing = words[:1] == ["test"]
    python = set_up(testing)
    if not testing:
        study = [] if words and not words[0].startswith("-") else ["demo"]
        return become(python, "-P", "-m", "cnnvit.cli", "run", *study, *words)
    os.chdir(ROOT)
    for check in (
        ["-m", "ruff", "check", "."],
        ["-m", "ruff", "format", "--check", "."],
        *(
            ["-m", "mypy", "--platform", system, "--cache-dir", f".mypy_cache/{system}"]
            for system in ("linux", "darwin", "win32")
        ),
        ["-c", "from importlinter.cli import lint_imports_command as lint; lint()"],
    ):
        subprocess.check_call([python, *check])
    workers = ["-n", "auto", "--maxprocesses", "4", "--dist", "worksteal"]
    return become(python, "-m", "pytest", *workers, *words[1:])


if __name__ == "__main__":
    try:
        sys.exit(main(sys.argv[1:]))
    except subprocess.CalledProcessError as failure:  # the command has said why
        sys.exit(failure.returncode)
    except KeyboardInterrupt:
        sys.exit(130)
