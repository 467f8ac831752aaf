"""The `cnnvit` program: how it starts and ends. `commands` has what it can be asked."""

import atexit
import gc
import io
import os
import signal
import sys
from pathlib import Path

from cnnvit.errors import Refusal

INTERRUPTED = 130  # the exit status that Typer gives after Ctrl-C


def _obey(arguments: list[str] | None) -> int:
    """Typer takes longer to load than a photo to label, so a plain `predict` goes without it."""
    command, *words = (sys.argv[1:] if arguments is None else arguments) or [""]
    paths = [Path(word) for word in words if word != "--json"]
    if command == "predict" and paths[1:] and all(map(os.path.exists, paths)):
        from cnnvit.deploy.labelling import predict

        return predict(paths[0], paths[1:], "--json" in words)
    from typer.main import get_command

    from cnnvit.commands import app

    return get_command(app).main(arguments, "cnnvit")


def main(arguments: list[str] | None = None) -> int:
    gc.set_threshold(50_000)  # the collector would go through every import again and again
    atexit.register(gc.freeze)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # stop as tidily as on Ctrl-C
    if isinstance(sys.stdout, io.TextIOWrapper):  # a log's encoding may lack σ, or a class's name
        sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)
    try:
        status = _obey(arguments)
    except BrokenPipeError:  # as when `head` has seen enough
        return 1
    except (Refusal, OSError) as error:
        print(f"cnnvit: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        status = INTERRUPTED
    except SystemExit as end:  # Typer's way to end, even when all went well
        if not isinstance(end.code, int):  # a message from the script that exports carry
            raise
        status = end.code
    if status == INTERRUPTED:
        print("cnnvit: stopped. The same command goes on from here.", file=sys.stderr)
    return status


if __name__ == "__main__":
    sys.exit(main())
