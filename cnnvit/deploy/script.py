"""Labels images with the exported model beside this file, or times the models beside it.

In a program of your own: from predict import Classifier

It needs only: pip install onnxruntime numpy pillow
HEIC photos also need pillow-heif, whose wheels are under the GPL.
"""

# This file is an export's predict.py. There, each of cnnvit's modules that it imports is written
# out in full, so an export needs no cnnvit and cannot drift from how it was trained and timed.

import json
import os
import platform
import re
import sys
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from cnnvit.deploy.classifier import ABOUT, MODEL, open_session, read_export
from cnnvit.deploy.labelling import predict
from cnnvit.stopwatch import TURNS, Model, own_peak_mib, take_turns

TIMINGS_FORMAT = 1


def open_model(file: Path | bytes, threads: int = 0, spin: bool = True) -> Model:
    session = open_session(file, threads, spin)
    return lambda images: session.run(None, {"images": images})[0]


def memory_mib(file: Path, size: int, threads: int) -> float | None:
    """The peak of a new process that opens the model and labels one image."""
    import subprocess

    words = [sys.executable, "-P", __file__, "--memory", str(file), str(size), str(threads)]
    return json.loads(subprocess.check_output(words))


def _machine_name() -> str:
    with suppress(OSError):
        text = Path("/proc/cpuinfo").read_text()
        names = re.findall(r"^(?:model name|Model)\s*: (.+)$", text, re.MULTILINE)
        if names:
            return names[-1]  # a Raspberry Pi names its board last
    return platform.processor() or platform.machine()


def time_exports(folder: Path, name: str | None) -> dict[str, Any]:
    import onnxruntime

    folders = sorted(file.parent for file in folder.glob(f"*/{ABOUT}")) or [folder]
    try:
        abouts = [read_export(each) for each in folders]
    except (OSError, ValueError) as error:
        raise SystemExit(str(error)) from None
    files = [each / MODEL for each in folders]
    sizes = [about["preprocessing"]["image_size"] for about in abouts]
    settings = abouts[0]["timing"]
    threads = settings["threads"]
    print(f"Timing each model in {TURNS} turns. Keep this machine idle.", flush=True)
    openers = [partial(open_model, file, threads) for file in files]
    timings = take_turns(openers, sizes, settings["warmups"], settings["repeats"])
    for about, file, size, timing in zip(abouts, files, sizes, timings, strict=True):
        timing |= {"run": about["run"], "runtime": about["runtime"]}
        timing["sha256"] = about.get("recorded_sha256", about["sha256"])
        timing["memory_mib"] = memory_mib(file, size, threads)
        print(f"{np.median(timing['samples_ms']):10.3f} ms  {file.parent.name}")
    return {
        "format": TIMINGS_FORMAT,
        "hardware": {"cpu": name or _machine_name(), "cores": os.cpu_count() or 1},
        "versions": {"python": platform.python_version(), "onnxruntime": onnxruntime.__version__},
        "measured": datetime.now(UTC).isoformat(timespec="milliseconds"),
        "settings": settings,
        "timings": timings,
    }


def main() -> int:
    import argparse

    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("images", nargs="*", type=Path, help="files, or folders of them")
    parser.add_argument("--json", action="store_true", help="print the answers as JSON")
    parser.add_argument("--csv", action="store_true", help="print a table, the doubtful ones first")
    parser.add_argument("--heatmaps", type=Path, metavar="DIR", help="draw the evidence there")
    parser.add_argument("--time", type=Path, metavar="FILE", help="write timings to this JSON file")
    parser.add_argument("--name", help="what the report calls this machine; default: its CPU")
    parser.add_argument("--memory", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_intermixed_args()
    folder = Path(__file__).resolve().parent
    if options.memory:
        file, size, threads = options.memory
        model = open_model(Path(file), int(threads))
        model(np.zeros((1, 3, int(size), int(size)), np.float32))
        print(json.dumps(own_peak_mib()))
    elif bool(options.time) == bool(options.images):
        parser.error("give either images or --time FILE")
    elif options.images:
        return predict(folder, options.images, options.json, options.csv, options.heatmaps)
    elif options.time.suffix != ".json" or options.time.name == ABOUT:
        parser.error("--time takes the JSON file to write, such as timings.json")
    elif not os.access(options.time.absolute().parent, os.W_OK):
        parser.error(f"cannot write in {options.time.absolute().parent}")
    else:
        options.time.write_text(json.dumps(time_exports(folder, options.name)))
        print(f"Take {options.time} back, and run: cnnvit report STUDY --timings FILE")
    return 0


if __name__ == "__main__":
    with suppress(BrokenPipeError):  # as when `head` has seen enough
        sys.exit(main())
    os._exit(1)
