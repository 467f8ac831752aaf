"""Labels images with the exported model beside this file, or times the models beside it.

It needs only: pip install onnxruntime numpy pillow
HEIC photos also need pillow-heif, whose wheels are under the GPL.
"""

# This file is an export's predict.py. There, each of cnnvit's modules that it imports is written
# out in full, so an export needs no cnnvit and cannot drift from how it was trained and timed.

import hashlib
import json
import os
import platform
import re
import sys
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from cnnvit.data.pixels import SUFFIXES, UNREADABLE, is_litter, normalised, picture, resize
from cnnvit.stopwatch import TURNS, Model, own_peak_mib, take_turns

# ONNX Runtime sends usage data to Microsoft unless this is set before it is first imported.
# cnnvit does the same as it loads, but an export runs without cnnvit.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

FORMAT = 1
MODEL, ABOUT, SCRIPT = "model.onnx", "model.json", "predict.py"
READERS = min(8, os.cpu_count() or 1)  # each may hold a whole photo


def open_model(file: Path | bytes, threads: int = 0, spin: bool = True) -> Model:
    """With 0 threads, ONNX Runtime chooses. Without `spin`, idle ones leave their cores."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    if not spin:
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])
    return lambda images: session.run(None, {"images": images})[0]


def read_export(folder: Path) -> dict[str, Any]:
    if not (folder / ABOUT).is_file():
        raise SystemExit(f"{folder} has no {ABOUT}. Use the folder of one exported model.")
    try:
        about = json.loads((folder / ABOUT).read_bytes())
        if about["format"] > FORMAT:
            raise SystemExit(f"{folder} comes from a newer cnnvit. Use the {SCRIPT} in it.")
        if hashlib.sha256((folder / MODEL).read_bytes()).hexdigest() == about["sha256"]:
            return about
        problem = f"{MODEL} is not the file that {ABOUT} describes"
    except (OSError, ValueError, KeyError, TypeError) as error:
        problem = str(error)
    raise SystemExit(f"{folder} is damaged ({problem}). Copy or export it again.")


def _images(paths: Sequence[Path]) -> Iterator[Path]:
    """Each file, and the images in each folder. A folder without any is yielded itself."""
    for path in paths:
        inside = []
        for folder, _, names in os.walk(path, followlinks=True):
            for name in names:
                file = Path(folder, name)
                if name.lower().endswith(SUFFIXES) and not is_litter(file.relative_to(path).parts):
                    inside.append(file)
        yield from sorted(inside) or [path]


def _pixels(path: Path, steps: dict[str, Any]) -> Any:
    if path.is_dir():
        raise ValueError("there is no image in this folder")
    image = picture(path, steps.get("reading", 1), steps.get("depth"))
    return resize(image, steps["image_size"])


def _classify(model: Model, about: dict[str, Any], pixels: Any) -> tuple[str, float]:
    """One image at a time: under dynamic int8, an image's logits depend on its batch."""
    steps = about["preprocessing"]
    (logits,) = model(normalised(pixels[None], steps["mean"], steps["std"])).astype(float)
    best = logits.argmax()
    log_odds = logits / about["temperature"] + about.get("log_prior", 0)
    confidence = np.exp(log_odds[best] - np.logaddexp.reduce(log_odds))
    return about["classes"][best], float(confidence)


def predict(folder: Path, paths: Sequence[Path], as_json: bool) -> int:
    """Prints the labels, and returns the exit status: 1 if a file could not be read."""
    about = read_export(folder)
    steps = about["preprocessing"]

    model = open_model(folder / MODEL, spin=False)

    # Images are decoded a few ahead of the model.
    readers = ThreadPoolExecutor(READERS)
    readings = ((path, readers.submit(_pixels, path, steps)) for path in _images(paths))
    ahead = deque(islice(readings, 4 * READERS))

    width = max(map(len, ["label", *about["classes"]]))
    if not as_json:
        print(f"{'label':{width}}  confidence  path")
    rows = []
    status = 0
    while ahead:
        path, reading = ahead.popleft()
        ahead.extend(islice(readings, 1))
        try:
            pixels = reading.result()
        except UNREADABLE as error:
            print(f"{path}: {getattr(error, 'strerror', None) or error}", file=sys.stderr)
            status = 1
            continue
        label, confidence = _classify(model, about, pixels)
        rows.append({"path": str(path), "label": label, "confidence": round(confidence, 6)})
        if not as_json:
            print(f"{label:{width}}  {confidence:10.3f}  {path}")
    if as_json:
        print(json.dumps(rows, indent=1))
    return status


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
    abouts = [read_export(each) for each in folders]
    files = [each / MODEL for each in folders]
    sizes = [about["preprocessing"]["image_size"] for about in abouts]
    settings = abouts[0]["timing"]
    threads = settings["threads"]
    print(f"Timing each model in {TURNS} turns. Keep this machine idle.", flush=True)
    openers = [partial(open_model, file, threads) for file in files]
    timings = take_turns(openers, sizes, settings["warmups"], settings["repeats"])
    for about, file, size, timing in zip(abouts, files, sizes, timings, strict=True):
        timing |= {key: about[key] for key in ("run", "runtime", "sha256")}
        timing["memory_mib"] = memory_mib(file, size, threads)
        print(f"{np.median(timing['samples_ms']):10.3f} ms  {file.parent.name}")
    return {
        "format": FORMAT,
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
    parser.add_argument("--json", action="store_true", help="print the labels as JSON")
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
        return predict(folder, options.images, options.json)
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
