"""Executes one notebook with papermill, in a process of its own that leaves no kernel behind."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import psutil

from cnnvit import places
from cnnvit.errors import Refusal, writing
from cnnvit.pipeline import skip_slow_grammar

UPGRADE = "Move its folder aside, and run `cnnvit init .` in the project for today's notebooks."


@dataclass(frozen=True)
class Execution:
    process: subprocess.Popen[bytes]
    output: Path

    def failure(self) -> str | None:
        """Waits for the end. None if every cell ran; else the reason."""
        assert self.process.stdout
        reason = self.process.stdout.read().decode(errors="replace").strip()
        if self.process.wait() == 0:
            return None
        return reason or f"It was stopped; see {self.output.with_suffix('.log')}."

    def check(self) -> None:
        if reason := self.failure():
            raise Refusal(reason)


@contextmanager
def executing(
    name: str, output: Path, parameters: dict[str, Any], environment: dict[str, str] | None = None
) -> Iterator[Execution]:
    """Starts notebooks/<name>.ipynb. Leaving the block stops it, and so does our own death."""
    sources = [root / "notebooks" / f"{name}.ipynb" for root in places.roots()]
    source = next(path for path in sources if path.is_file())
    with writing(output):
        output.parent.mkdir(parents=True, exist_ok=True)
        log = output.with_suffix(".log").open("wb")
    with (
        log,
        subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, source, output, json.dumps(parameters)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            env=environment,
            start_new_session=True,  # Ctrl-C reaches only the driver, which then closes the input
        ) as process,
    ):
        yield Execution(process, output)


def _leave(scratch: str, code: int) -> NoReturn:
    children = psutil.Process().children(recursive=True)
    for child in children:
        with suppress(psutil.NoSuchProcess):
            child.kill()
    psutil.wait_procs(children, timeout=10)
    shutil.rmtree(scratch, ignore_errors=True)
    os._exit(code)


def _leave_with_driver(scratch: str) -> None:
    os.read(0, 1)
    _leave(scratch, 1)


def _main(source: str, output: str, parameters: str) -> NoReturn:
    scratch = tempfile.mkdtemp(prefix="cnnvit-")
    threading.Thread(target=_leave_with_driver, args=(scratch,), daemon=True).start()
    reasons = os.fdopen(os.dup(1), "w", encoding="utf-8")
    os.dup2(2, 1)  # whatever the kernel prints belongs in the log

    skip_slow_grammar()
    import papermill
    from jupyter_client.kernelspec import KernelSpecManager
    from jupyter_client.manager import AsyncKernelManager

    kernel = AsyncKernelManager(
        # With no folder to search, `python3` can only be this interpreter.
        kernel_spec_manager=KernelSpecManager(kernel_dirs=[]),
        kernel_name="python3",
        connection_file=str(Path(scratch) / "kernel.json"),
    )
    if os.name == "posix":  # private sockets, so kernels that start together race for no port
        kernel.transport, kernel.ip = "ipc", str(Path(scratch) / "k")
    # papermill would fill in any {braces} in a path.
    paths = (path.replace("{", "{{").replace("}", "}}") for path in (source, output))
    try:
        with writing(Path(output)):
            papermill.execute_notebook(
                *paths, json.loads(parameters), progress_bar=False, start_timeout=300, km=kernel
            )
        _leave(scratch, 0)
    except papermill.PapermillExecutionError as error:
        if "'cnnvit.notebook'" in error.evalue:
            print(f"{source} is from an earlier cnnvit. {UPGRADE}", file=reasons, flush=True)
            _leave(scratch, 1)
        told = error.evalue if error.ename == "Refusal" else f"{error.ename}: {error.evalue}"
        print(told, "" if error.ename == "Refusal" else f"(see {output})", file=reasons, flush=True)
    except Refusal as error:
        print(error, file=reasons, flush=True)
    except Exception as error:
        print(f"{type(error).__name__}: {error} (see {output})", file=reasons, flush=True)
    _leave(scratch, 1)


if __name__ == "__main__":
    _main(*sys.argv[1:])
