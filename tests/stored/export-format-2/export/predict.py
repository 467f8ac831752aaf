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

"""An exported model, ready to answer. `cnnvit.Classifier` and every export share this code."""

import hashlib
import json
import os
from collections.abc import Iterable
from io import BytesIO
from pathlib import Path
from typing import IO, Any

import numpy as np
from PIL import Image

"""An image file -> pixels -> a model's input. Training and every export share this code."""

import re
import struct
import warnings
from collections.abc import Sequence
from contextlib import suppress
from io import BytesIO
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, PngImagePlugin, UnidentifiedImageError

Array = NDArray[Any]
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
LONGEST_SIDE = 1_000_000  # resizing takes memory for each row and column, however few the pixels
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
PngImagePlugin.MAX_TEXT_CHUNK = 2**26  # a scanner's colour profile exceeds the default of 1 MiB
Image.preinit()


def decode(file: IO[bytes] | Path, reading: int = READING, depth: int | None = None) -> Array:
    """(height, width, 3) uint8."""
    return np.asarray(picture(file, reading, depth))


def picture(
    file: IO[bytes] | Path, reading: int = READING, depth: int | None = None
) -> Image.Image:
    """In RGB, as it looks. Pillow refuses an image of over 178 megapixels.

    `depth` is the data set's, as `depth_of` gives it, for deep grey that declares none. Without
    it, such an image gets the least depth that holds its own values.
    """
    data = file.read_bytes() if isinstance(file, Path) else file.read()
    image, orientation = _open(data)
    return _converted(image, orientation, data, reading, depth)


def as_rgb(image: Image.Image, reading: int = READING, depth: int | None = None) -> Image.Image:
    """As `picture`, for an image that Pillow has opened or made."""
    image.load()
    return _converted(image, _orientation_of(image), b"", reading, depth)


def _converted(
    image: Image.Image, orientation: Any, data: bytes, reading: int, depth: int | None
) -> Image.Image:
    if image.mode[0] in "IF":  # deep grey, which Pillow would clip to white
        image = _eight_bits(image, data, reading, depth)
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
    if max(image.size) > LONGEST_SIDE:
        raise ValueError(f"it has a side of {max(image.size):,} pixels, over {LONGEST_SIDE:,}")
    image.load()  # which turns a TIFF upright
    return image, _orientation_of(image)


def _orientation_of(image: Image.Image) -> Any:
    with suppress(Exception):  # Pillow raises many kinds here
        return image.getexif()[ORIENTATION]
    return _orientation(image.info.get("exif", b""))


def _orientation(exif: bytes) -> int | None:
    """Read by hand, since Pillow gives up at the first damaged field."""
    with suppress(struct.error, TypeError):
        exif = exif.removeprefix(EXIF)
        order = "<" if exif.startswith(b"II") else ">"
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


def undeclared_range(file: IO[bytes]) -> tuple[float, float] | None:
    """The range of a deep grey image that declares no depth. None for any other image."""
    data = file.read(26)
    is_deep_png = data.startswith(b"\x89PNG") and data[24:] == b"\x10\0"
    if not (is_deep_png or data.startswith((b"II", b"MM", b"P2", b"P5", b"Pf"))):
        return None
    data += file.read()
    if Image.open(BytesIO(data), formats=FORMATS).mode[0] not in "IF":
        return None
    image, _ = _open(data)
    if _declared_depths(image, data):
        return None
    values = _grey_values(image)
    if image.mode == "F":
        return float(values.min()), float(values.max())
    return _whole_range(image, values, may_be_widened=True)


def depth_of(lowest: float, highest: float, likely: Sequence[int] = ()) -> int:
    """The bits that hold this range, as a negative number if the values are signed."""
    top = max(highest, -1 - lowest)
    bits = next((bits for bits in (*likely, *DEPTHS) if top < 2**bits), 32)
    if lowest >= -(2**bits) / 16:  # noise around black
        return bits
    return -16 if 2**14 <= top < 2**15 else -(bits + 1)


def _declared_depths(image: Image.Image, data: bytes) -> list[int]:
    head = data[:1000]
    significant = re.search(rb"(?s)^.PNG.*?\0\0\0\x01sBIT(.)", head)
    if significant:
        return [significant[1][0], 16]  # its values should fill 16 bits, but not all writers agree
    if head.startswith((b"P2", b"P5")) and not re.search(rb"\s65535\s", head):
        return [16]  # Pillow has scaled it by its maxval
    tags = getattr(image, "tag_v2", {})
    stored_bits, _ = _sample_type(image)
    return [bits for bits in DEPTHS if tags.get(MOST) == (2**bits - 1,) or stored_bits == bits < 16]


def _sample_type(image: Image.Image) -> tuple[int, bool]:
    """A TIFF's bits a pixel, and whether they are signed whole numbers."""
    tags = getattr(image, "tag_v2", {})
    return tags.get(BITS, [0])[0], tags.get(SIGNED) == (2,)


def _grey_values(image: Image.Image) -> Array:
    values = np.nan_to_num(np.array(image), posinf=0, neginf=0)
    if image.mode == "I" and _sample_type(image) == (32, False):
        return values.view(np.uint32)  # Pillow gives it a sign
    return values


def _whole_range(image: Image.Image, values: Array, may_be_widened: bool) -> tuple[int, int]:
    """The lowest and highest value, or a wider range where the image shows that it has one."""
    levels = np.unique(values).astype(np.int64)
    lowest, highest = int(levels[0]), int(levels[-1])
    step = int(np.gcd.reduce(levels))
    if may_be_widened and len(levels) > 16 and step in WIDENED:
        highest = max(highest, (255 if lowest >= 0 else 127) * step)
    if _sample_type(image) == (16, True):
        lowest = min(lowest, -1 - highest, -256)
    return lowest, highest


def _eight_bits(image: Image.Image, data: bytes, reading: int, depth: int | None) -> Image.Image:
    """Scales by the depth, never by the image's own range, so that dark images stay dark."""
    if image.mode[0] == "I" and reading == 1:
        return Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    values = _grey_values(image)
    declared = _declared_depths(image, data)
    if declared or depth is None:
        if image.mode == "F" and np.abs(values).max() < 2:  # 0 to 1, give or take
            values = (values * 65535).clip(-65535, 65535)
            declared = [16]
        depth = depth_of(*_whole_range(image, values, may_be_widened=not declared), declared)
    span = 2 ** abs(depth)
    black = -span / 2 if depth < 0 else 0
    grey = ((values.astype(float) - black) * 256 / span).clip(0, 255).astype(np.uint8)
    tags = getattr(image, "tag_v2", {})
    scaled = Image.fromarray(255 - grey if tags.get(PHOTOMETRIC) == 0 else grey)
    if "transparency" in image.info:
        scaled.putalpha(Image.fromarray(values != image.info["transparency"]))
    return scaled


def resize(pixels: Array | Image.Image, size: int) -> Array:
    """Bicubic, straight to size x size."""
    if not isinstance(pixels, Image.Image) and pixels.shape[:2] == (size, size):
        return pixels
    image = pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)
    return np.asarray(image.resize((size, size), Image.Resampling.BICUBIC))


def normalised(images: Array, mean: Sequence[float], std: Sequence[float]) -> Array:
    """(batch, size, size, 3) uint8 -> a model's input."""
    pixels = (images.astype("f") / 255 - np.array(mean, "f")) / np.array(std, "f")
    return np.ascontiguousarray(pixels.transpose(0, 3, 1, 2))


def is_litter(parts: Sequence[str]) -> bool:
    return any(part.startswith(".") or part.lower() in LITTER for part in parts)


"""A network's outputs -> an answer's figures. The analysis and every export share this code."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

STATUSES = ("unfamiliar", "unsure", "ok")  # in the order in which they need a person


def class_probabilities(
    logits: NDArray[Any], temperature: float, offsets: Sequence[float] | float = 0
) -> NDArray[Any]:
    """(images, classes). The label is the likeliest class, and its probability the confidence.

    `offsets` hold back the normal class, so that few images of the others pass as normal.
    """
    scaled = (logits.astype(np.float64) + offsets) / temperature
    return np.exp(scaled - np.logaddexp.reduce(scaled, axis=1, keepdims=True))


def unit_features(features: NDArray[Any], scale: NDArray[Any]) -> NDArray[Any]:
    """(images, features): each feature on its usual scale, and then each image at length 1."""
    scaled = features.reshape(len(features), -1) / scale
    return scaled / (np.linalg.norm(scaled, axis=1, keepdims=True) + 1e-12)


def distances(features: NDArray[Any], statistics: Mapping[str, NDArray[Any]]) -> NDArray[Any]:
    """Each image's squared Mahalanobis distance to the nearest class, up to a common factor.

    Along the few `axes` in which the training images vary most, a difference counts less. In all
    other directions it counts alike, so no matrix of features by features is needed.
    """
    found = []
    for image in unit_features(features, statistics["scale"]):
        # einsum starts no threads, which would compete with ONNX Runtime's.
        differences = image - statistics["centres"]
        along_axes = np.einsum("af,f->a", statistics["axes"], image) - statistics["on_axes"]
        whole = np.einsum("cf,cf->c", differences, differences)
        found.append((whole - np.square(along_axes).sum(axis=1)).min())
    return np.array(found)


def contrast_and_grain(image: NDArray[Any]) -> tuple[float, float]:
    """Of a (3, size, size) image. A blank frame has no contrast, and noise has the most grain."""
    rows = image[:, :: 1 + len(image[0]) // 16]
    contrast = np.abs(rows - rows.mean(axis=(1, 2), keepdims=True)).mean()
    steps = np.abs(rows[..., 1:] - rows[..., :-1]).mean()
    return float(contrast), float(steps / (contrast + 1e-6))


def is_unfamiliar(
    distance: Any, contrast: Any, grain: Any, limits: Mapping[str, float]
) -> NDArray[Any]:
    """For numbers or arrays. NaN is unfamiliar too."""
    is_near = distance <= limits["max_distance"]
    is_photo = (contrast >= limits["min_contrast"]) & (grain <= limits["max_grain"])
    return np.logical_not(is_near & is_photo)



# ONNX Runtime sends usage data to Microsoft unless this is set before it is first imported.
# cnnvit does the same as it loads, but an export runs without cnnvit.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

EXPORT_FORMAT = 2
MODEL, ABOUT, TRAINING, SCRIPT = "model.onnx", "model.json", "training.npz", "predict.py"
Photo = str | os.PathLike[str] | bytes | IO[bytes] | Image.Image | Array


def open_session(file: Path | bytes, threads: int = 0, spin: bool = True) -> Any:
    """With 0 threads, ONNX Runtime chooses. Without `spin`, idle ones leave their cores."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    if not spin:
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])


def read_export(folder: Path) -> dict[str, Any]:
    """The content of model.json, once the other files are found to be those that it describes."""
    if not (folder / ABOUT).is_file():
        raise FileNotFoundError(f"{folder} has no {ABOUT}. Use the folder of one exported model.")
    try:
        about = json.loads((folder / ABOUT).read_bytes())
        is_newer = about["format"] > EXPORT_FORMAT
        if not is_newer:
            _check_file(folder / MODEL, about["sha256"])
            if about.get("training_sha256"):
                _check_file(folder / TRAINING, about["training_sha256"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{folder} is damaged ({error}). Copy or export it again.") from None
    if is_newer:
        raise ValueError(f"{folder} comes from a newer cnnvit. Use the {SCRIPT} in it.")
    return about


def _check_file(file: Path, sha256: str) -> None:
    with file.open("rb") as content:
        if hashlib.file_digest(content, "sha256").hexdigest() != sha256:
            raise ValueError(f"{file.name} is not the file that {ABOUT} describes")


class Classifier:
    """The model in a folder that `cnnvit export` wrote. Any number of threads may share one.

    `threads` is how many cores one image may use. With 0, ONNX Runtime chooses.

        classifier = Classifier("model")
        (answer,) = classifier.predict(["leaf.jpg"])
        answer["label"], answer["confidence"], answer["status"]
    """

    def __init__(self, folder: str | os.PathLike[str], threads: int = 0) -> None:
        self.folder = Path(folder).expanduser()
        self.about = read_export(self.folder)
        self.classes: list[str] = self.about["classes"]
        self.training: dict[str, Array] = {}
        if self.about.get("training_sha256"):
            with np.load(self.folder / TRAINING) as stored:
                self.training = dict(stored)
        self._statistics = {
            name: values.astype(np.float32)
            for name, values in self.training.items()
            if values.dtype.kind == "f"
        }
        self._session = open_session(self.folder / MODEL, threads, spin=False)

    def __repr__(self) -> str:
        return f"Classifier({str(self.folder)!r})"

    def predict(self, images: Photo | Iterable[Photo]) -> list[dict[str, Any]]:
        """For each image: `label`, `confidence`, `probabilities` by class, and `status`.

        An image is a path, a file's bytes, an open file, a PIL image or an RGB array. A missing
        file raises FileNotFoundError, and an image that cannot be read raises ValueError.
        """
        if isinstance(images, np.ndarray):
            is_one = images.ndim < 4 and images.dtype.kind not in "OU"
        else:
            is_one = hasattr(images, "read") or isinstance(images, str | bytes)
        every: Any = [images] if is_one or not isinstance(images, Iterable) else images
        return [self.answer(self.shrink(self.open(image))) for image in every]

    def open(self, image: Photo) -> Image.Image:
        """Upright and in RGB, as training read its images."""
        steps = self.about["preprocessing"]
        settings = steps.get("reading", 1), steps.get("depth")
        if isinstance(image, np.ndarray):
            return as_rgb(_from_array(image), *settings)
        file: Any = image
        name = "The image cannot be read"
        if isinstance(image, str | os.PathLike):
            name = os.fspath(image)
            file = Path(image).read_bytes()
        if isinstance(file, bytes | bytearray):
            file = BytesIO(file)
        if not (isinstance(file, Image.Image) or hasattr(file, "read")):
            raise TypeError(
                "An image is a path, a file's bytes, an open file, a PIL image or a NumPy array, "
                f"and this is of the type {type(image).__name__}."
            )
        try:
            if isinstance(file, Image.Image):
                return as_rgb(file, *settings)
            return picture(file, *settings)
        except UNREADABLE as error:
            raise ValueError(f"{name}: {error}") from None

    def shrink(self, photo: Image.Image | Array) -> Array:
        """To the network's input: (3, size, size) float32."""
        steps = self.about["preprocessing"]
        pixels = resize(photo, steps["image_size"])
        return normalised(pixels[None], steps["mean"], steps["std"])[0]

    def logits(self, inputs: Array) -> Array:
        """One image at a time: under dynamic int8, an image's logits depend on its batch."""
        rows = [self._session.run(["logits"], {"images": each[None]})[0] for each in inputs]
        return np.concatenate(rows)

    def answer(self, inputs: Array) -> dict[str, Any]:
        """For one image, as `shrink` gives it."""
        about = self.about
        outputs = self._session.run(None, {"images": inputs[None]})
        logits, features = outputs[0], outputs[-1]  # the same, if it has no last linear layer
        if about["format"] == 1:  # whose probabilities are at the classes' real frequencies
            prior = np.multiply(about.get("log_prior", 0), about["temperature"])
            (probabilities,) = class_probabilities(logits, about["temperature"], prior)
            best = logits.argmax()
        else:
            (probabilities,) = class_probabilities(logits, about["temperature"], about["offsets"])
            best = probabilities.argmax()

        status = "ok" if probabilities[best] >= about.get("min_confidence", 0) else "unsure"
        if self._statistics:
            (distance,) = distances(features, self._statistics)
            if is_unfamiliar(distance, *contrast_and_grain(inputs), about["familiar"]):
                status = "unfamiliar"
        rounded = probabilities.round(6).tolist()
        return {
            "label": self.classes[best],
            "confidence": rounded[best],
            "probabilities": dict(zip(self.classes, rounded, strict=True)),
            "status": status,
        }


def _from_array(pixels: Array) -> Image.Image:
    if pixels.ndim == 3 and pixels.shape[2] == 1:
        pixels = pixels[..., 0]
    is_grey = pixels.ndim == 2
    if not pixels.size or not (is_grey or pixels.shape[2:] in ((3,), (4,))):
        raise ValueError(
            "An array must be (height, width), or (height, width, 3) in RGB or (height, width, 4) "
            f"in RGBA. This one has the shape {pixels.shape}."
        )
    if pixels.dtype == np.uint8 or (is_grey and pixels.dtype == np.uint16):
        return Image.fromarray(pixels)
    if pixels.dtype.kind == "f" and pixels.min() >= 0 and pixels.max() <= 1:
        return Image.fromarray((255 * pixels).round().astype(np.uint8))
    raise ValueError(
        f"An array must be uint8, floats from 0 to 1, or uint16 grey. This one is {pixels.dtype}, "
        f"from {pixels.min()} to {pixels.max()}."
    )


"""Labels files and folders, and prints the answers. `cnnvit predict` and exports share this."""

import csv
import json
import os
import re
import sys
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from io import StringIO
from itertools import islice
from pathlib import Path
from typing import Any




"""Where the evidence for an answer lies. The report and every export share this code.

Each part of the image is covered in turn, so it needs only the logits, and suits any model.
"""

from collections.abc import Callable
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

COVERED_BATCH = 8
MOST_OPACITY = 0.6
STRONG = 0.5  # a loss of log-odds. A map that stays under it is faint, since it shows little.
HEATMAP_SIDE = 640


def heatmap(
    model: Callable[[Any], Any], image: NDArray[Any], label: int, grid: int = 8
) -> NDArray[Any]:
    """A (3, size, size) normalised image -> (size, size) evidence for a class, from 0 to 1.

    `model` maps a NumPy batch to logits, and is given 1 + (grid + 1)² images.
    """
    size = image.shape[-1]
    centres = np.linspace(0, size, grid + 1)
    reach = size / grid
    spans = [slice(max(0, round(centre - reach)), round(centre + reach)) for centre in centres]
    # The image's own usual colour: a grey square could itself look like a defect.
    cover = np.median(image, axis=(1, 2), keepdims=True)
    versions = np.repeat(image[None], 1 + len(spans) ** 2, axis=0)
    for version, (rows, columns) in zip(versions[1:], product(spans, spans), strict=True):
        version[:, rows, columns] = cover

    batches = np.split(versions, range(COVERED_BATCH, len(versions), COVERED_BATCH))
    logits = np.concatenate([np.asarray(model(batch), np.float64) for batch in batches])
    log_odds = logits[:, label] - np.logaddexp.reduce(np.delete(logits, label, axis=1), axis=1)
    lost = log_odds[0] - log_odds[1:]
    usual = max(0, np.median(lost))  # what a cover costs anywhere
    lost = (lost - usual).clip(min=0).reshape(grid + 1, grid + 1)

    distances = np.abs(np.arange(size)[:, None] + 0.5 - centres)
    bilinear = (1 - distances / reach).clip(min=0)
    return bilinear @ lost @ bilinear.T / max(STRONG, lost.max())


def overlay(photo: Image.Image, evidence: NDArray[Any]) -> Image.Image:
    """The photo, tinted red where there is some evidence, and yellow where there is most."""
    shown = photo.convert("RGB")
    shown.thumbnail((HEATMAP_SIDE, HEATMAP_SIDE))
    stretched = Image.fromarray(evidence.astype(np.float32)).resize(shown.size)
    strength = np.asarray(stretched).clip(0, 1)[..., None]
    colour = np.array([255, 0, 0]) + strength**3 * [0, 220, 0]
    opacity = MOST_OPACITY * strength
    return Image.fromarray(((1 - opacity) * np.asarray(shown) + opacity * colour).astype(np.uint8))



READERS = min(8, os.cpu_count() or 1)  # each may hold a whole photo
CSV_COLUMNS = ("path", "label", "confidence", "status")
# Text that a spreadsheet would run as a formula, or turn into a date or a time.
NOT_TEXT = re.compile(r"[=+\-@\t\r']|\d+([-/:]\d+)+$")


def predict(
    folder: Path,
    paths: Sequence[Path],
    as_json: bool = False,
    as_csv: bool = False,
    heatmaps: Path | None = None,
) -> int:
    """Prints the answers, and returns the exit status: 1 if a file could not be read."""
    if as_json and as_csv:
        raise SystemExit("Give --json or --csv, but not both.")
    try:
        classifier = Classifier(folder)
        if heatmaps and heatmaps.is_file():
            raise ValueError(f"{heatmaps} is a file. Give --heatmaps a folder.")
        if heatmaps:
            heatmaps.mkdir(parents=True, exist_ok=True)
    except (OSError, ValueError) as error:
        raise SystemExit(str(error)) from None
    # An export of format 1 has no statuses, and prints only what its own script does.
    has_statuses = classifier.about["format"] > 1
    width = max(map(len, ["label", *classifier.classes]))
    is_table = not (as_json or as_csv)

    def print_line(label: str, confidence: str, status: str, path: object) -> None:
        middle = f"{confidence:>10}  {status:10}" if has_statuses else f"{confidence:>10}"
        print(f"{label:{width}}  {middle}  {path}")

    if is_table:
        print_line("label", "confidence", "status", "path")
    files = list(_image_files(paths))
    drawn: set[str] = set()
    rows = []
    for path, inputs in _read_ahead(classifier, files):
        row = {"path": str(path)} | classifier.answer(inputs)
        if heatmaps:
            target = heatmaps / _heatmap_name(path, drawn)
            evidence = heatmap(classifier.logits, inputs, classifier.classes.index(row["label"]))
            overlay(classifier.open(path), evidence).save(target, quality=90)
            row["heatmap"] = str(target)
        if is_table:
            print_line(row["label"], f"{row['confidence']:.3f}", row["status"], path)
        if as_json and not has_statuses:
            del row["probabilities"], row["status"]
        rows.append(row)
    if as_json:
        print(json.dumps(rows, indent=1))
    if as_csv:
        sys.stdout.buffer.write(_review_table(rows))
    return 0 if len(rows) == len(files) else 1


def _image_files(paths: Sequence[Path]) -> Iterator[Path]:
    """Each file, and the images in each folder. A folder without any is yielded itself."""
    for path in paths:
        inside = []
        for folder, _, names in os.walk(path, followlinks=True):
            for name in names:
                file = Path(folder, name)
                if name.lower().endswith(SUFFIXES) and not is_litter(file.relative_to(path).parts):
                    inside.append(file)
        yield from sorted(inside) or [path]


def _read_ahead(classifier: Classifier, files: list[Path]) -> Iterator[tuple[Path, Array]]:
    """Decodes a few images ahead of the model. One that cannot be read is named on stderr."""

    def read(path: Path) -> Array:
        if path.is_dir():
            raise ValueError(f"{path}: there is no image in this folder")
        return classifier.shrink(classifier.open(path))

    readers = ThreadPoolExecutor(READERS)
    readings = ((path, readers.submit(read, path)) for path in files)
    ahead = deque(islice(readings, 4 * READERS))
    while ahead:
        path, reading = ahead.popleft()
        ahead.extend(islice(readings, 1))
        try:
            inputs = reading.result()
        except OSError as error:
            print(f"{path}: {error.strerror}", file=sys.stderr)
        except ValueError as error:
            print(error, file=sys.stderr)
        else:
            yield path, inputs


def _heatmap_name(photo: Path, taken: set[str]) -> str:
    """Photos in different folders may have one name, so later ones are numbered."""
    name = f"{photo.stem}-heatmap.jpg"
    number = 1
    while name.casefold() in taken:
        number += 1
        name = f"{photo.stem}-heatmap-{number}.jpg"
    taken.add(name.casefold())
    return name


def _review_table(rows: list[dict[str, Any]]) -> bytes:
    """A CSV file for a spreadsheet, with the images that most need a person first."""
    text = StringIO()
    writer = csv.writer(text)
    writer.writerow(CSV_COLUMNS)
    for row in sorted(rows, key=lambda row: (STATUSES.index(row["status"]), row["confidence"])):
        path, label = _as_text(row["path"]), _as_text(row["label"])
        writer.writerow([path, label, f"{row['confidence']:.3f}", row["status"]])
    # Excel takes a file for UTF-8 only if it starts with a byte order mark.
    encoding = "ascii" if text.getvalue().isascii() else "utf-8-sig"
    return text.getvalue().encode(encoding, "backslashreplace")


def _as_text(cell: str) -> str:
    return f"'{cell}" if NOT_TEXT.match(cell) else cell


"""Times models in turns, and reads peak memory. A study and every export share this code."""

import sys
import time
import timeit
from collections.abc import Callable, Sequence
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

Model = Callable[[Any], Any]  # (batch, 3, size, size) float32, normalised -> logits
TURNS = 5  # so that a slow moment on the machine falls on every model alike
SLOWED = 1.3  # times the gauge's best reading
MAX_RETRY_SECONDS = 120  # for taking slow turns again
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
    seconds = timeit.repeat(lambda: sum(range(10_000)), number=1, repeat=5)
    return sorted(seconds)[2]  # the median


class _Turn(NamedTuple):
    best_gauge: float
    worst_gauge: float
    single_ms: list[float]  # one image at a time
    batch_ms: float


def take_turns(
    openers: Sequence[Callable[[], Model]], sizes: Sequence[int], warmups: int, repeats: int
) -> list[dict[str, Any]]:
    """Each model's batch-1 times and its throughput. Only one is open at a time.

    A turn during which the machine was slow is taken again. The gauge alone decides that, never
    the model's own times, so a model that is erratic in itself stays so.
    """

    def take(turn: int, index: int) -> _Turn:
        count = len(range(turn, repeats, TURNS))  # this turn's share of the repeats
        shape = (BATCH, 3, sizes[index], sizes[index])
        batch = np.random.default_rng(0).standard_normal(shape, np.float32)
        model = openers[index]()
        gauges = [_gauge()]
        single_ms = _milliseconds(model, batch[:1], warmups, count)
        gauges.append(_gauge())
        (batch_ms,) = _milliseconds(model, batch, warmups=1, count=1)
        gauges.append(_gauge())
        return _Turn(min(gauges), max(gauges), single_ms, batch_ms)

    started = time.perf_counter()
    turns = {key: take(*key) for key in product(range(TURNS), range(len(openers)))}
    ended = time.perf_counter()
    deadline = ended + min(4 * (ended - started), MAX_RETRY_SECONDS)
    while time.perf_counter() < deadline:
        limit = SLOWED * min(turn.best_gauge for turn in turns.values())
        slowed = [key for key, turn in turns.items() if turn.worst_gauge > limit]
        if not slowed:
            break
        if _gauge() <= limit:
            again = take(*slowed[0])
            if again.worst_gauge < turns[slowed[0]].worst_gauge:
                turns[slowed[0]] = again

    timings = []
    for index in range(len(openers)):
        own = [turns[turn, index] for turn in range(TURNS)]
        samples_ms = [ms for turn in own for ms in turn.single_ms]
        images_per_second = 1e3 * BATCH / float(np.median([turn.batch_ms for turn in own]))
        timings.append({"samples_ms": samples_ms, "images_per_second": round(images_per_second, 1)})
    return timings


def own_peak_mib() -> float | None:
    """The most memory that this process has held; None on Windows."""
    if sys.platform == "linux":  # there, getrusage would count the parent's memory too
        for line in Path("/proc/self/status").read_text(errors="replace").splitlines():
            if line.startswith("VmHWM:"):
                return int(line.split()[1]) / 2**10
    if sys.platform == "darwin":
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    return None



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
