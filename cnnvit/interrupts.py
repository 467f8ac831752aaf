"""An interrupt waits until a package has finished loading.

PyTorch cannot be imported again once its import was cut short, so Stop would break a kernel.
"""

import signal
import site
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

RETRY_SECONDS = 0.1


@contextmanager
def whole_imports() -> Iterator[None]:
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    retries: list[threading.Timer] = []

    def on_interrupt(number: int, frame: FrameType | None) -> None:
        if retries:
            retries.pop().cancel()
        if not _is_loading_a_package(frame):
            raise KeyboardInterrupt
        retries.append(threading.Timer(RETRY_SECONDS, signal.raise_signal, [number]))
        retries[0].start()

    signal.signal(signal.SIGINT, on_interrupt)
    try:
        yield
    finally:
        for retry in retries:
            retry.cancel()
        signal.signal(signal.SIGINT, signal.default_int_handler)
    if retries:
        raise KeyboardInterrupt


def _is_loading_a_package(frame: FrameType | None) -> bool:
    """An installed one. A user's own file may run for ever, and must stay interruptible."""
    installed = (*site.getsitepackages(), site.getusersitepackages())
    return any(
        each.f_code.co_name == "<module>"
        and each.f_globals.get("__name__") != "__main__"
        and each.f_code.co_filename.startswith(installed)
        for each, _ in traceback.walk_stack(frame)
    )
