#!/usr/bin/env bash
# ./run_all.sh                  set up if needed, then the whole demo study
# ./run_all.sh STUDY [flags]    set up if needed, then: cnnvit run STUDY [flags]
# ./run_all.sh test             set up if needed, then lint, types, pytest and nbval
set -euo pipefail
root="$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)"

for python in python python3 python3.{11,12,13,14} "$root/.venv/bin/python"; do
  if "$python" -S -c "import sys; sys.exit(sys.version_info < (3, 11))" 2>/dev/null; then
    exec "$python" "$root/run_all.py" "$@"
  fi
done
echo "cnnvit needs Python 3.11 or later on the PATH." >&2
exit 1
