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
