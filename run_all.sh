#!/usr/bin/env bash
# ./run_all.sh                  set up if needed, then the whole demo study
# ./run_all.sh STUDY [flags]    set up if needed, then: cnnvit run STUDY [flags]
# ./run_all.sh test             set up if needed, then lint, types, pytest and nbval
set -euo pipefail
root="$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)"

# -P keeps the working folder off the path, so that a checkout does not pass for an installation.
has() { "$1" -P -c "import importlib.util as u, sys; sys.exit(not all(map(u.find_spec, sys.argv[1:])))" "${@:2}" 2>/dev/null; }

needed=(cnnvit)
target="$root"
if [[ "${1:-}" == test ]]; then
  needed+=(pytest nbval xdist hatchling hypothesis selenium submitit timm ruff mypy importlinter)
  target="${root}[test]"
fi

python="$(command -v python || command -v python3 || true)"
if ! has "$python" cnnvit; then
  python="$root/.venv/bin/python"
  if ! has "$python" pip; then
    for candidate in python3 python python3.{11,12,13,14}; do
      if "$candidate" -c "import sys; sys.exit(sys.version_info < (3, 11))" 2>/dev/null; then
        "$candidate" -m venv "$root/.venv"
        break
      fi
    done
    [[ -x "$python" ]] || { echo "cnnvit needs Python 3.11 or later on the PATH." >&2; exit 1; }
  fi
fi
if ! has "$python" "${needed[@]}"; then
  echo "Installing cnnvit and what it needs. PyTorch is large, so this takes a few minutes." >&2
  "$python" -m pip install --quiet --disable-pip-version-check --editable "$target"
fi

if [[ "${1:-}" != test ]]; then
  [[ $# -gt 0 && "$1" != -* ]] || set -- demo "$@"
  exec "$python" -P -m cnnvit.cli run "$@"
fi
cd "$root"
"$python" -m ruff check .
"$python" -m ruff format --check .
"$python" -m mypy
"$python" -c "from importlinter.cli import lint_imports_command as lint; lint()"
exec "$python" -m pytest -n auto --maxprocesses 4 --dist worksteal "${@:2}"
