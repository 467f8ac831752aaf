"""Executes one notebook with papermill, in a process of its own that leaves no kernel behind."""

import gc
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
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NoReturn

import psutil

from cnnvit import places
from cnnvit.errors import Refusal, writing
from cnnvit.pipeline import skip_slow_grammar, warm

UPGRADE = "Move its folder aside, and run `cnnvit init .` in the project for today's notebooks."
KERNEL_OPTIONS = [
    # Colab's system-wide IPython configuration names a kernel and extensions that a venv lacks.
    "--IPKernelApp.kernel_class=ipykernel.ipkernel.IPythonKernel",
    "--IPKernelApp.reraise_ipython_extension_failures=False",
]
BRIEFER = ("gallery", "robustness", "select", "essay")  # they yield to aggregate, to end with it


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
            [*warm.python(__name__), source, output, json.dumps(parameters)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            env=environment,
            process_group=0,  # Ctrl-C reaches only the driver, which then closes the input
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


def _leave_with_driver(driver: int, scratch: str) -> None:
    os.read(driver, 1)
    _leave(scratch, 1)


def _be_kernel(connection_file: str, parent: int, trains: bool) -> NoReturn:
    """In a fork. What the libraries would have found out as they loaded, they are told."""
    from ipykernel.kernelapp import IPKernelApp
    from threadpoolctl import threadpool_limits

    if (torch := sys.modules.get("torch")) and trains:
        warm.count_libraries()
    if (threads := os.environ.get("OMP_NUM_THREADS", "")).isdigit() and int(threads):
        threadpool_limits(int(threads))
        if torch:
            torch.set_num_threads(int(threads))
    if not trains:
        gc.set_threshold(50_000)  # drawing and tracing make many small objects
    if pandas := sys.modules.get("pandas"):
        pandas.set_option("display.max_columns", 20)  # its default outside a terminal
    sys.path.append("")  # a kernel finds modules in its working folder
    own = [f"--IPKernelApp.parent_handle={parent}", "--HistoryManager.hist_file=:memory:"]
    IPKernelApp.launch_instance(["-f", connection_file, *own, *KERNEL_OPTIONS])
    os._exit(0)


def _main(source: str, output: str, parameters: str) -> NoReturn:
    scratch, is_warm = tempfile.mkdtemp(prefix="cnnvit-"), "papermill" in sys.modules
    driver, reasons = os.dup(0), os.fdopen(os.dup(1), "w", encoding="utf-8")
    # On Windows, NumPy never finishes loading while a thread waits on the standard input.
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)  # whatever the kernel prints belongs in the log

    trains = Path(source).stem == "train"  # people watch that one, and it records its peak memory
    if Path(source).stem in BRIEFER and os.name == "posix":
        os.nice(3)
    skip_slow_grammar()
    import papermill
    from jupyter_client.kernelspec import KernelSpecManager
    from jupyter_client.manager import AsyncKernelManager
    from jupyter_client.provisioning.local_provisioner import LocalProvisioner

    kernel = AsyncKernelManager(
        # With no folder to search, `python3` can only be this interpreter.
        kernel_spec_manager=KernelSpecManager(kernel_dirs=[]),
        kernel_name="python3",
        connection_file=str(Path(scratch) / "kernel.json"),
    )
    if os.name == "posix":  # private sockets, so kernels that start together race for no port
        kernel.transport, kernel.ip = "ipc", str(Path(scratch) / "k")
    if is_warm:
        kernel.write_connection_file()
        parent = os.getpid()
        if not (child := os.fork()):
            os.close(driver)
            reasons.close()
            _be_kernel(kernel.connection_file, parent, trains)
        ended = partial(os.waitid, os.P_PID, child, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        kernel.provisioner = LocalProvisioner(parent=kernel)
        kernel.provisioner.process = SimpleNamespace(poll=ended)  # type: ignore[assignment]
    threading.Thread(target=_leave_with_driver, args=(driver, scratch), daemon=True).start()
    # papermill would fill in any {braces} in a path.
    paths = (path.replace("{", "{{").replace("}", "}}") for path in (source, output))
    try:
        with writing(Path(output)):
            papermill.execute_notebook(
                *paths,
                json.loads(parameters),
                progress_bar=False,
                request_save_on_cell_execute=trains,
                start_timeout=300,
                km=kernel,
                extra_arguments=list(KERNEL_OPTIONS),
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
