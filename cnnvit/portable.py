"""Labels images with the exported model beside this file, or times the models beside it.

It needs only: pip install onnxruntime numpy pillow
"""

# cnnvit copies this file into each export as predict.py, so it imports nothing from cnnvit.
# Training, evaluation and timing call these same functions, so an export cannot drift from them.

import argparse
import hashlib
import json
import os
import platform
import re
import struct
import subprocess
import sys
import time
import timeit
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from io import BytesIO
from itertools import product
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, UnidentifiedImageError

Array = NDArray[Any]
Model = Callable[[Array], Any]  # (batch, 3, size, size) float32, normalised -> logits
FORMAT, MODEL, ABOUT, SCRIPT = 1, "model.onnx", "model.json", "predict.py"
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM")
# The last three cannot be read. They are listed so as to be reported, not passed over.
SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm"),
    *(".avif", ".heic", ".heif"),
)
LITTER = ("__macosx", "thumbs.db", "desktop.ini", "@eadir")
READING = 2  # of `decode`. Models of reading 1 saw no transparency, and all deep grey as 16-bit.
EXIF = b"Exif\0\0"
BITS, PHOTOMETRIC, ORIENTATION, MOST, SIGNED = 258, 262, 274, 281, 339  # TIFF's tags
UPRIGHT = {2: "FLIP_LEFT_RIGHT", 3: "ROTATE_180", 4: "FLIP_TOP_BOTTOM", 5: "TRANSPOSE"}
UPRIGHT |= {6: "ROTATE_270", 7: "TRANSVERSE", 8: "ROTATE_90"}
DEPTHS = (8, 10, 12, 14, 16, 20, 24, 32)
WIDENED = (4, 16, 64, 256, 257)  # levels this far apart are 8 bits that were made deeper
UNKNOWN = "empty, damaged, or in a format such as HEIC that needs converting to JPEG"
UNREADABLE = (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError)
TURNS = 5  # so that a slow moment on the machine falls on every model alike
SLOWED = 1.3  # times the gauge's best reading
PATIENCE = 120  # seconds at most for taking slow turns again
BATCH = 16  # for throughput
warnings.filterwarnings("ignore", module="PIL.TiffImagePlugin")  # of odd EXIF, in no named file


def decode(file: IO[bytes] | Path, reading: int = READING) -> Array:
    """(height, width, 3) uint8, as it looks. Pillow refuses an image of over 178 megapixels."""
    data = file.read_bytes() if isinstance(file, Path) else file.read()
    image, orientation = _open(data)
    if image.mode[0] == "I" and reading == 1:
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    elif image.mode[0] in "IF":  # deep grey, which Pillow would clip to white
        image = _eight_bits(image, data[:1000])
    if image.has_transparency_data and reading > 1:
        image = _flattened(image.convert("RGBA"))
    if orientation in UPRIGHT:
        image = image.transpose(Image.Transpose[UPRIGHT[orientation]])
    return np.asarray(image.convert("RGB"))


def _open(data: bytes) -> tuple[Image.Image, Any]:
    """The image and its orientation. Odd EXIF can stop Pillow, so a second try hides it."""
    try:
        image = Image.open(BytesIO(data), formats=FORMATS)
    except UnidentifiedImageError:
        if EXIF not in data:
            raise ValueError(UNKNOWN) from None
        return _open(data.replace(EXIF, b"hidden"))[0], _orientation(data.partition(EXIF)[2])
    image.load()  # which turns a TIFF upright
    with suppress(Exception):  # Pillow raises many kinds here
        return image, image.getexif()[ORIENTATION]
    return image, _orientation(image.info.get("exif", b""))


def _orientation(exif: bytes) -> int | None:
    """Read by hand, since Pillow gives up at the first damaged field."""
    with suppress(struct.error, TypeError):
        order = "<" if (exif := exif.removeprefix(EXIF))[:2] == b"II" else ">"
        (start,) = struct.unpack_from(f"{order}I", exif, 4)
        for field in range(*struct.unpack_from(f"{order}H", exif, start)):
            tag, _, _, value = struct.unpack_from(f"{order}HHIH", exif, start + 2 + 12 * field)
            if tag == ORIENTATION:
                return value
    return None


def _flattened(image: Image.Image) -> Image.Image:
    """On white, as on a page; or on black, if next to nothing of it would show on white."""
    white, black = (Image.new("RGB", image.size, ground) for ground in ("white", "black"))
    for ground in (white, black):
        ground.paste(image, mask=image)
    return black if 100 * (np.array(white) < 224).sum() < (np.array(black) > 31).sum() else white


def _eight_bits(image: Image.Image, head: bytes) -> Image.Image:
    """Scales by the depth, never by the image's own range, so that dark images stay dark."""
    tags, values = getattr(image, "tag_v2", {}), np.nan_to_num(np.array(image), posinf=0, neginf=0)
    stored = *tags.get(BITS, ()), *tags.get(SIGNED, [1])
    values = values.view(np.uint32) if stored == (32, 1) else values  # Pillow gives it a sign
    declared = [b for b in DEPTHS if tags.get(MOST) == (2**b - 1,) or stored[0] == b < 16]
    if sbit := re.search(rb"(?s)^.PNG.*?\0\0\0\x01sBIT(.)", head):
        declared = [sbit[1][0], 16]  # its values should fill 16 bits, but not all writers agree
    elif image.mode == "F" and np.abs(values).max() < 2:  # 0 to 1, give or take
        values, declared = (values * 65535).clip(-65535, 65535), [16]
    elif head[:2] in (b"P2", b"P5") and not re.search(rb"\s65535\s", head):
        declared = [16]  # Pillow has scaled it by its maxval
    levels = np.unique(values).astype(np.int64)
    top = max(levels[-1], -1 - levels[0])
    if not declared and len(levels) > 16 and (step := np.gcd.reduce(levels)) in WIDENED:
        top = max(top, (255 if levels[0] >= 0 else 127) * step)
    span = 2 ** next((bits for bits in (*declared, *DEPTHS) if top < 2**bits), 32)
    low = 0
    if stored == (16, 2) or levels[0] < -span / 16:  # signed, so 0 is mid-grey
        low, span = (-(2**15), span) if 2**14 <= top < 2**15 else (-span, 2 * span)
    grey = ((values.astype(float) - low) * 256 / span).clip(0, 255).astype(np.uint8)
    scaled = Image.fromarray(255 - grey if tags.get(PHOTOMETRIC) == 0 else grey)
    if "transparency" in image.info:
        scaled.putalpha(Image.fromarray(values != image.info["transparency"]))
    return scaled


def resize(pixels: Array, size: int) -> Array:
    """Bicubic, straight to size x size."""
    if pixels.shape[:2] == (size, size):
        return pixels
    return np.asarray(Image.fromarray(pixels).resize((size, size), Image.Resampling.BICUBIC))


def normalised(images: Array, mean: Sequence[float], std: Sequence[float]) -> Array:
    """(batch, size, size, 3) uint8 -> a model's input."""
    pixels = (images.astype("f") / 255 - np.array(mean, "f")) / np.array(std, "f")
    return np.ascontiguousarray(pixels.transpose(0, 3, 1, 2))


def is_litter(parts: Sequence[str]) -> bool:
    return any(part.startswith(".") or part.lower() in LITTER for part in parts)


def open_model(file: Path | bytes, threads: int = 0) -> Model:
    """With 0 threads, ONNX Runtime chooses."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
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
    for path in paths:
        inside = [
            Path(place, name)
            for place, _, names in os.walk(path, followlinks=True)
            for name in names
            if name.lower().endswith(SUFFIXES)
            and not is_litter(Path(place, name).relative_to(path).parts)
        ]
        yield from sorted(inside) or [path]


def predict(folder: Path, paths: Sequence[Path], as_json: bool) -> int:
    """Prints the labels, and returns the exit status: 1 if a file could not be read."""
    about, rows, status = read_export(folder), [], 0
    model, steps = open_model(folder / MODEL), about["preprocessing"]
    width = max(map(len, ["label", *about["classes"]]))
    if not as_json:
        print(f"{'label':{width}}  confidence  path")
    for path in _images(paths):
        try:
            if path.is_dir():
                raise ValueError("there is no image in this folder")
            pixels = resize(decode(path, steps.get("reading", 1)), steps["image_size"])
        except UNREADABLE as error:
            print(f"{path}: {getattr(error, 'strerror', None) or error}", file=sys.stderr)
            status = 1
            continue
        # One at a time: under dynamic int8, an image's logits depend on the rest of its batch.
        (logits,) = model(normalised(pixels[None], steps["mean"], steps["std"])).astype(float)
        label = about["classes"][logits.argmax()]
        confidence = 1 / np.exp((logits - logits.max()) / about["temperature"]).sum()
        rows.append({"path": str(path), "label": label, "confidence": round(float(confidence), 6)})
        if not as_json:
            print(f"{label:{width}}  {confidence:10.3f}  {path}")
    if as_json:
        print(json.dumps(rows, indent=1))
    return status


def _milliseconds(model: Model, images: Array, warmups: int, count: int) -> list[float]:
    taken = []
    for _ in range(warmups + count):
        started = time.perf_counter()
        model(images)
        taken.append(round((time.perf_counter() - started) * 1e3, 5))
    return taken[warmups:]


def _gauge() -> float:
    """How long a fixed piece of work takes now. A neighbour on the same core can double it."""
    return float(np.median(timeit.repeat(lambda: sum(range(10_000)), number=1, repeat=5)))


class _Turn(NamedTuple):
    gauges: list[float]  # before, between and after the two kinds of sample
    single: list[float]
    batched: list[float]


def take_turns(
    openers: Sequence[Callable[[], Model]], size: int, warmups: int, repeats: int
) -> list[dict[str, Any]]:
    """Each model's batch-1 times and its throughput. Only one is open at a time.

    A turn during which the machine was slow is taken again. The gauge alone decides that, never
    the model's own times, so a model that is erratic in itself stays so.
    """
    batch = np.random.default_rng(0).standard_normal((BATCH, 3, size, size), "f")

    def take(turn: int, place: int) -> _Turn:
        model, before = openers[place](), _gauge()
        single = _milliseconds(model, batch[:1], warmups, len(range(turn, repeats, TURNS)))
        between, batched = _gauge(), _milliseconds(model, batch, 1, 1)
        return _Turn([before, between, _gauge()], single, batched)

    started = time.perf_counter()
    turns = {key: take(*key) for key in product(range(TURNS), range(len(openers)))}
    deadline = time.perf_counter() + min(4 * (time.perf_counter() - started), PATIENCE)
    while time.perf_counter() < deadline:
        calm = SLOWED * min(min(turn.gauges) for turn in turns.values())
        key = next((key for key, turn in turns.items() if max(turn.gauges) > calm), None)
        if key is None:
            break
        if _gauge() <= calm:
            turns[key] = min(turns[key], take(*key), key=lambda turn: max(turn.gauges))

    def summary(own: list[_Turn]) -> dict[str, Any]:
        rate = 1e3 * BATCH / float(np.median([turn.batched for turn in own]))
        samples = [ms for turn in own for ms in turn.single]
        return {"samples_ms": samples, "images_per_second": round(rate, 1)}

    return [summary([turns[t, place] for t in range(TURNS)]) for place in range(len(openers))]


def own_peak_mib() -> float | None:
    """Linux's getrusage would count the parent's memory too. Windows has neither."""
    with suppress(OSError):
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 2**10
    with suppress(ImportError):
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    return None


def memory_mib(file: Path, size: int, threads: int) -> float | None:
    """The peak of a new process that opens the model and labels one image."""
    words = [sys.executable, "-P", __file__, "--memory", str(file), str(size), str(threads)]
    return json.loads(subprocess.check_output(words))


def _machine_name() -> str:
    with suppress(OSError):
        text = Path("/proc/cpuinfo").read_text()
        if names := re.findall(r"^(?:model name|Model)\s*: (.+)$", text, re.MULTILINE):
            return names[-1]  # a Raspberry Pi names its board last
    return platform.processor() or platform.machine()


def time_exports(folder: Path, name: str | None) -> dict[str, Any]:
    import onnxruntime

    folders = sorted(file.parent for file in folder.glob(f"*/{ABOUT}")) or [folder]
    abouts = [read_export(each) for each in folders]
    size, settings = abouts[0]["preprocessing"]["image_size"], abouts[0]["timing"]
    files, threads = [each / MODEL for each in folders], settings["threads"]
    print(f"Timing each model in {TURNS} turns. Keep this machine idle.", flush=True)
    openers = [partial(open_model, file, threads) for file in files]
    timings = take_turns(openers, size, settings["warmups"], settings["repeats"])
    for about, file, timing in zip(abouts, files, timings, strict=True):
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
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("images", nargs="*", type=Path, help="files, or folders of them")
    parser.add_argument("--json", action="store_true", help="print the labels as JSON")
    parser.add_argument("--time", type=Path, metavar="FILE", help="write timings to this JSON file")
    parser.add_argument("--name", help="what the report calls this machine; default: its CPU")
    parser.add_argument("--memory", nargs=3, help=argparse.SUPPRESS)
    options, folder = parser.parse_args(), Path(__file__).resolve().parent
    if options.memory:
        file, size, threads = options.memory
        open_model(Path(file), int(threads))(np.zeros((1, 3, int(size), int(size)), "f"))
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
    sys.exit(main())
