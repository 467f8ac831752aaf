"""Starts Python processes as forks of one that has done their imports, which take seconds.

`python` gives the command of a stand-in, which hands its streams and environment to a fork and
ends with the fork's status. Where a fork would be unsafe, it becomes the plain command instead.
"""

# The stand-in runs this file without site-packages, so it imports only the standard library.
import gc
import json
import os
import runpy
import select
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NoReturn

GPU_FILES = ("/dev/nvidia-uvm", "/dev/kfd", "/dev/dxg")  # open once CUDA, ROCm or WSL's has begun
SERVER = "CNNVIT_FORKED_FROM"  # in a fork's environment, the process that did the imports
_address: ContextVar[str] = ContextVar("address", default="")


@contextmanager
def forking() -> Iterator[None]:
    """Inside, `python` forks. macOS's libraries do not survive a fork, and Windows has none."""
    if sys.platform != "linux" or _address.get() or os.environ.get("CNNVIT_FORK") == "0":
        yield
        return
    with tempfile.TemporaryDirectory(prefix="cnnvit-") as private:
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(address := f"{private}/s")
            listener.listen()
            server = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(listener.fileno())],
                stdin=subprocess.PIPE,  # it closes when we die
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[listener.fileno()],
                process_group=0,  # Linux would share the cores out to a new session, `nice` or not
            )
        with server:
            before = _address.set(address)
            try:
                yield
            finally:
                _address.reset(before)
                server.kill()


def preload(modules: Sequence[str]) -> None:
    """Returns at once. Every later fork has these modules, and has made each `module:call`."""
    if address := _address.get():
        with suppress(OSError), socket.socket(socket.AF_UNIX) as server:
            server.connect(address)
            server.sendall(b"." + json.dumps(modules).encode() + b"\n")


def python(module: str, imports: Sequence[str] = ()) -> list[str]:
    """A command that does what `python -P -m module` does. Killing it kills all that it started."""
    preload(imports)
    address = _address.get()
    return [sys.executable, *(["-IS", __file__, address] if address else ["-P", "-m"]), module]


def count_libraries() -> None:
    """In a fork, reads the libraries' pages that the imports read, which no fork inherits.

    Its peak memory would otherwise be hundreds of MiB below that of the same work started plainly.
    """
    import ctypes

    import numpy as np

    size = os.sysconf("SC_PAGE_SIZE")
    with suppress(OSError), Path(f"/proc/{os.environ[SERVER]}/pagemap").open("rb", 0) as server:
        for line in Path("/proc/self/maps").read_bytes().splitlines():
            if b".so" in line and (fields := line.split())[1].startswith(b"r"):
                start, end = (int(address, 16) // size for address in fields[0].split(b"-"))
                entries = os.pread(server.fileno(), 8 * (end - start), 8 * start)
                # An entry's top bit says that the page is in memory.
                pages: Any = (ctypes.c_char * size * (end - start)).from_address(start * size)
                np.frombuffer(pages, np.uint8)[::size][np.frombuffer(entries, np.int64) < 0]


def _stand_in(address: str, *words: str) -> NoReturn:
    with suppress(OSError), socket.socket(socket.AF_UNIX) as server:
        server.connect(address)
        socket.send_fds(server, [b"."], [0, 1, 2])
        server.sendall(json.dumps([words, str(Path.cwd()), dict(os.environ)]).encode() + b"\n")
        if server.recv(1):
            os._exit((server.recv(1) or b"\1")[0])
    os.execv(sys.executable, [sys.executable, "-P", "-m", *words])


def _source() -> dict[Path, int]:
    return {file: file.stat().st_mtime_ns for file in Path(__file__).parents[1].rglob("*.py")}


def _serve(listener: socket.socket) -> tuple[socket.socket, list[int], Any]:
    """Returns only in a fork, with what was asked of it. Once it ends, starts are plain."""
    from pkgutil import resolve_name

    from cnnvit.pipeline import skip_slow_grammar

    skip_slow_grammar()
    source, os.environ[SERVER] = _source(), str(os.getpid())
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # some imports ask whether there is a GPU
    os.environ.setdefault("MPLBACKEND", "module://matplotlib_inline.backend_inline")  # a kernel's
    gc.disable()
    while 0 not in select.select([0, listener.fileno()], [], [])[0]:
        with suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
        client, _ = listener.accept()
        with client, client.makefile("rb") as lines:
            streams, asked = socket.recv_fds(client, 1, 3)[1], json.loads(lines.readline())
            if not streams:
                for name in asked:
                    with suppress(Exception):  # whoever needs it will say why
                        found = resolve_name(name if ":" in name else f"{name}:")
                        if callable(found):
                            found()
                continue
            # No fork can use a GPU that was started here, and a run records the source on disk.
            opened = {os.path.realpath(file) for file in Path("/proc/self/fd").iterdir()}
            if opened.intersection(GPU_FILES) or _source() != source:
                break
            sys.stdout.flush()
            gc.freeze()  # or each fork's collector would copy every page
            if not os.fork():
                listener.close()
                return client.dup(), streams, asked
        for stream in streams:
            os.close(stream)
    shutil.rmtree(Path(listener.getsockname()).parent, ignore_errors=True)
    os._exit(0)


def _run(client: socket.socket, streams: list[int], asked: Any) -> None:
    """One more fork does the work, so that this one can tell its end, however it comes."""

    def end_all() -> None:
        with suppress(OSError):
            client.recv(1)  # the stand-in has ended
        os.killpg(0, signal.SIGKILL)

    os.setpgid(0, 0)
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    client.sendall(b".")
    if worker := os.fork():
        threading.Thread(target=end_all).start()
        client.sendall(bytes([os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1]) % 256]))
        return
    client.close()
    sys.argv[:], folder, environment = asked
    os.chdir(folder)
    environment[SERVER] = os.environ[SERVER]
    os.environ.clear()
    os.environ.update(environment)
    gc.enable()
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    if sys.argv[2:]:
        _stand_in(*sys.argv[1:])
    _run(*_serve(socket.socket(fileno=int(sys.argv[1]))))
