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
