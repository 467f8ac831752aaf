"""Labels images with the exported model beside this file, or times the models beside it.

It needs only: pip install onnxruntime numpy pillow   (and for HEIC photos, pillow-heif)
"""

# This file is an export's predict.py. There, each of cnnvit's modules that it imports is written
# out in full, so an export needs no cnnvit and cannot drift from how it was trained and timed.
# Other imports wait until they are needed, since they take longer than labelling one photo.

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

"""An image file -> pixels -> a model's input. Training and every export share this code.

NumPy is imported where it is used, so that `predict` can decode a photo while it loads.
"""

import re
import struct
import warnings
from collections.abc import Sequence
from contextlib import suppress
from io import BytesIO
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, TypeAlias

from PIL import Image, UnidentifiedImageError

if TYPE_CHECKING:
    from numpy.typing import NDArray

Array: TypeAlias = "NDArray[Any]"
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF")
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
UNKNOWN = "empty, damaged, or in a format that needs converting to JPEG"
HEIC = re.compile(rb"(?s).{4}ftyp(?!avi)(?!mif1.{4,24}avif)")
UNREADABLE = (
    OSError,
    ValueError,
    SyntaxError,
    EOFError,
    RuntimeError,
    Image.DecompressionBombError,
)
warnings.filterwarnings("ignore", module="PIL.TiffImagePlugin")  # of odd EXIF, in no named file
Image.preinit()


def decode(file: IO[bytes] | Path, reading: int = READING) -> Array:
    """(height, width, 3) uint8."""
    import numpy as np

    return np.asarray(picture(file, reading))


def picture(file: IO[bytes] | Path, reading: int = READING) -> Image.Image:
    """In RGB, as it looks. Pillow refuses an image of over 178 megapixels."""
    data = file.read_bytes() if isinstance(file, Path) else file.read()
    image, orientation = _open(data)
    if image.mode[0] in "IF":  # deep grey, which Pillow would clip to white
        image = _eight_bits(image, data[:1000], reading)
    if image.has_transparency_data and reading > 1:
        image = _flattened(image.convert("RGBA"))
    if orientation in UPRIGHT:
        image = image.transpose(Image.Transpose[UPRIGHT[orientation]])
    return image if image.mode == "RGB" else image.convert("RGB")


def _open(data: bytes) -> tuple[Image.Image, Any]:
    """The image and its orientation. Odd EXIF can stop Pillow, so a second try hides it."""
    if HEIC.match(data):
        try:
            from pillow_heif import open_heif
        except ImportError:  # beside an export
            raise ValueError("HEIC needs: pip install pillow-heif") from None
        return open_heif(BytesIO(data)).to_pillow(), None  # which is upright already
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
    import numpy as np

    white, black = (Image.new("RGB", image.size, ground) for ground in ("white", "black"))
    for ground in (white, black):
        ground.paste(image, mask=image)
    return black if 100 * (np.array(white) < 224).sum() < (np.array(black) > 31).sum() else white


def _eight_bits(image: Image.Image, head: bytes, reading: int) -> Image.Image:
    """Scales by the depth, never by the image's own range, so that dark images stay dark."""
    import numpy as np

    if image.mode[0] == "I" and reading == 1:
        return Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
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


def resize(pixels: "Array | Image.Image", size: int) -> Array:
    """Bicubic, straight to size x size."""
    if not isinstance(pixels, Image.Image) and pixels.shape[:2] == (size, size):
        return pixels
    image = pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)
    image = image.resize((size, size), Image.Resampling.BICUBIC)
    import numpy as np

    return np.asarray(image)


def normalised(images: Array, mean: Sequence[float], std: Sequence[float]) -> Array:
    """(batch, size, size, 3) uint8 -> a model's input."""
    import numpy as np

    pixels = (images.astype("f") / 255 - np.array(mean, "f")) / np.array(std, "f")
    return np.ascontiguousarray(pixels.transpose(0, 3, 1, 2))


def is_litter(parts: Sequence[str]) -> bool:
    return any(part.startswith(".") or part.lower() in LITTER for part in parts)


"""Times models in turns, and reads peak memory. A study and every export share this code."""

import time
import timeit
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

Model = Callable[[Any], Any]  # (batch, 3, size, size) float32, normalised -> logits
TURNS = 5  # so that a slow moment on the machine falls on every model alike
SLOWED = 1.3  # times the gauge's best reading
PATIENCE = 120  # seconds at most for taking slow turns again
BATCH = 16  # for throughput


def _milliseconds(model: Model, images: Any, warmups: int, count: int) -> list[float]:
    taken = []
    for _ in range(warmups + count):
        started = time.perf_counter()
        model(images)
        taken.append(round((time.perf_counter() - started) * 1e3, 5))
    return taken[warmups:]


def _gauge() -> float:
    """How long a fixed piece of work takes now. A neighbour on the same core can double it."""
    return sorted(timeit.repeat(lambda: sum(range(10_000)), number=1, repeat=5))[2]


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
    import numpy as np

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



FORMAT, MODEL, ABOUT, SCRIPT = 1, "model.onnx", "model.json", "predict.py"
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
    for path in paths:
        inside = [
            Path(place, name)
            for place, _, names in os.walk(path, followlinks=True)
            for name in names
            if name.lower().endswith(SUFFIXES)
            and not is_litter(Path(place, name).relative_to(path).parts)
        ]
        yield from sorted(inside) or [path]


def _pixels(path: Path, steps: dict[str, Any]) -> Any:
    if path.is_dir():
        raise ValueError("there is no image in this folder")
    return resize(picture(path, steps.get("reading", 1)), steps["image_size"])


def predict(folder: Path, paths: Sequence[Path], as_json: bool) -> int:
    """Prints the labels, and returns the exit status: 1 if a file could not be read."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # NumPy's idle threads would spin
    sys.setswitchinterval(1e-4)  # a decoder asks for the interpreter after every 64 KiB
    about, rows, status = read_export(folder), [], 0
    steps, readers = about["preprocessing"], ThreadPoolExecutor(READERS)
    begun = ((path, readers.submit(_pixels, path, steps)) for path in _images(paths))
    ahead = deque(islice(begun, 4 * READERS))
    import numpy as np  # only now, while the first images are decoded

    model = open_model(folder / MODEL, spin=False)
    width = max(map(len, ["label", *about["classes"]]))
    if not as_json:
        print(f"{'label':{width}}  confidence  path")
    while ahead:
        path, reading = ahead.popleft()
        ahead.extend(islice(begun, 1))
        try:
            pixels = reading.result()
        except UNREADABLE as error:
            print(f"{path}: {getattr(error, 'strerror', None) or error}", file=sys.stderr)
            status = 1
            continue
        # One at a time: under dynamic int8, an image's logits depend on the rest of its batch.
        (logits,) = model(normalised(pixels[None], steps["mean"], steps["std"])).astype(float)
        label = about["classes"][logits.argmax()]
        odds = logits / about["temperature"] + about.get("log_prior", 0)
        confidence = np.exp(odds[logits.argmax()] - np.logaddexp.reduce(odds))
        rows.append({"path": str(path), "label": label, "confidence": round(float(confidence), 6)})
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
        if names := re.findall(r"^(?:model name|Model)\s*: (.+)$", text, re.MULTILINE):
            return names[-1]  # a Raspberry Pi names its board last
    return platform.processor() or platform.machine()


def time_exports(folder: Path, name: str | None) -> dict[str, Any]:
    import numpy as np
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
    import argparse

    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("images", nargs="*", type=Path, help="files, or folders of them")
    parser.add_argument("--json", action="store_true", help="print the labels as JSON")
    parser.add_argument("--time", type=Path, metavar="FILE", help="write timings to this JSON file")
    parser.add_argument("--name", help="what the report calls this machine; default: its CPU")
    parser.add_argument("--memory", nargs=3, help=argparse.SUPPRESS)
    options, folder = parser.parse_intermixed_args(), Path(__file__).resolve().parent
    if options.memory:
        import numpy as np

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
    with suppress(BrokenPipeError):  # as when `head` has seen enough
        sys.exit(main())
    os._exit(1)
