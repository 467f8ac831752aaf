"""What the command has a kernel do between notebooks."""

import os
import pickle
import sys
from pathlib import Path
from pkgutil import resolve_name

from IPython.core.getipython import get_ipython
from threadpoolctl import threadpool_limits


def answer(file: str) -> None:
    """Makes the call that is pickled in `file`, and leaves its result there."""
    function, arguments = pickle.loads(Path(file).read_bytes())
    result = resolve_name(function)(*arguments)
    Path(file).write_bytes(pickle.dumps(result))


def start_afresh(threads: int) -> None:
    """Forgets the last notebook's names, and gives the next one its share of the cores."""
    shell = get_ipython()
    assert shell
    shell.reset()
    os.environ.update(OMP_NUM_THREADS=str(threads), MKL_NUM_THREADS=str(threads))
    threadpool_limits(threads)
    if "torch" in sys.modules:
        sys.modules["torch"].set_num_threads(threads)
