"""Executes notebooks with papermill, in kernels that are reused because imports take seconds."""

import logging
import pickle
import queue
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import psutil
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import KernelManager

from cnnvit import places
from cnnvit.errors import Refusal, writing

# What the notebooks import. A kernel can start on these before it is given any.
TORCH = ("cnnvit.api.studies",)
REPORT = ("cnnvit.report.report", "matplotlib.pyplot")
OPTIONS = [
    # Colab's system-wide IPython configuration names a kernel and extensions that a venv lacks.
    "--IPKernelApp.kernel_class=ipykernel.ipkernel.IPythonKernel",
    "--IPKernelApp.reraise_ipython_extension_failures=False",
    "--HistoryManager.hist_file=:memory:",
]
MEMORY_ADVICE = "If memory ran out, lower --jobs, or else the recipe's batch_size or image_size."
STOPPED = f"Its kernel was stopped. {MEMORY_ADVICE}"
START_SECONDS = 300

# Each failure is raised as a Refusal, so papermill need not print it as well.
logging.getLogger("papermill").addHandler(logging.NullHandler())


def shipped(name: str) -> Path:
    """Never a project's copy, in which someone may have tried cells of their own."""
    return places.SHIPPED / "notebooks" / f"{name}.ipynb"


class _Manager(KernelManager):
    """papermill leaves its client open on a kernel that it is given, so this keeps hold of it."""

    last_client: Any = None

    def client(self, **keywords: Any) -> Any:
        self.last_client = super().client(**keywords)
        return self.last_client

    def close_client(self) -> None:
        if self.last_client:
            self.last_client.stop_channels()
            self.last_client = None


class Kernel:
    """A kernel of this interpreter. It does what it is given in order, and ends when we do."""

    def __init__(self, imports: Sequence[str] = ()) -> None:
        self._folder = Path(tempfile.mkdtemp(prefix="cnnvit-"))
        self._worker = ThreadPoolExecutor(1)
        self._is_closed = False
        self._worker.submit(self._start, imports).result()

    def execute(
        self, source: Path, output: Path, parameters: dict[str, Any], threads: int
    ) -> Future[None]:
        """Executes a notebook in an empty namespace. If a cell fails, the result is a Refusal."""
        return self._worker.submit(self._execute, source, output, parameters, threads)

    def call(self, function: str, *arguments: object) -> Future[Any]:
        """Calls `module:name` in the kernel, which lets the command do without torch."""
        return self._worker.submit(self._call, function, *arguments)

    def close(self) -> None:
        self._is_closed = True
        self._worker.shutdown(wait=False, cancel_futures=True)
        self._kill()
        self._worker.shutdown()
        self._manager.cleanup_resources()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _start(self, imports: Sequence[str]) -> None:
        self._manager = _Manager(
            # With no folder to search, `python3` can only be this interpreter.
            kernel_spec_manager=KernelSpecManager(kernel_dirs=[]),
            kernel_name="python3",
            client_class="jupyter_client.asynchronous.AsyncKernelClient",
            connection_file=str(self._folder / "kernel.json"),
        )
        if sys.platform != "win32":  # private sockets, so that kernels race for no port
            self._manager.transport = "ipc"
            self._manager.ip = str(self._folder / "k")
        early = [f"--IPKernelApp.exec_lines=import {module}" for module in imports]
        self._manager.start_kernel(
            extra_arguments=[*OPTIONS, *early], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )
        self._process = psutil.Process(self._manager.provisioner.pid)  # type: ignore[union-attr]

    def _kill(self) -> None:
        with suppress(psutil.NoSuchProcess):
            family = [self._process, *self._process.children(recursive=True)]
            for process in family:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            self._process.wait()

    def _call(self, function: str, *arguments: object) -> Any:
        if not self._manager.is_alive() and not self._is_closed:
            self._manager.cleanup_resources()
            self._start(())
        file = self._folder / "call"
        file.write_bytes(pickle.dumps((function, arguments)))
        client = self._manager.blocking_client()
        client.start_channels(iopub=False, stdin=False, hb=False, control=False)
        try:
            code = f"from cnnvit.pipeline.in_kernel import answer; answer({str(file)!r})"
            client.execute(code, silent=True, allow_stdin=False)
            reply = self._reply(client)
        finally:
            client.stop_channels()
        if reply["status"] != "ok":
            raise _failure(reply["ename"], reply["evalue"])
        return pickle.loads(file.read_bytes())

    def _reply(self, client: Any) -> dict[str, Any]:
        while self._manager.is_alive():
            with suppress(queue.Empty):
                return client.get_shell_msg(timeout=0.2)["content"]
        raise Refusal(STOPPED)

    def _execute(
        self, source: Path, output: Path, parameters: dict[str, Any], threads: int
    ) -> None:
        import papermill  # only now, so that this loads while the kernel does
        from nbclient.exceptions import DeadKernelError

        self._call("cnnvit.pipeline.in_kernel:start_afresh", threads)
        # papermill would fill in any {braces} in a path.
        paths = [str(path).replace("{", "{{").replace("}", "}}") for path in (source, output)]
        try:
            with writing(output):
                output.parent.mkdir(parents=True, exist_ok=True)
                papermill.execute_notebook(
                    *paths,
                    parameters,
                    kernel_name="python3",
                    language="python",
                    km=self._manager,
                    progress_bar=False,
                    request_save_on_cell_execute=source.stem == "train",  # people watch that one
                    start_timeout=START_SECONDS,
                )
        except papermill.PapermillExecutionError as error:
            raise _failure(error.ename, error.evalue, output) from None
        except DeadKernelError:
            raise Refusal(STOPPED) from None
        finally:
            self._manager.close_client()


def _failure(kind: str, message: str, notebook: Path | None = None) -> Refusal:
    if kind in ("Refusal", "Outdated"):
        return Refusal(message)
    text = f"{kind}: {message}"
    if notebook:
        text += f" (see {notebook})"
    if kind in ("MemoryError", "OutOfMemoryError"):
        text += f"\n{MEMORY_ADVICE}"
    return Refusal(text)


class Kernels:
    """The kernels of one command. Each starts when it is first asked for."""

    def __init__(self) -> None:
        self._started: list[Kernel] = []

    def first(self, count: int, imports: Sequence[str] = ()) -> list[Kernel]:
        """`count` kernels. Those that are new start on `imports` at once."""
        while len(self._started) < count:
            self._started.append(Kernel(imports))
        return self._started[:count]

    @property
    def main(self) -> Kernel:
        """The one for the steps that do not run side by side."""
        return self.first(1, TORCH)[0]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        while self._started:
            self._started.pop().close()
