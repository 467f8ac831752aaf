"""Images are read as they look, whatever their form."""

import io
import json
import shutil
import struct
import zipfile

import numpy as np
import pytest
from helpers import ROOT
from PIL import Image, ImageOps, PngImagePlugin

from cnnvit.data.cache import prepare
from cnnvit.data.pixels import READING, decode
from cnnvit.deploy import script

pytestmark = pytest.mark.filterwarnings("ignore:::PIL.TiffImagePlugin")  # of odd EXIF
RNG = np.random.default_rng(0)
PHOTO = Image.fromarray(RNG.integers(256, size=(12, 20, 3), dtype=np.uint8))
INK = RNG.random((12, 20)) < 0.3
RAMP = np.linspace(0, 1, 600).reshape(20, 30)


def saved(image, kind="png", **options):
    image = Image.fromarray(image) if isinstance(image, np.ndarray) else image
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def read(data, *reading):
    return decode(io.BytesIO(data), *reading).astype(int)


def drawing(form, level):
    """Ink of one grey level. The clear pixels hide that level too, where the form allows it."""
    mode, kind = form.split()
    flat, alpha = Image.new("L", INK.shape[::-1], level), Image.fromarray(INK).convert("L")
    if mode in ("RGBA", "LA"):
        return saved(Image.merge(mode, [flat] * (len(mode) - 1) + [alpha]), kind, lossless=True)
    if mode in ("P", "PA"):
        (image := Image.fromarray(INK.astype(np.uint8))).putpalette([level] * 6)
        if mode == "P":
            return saved(image, kind, transparency=0, optimize=False)
        image.putalpha(alpha)
        return saved(image, kind)
    if mode == "I;16":
        return saved(np.where(INK, level * 257, 9).astype(np.uint16), kind, transparency=9)
    keyed = Image.fromarray(np.where(INK, level, 9).astype(np.uint8)).convert(mode)
    return saved(keyed, kind, transparency=9 if mode == "L" else (9, 9, 9))


@pytest.mark.parametrize(("ink", "ground"), [(0, 255), (150, 255), (255, 0)])
@pytest.mark.parametrize(
    "form",
    [f"{mode} png" for mode in ("RGBA", "LA", "P", "L", "RGB", "I;16")]
    + ["RGBA webp", "RGBA tiff", "LA tiff", "PA tiff", "P gif"],
)
def test_ink_on_transparency_shows(form, ink, ground):
    assert (read(drawing(form, ink)) == np.where(INK, ink, ground)[..., None]).all()


def test_half_clear_pixels_are_blended_and_opaque_ones_are_kept():
    assert np.array_equal(read(saved(PHOTO.convert("RGBA"))), PHOTO)
    alpha = RNG.integers(256, size=(12, 20, 1), dtype=np.uint8)
    expected = np.asarray(PHOTO) * (alpha / 255) + (255 - alpha)
    np.testing.assert_allclose(read(saved(np.dstack([PHOTO, alpha]))), expected, atol=1)
    faint = Image.new("RGBA", (4, 4), (0, 0, 0, 20))
    assert (read(saved(faint)) == 235).all()


@pytest.mark.parametrize(
    ("top", "dtype", "kind"),
    [(2**bits - 1, "<u2", "png") for bits in (8, 10, 12, 14, 16)]
    + [(2**bits - 1, "i4", "tiff") for bits in (8, 12, 16, 24)]
    + [(4095, ">u2", "tiff"), (65535, ">u2", "tiff"), (4095, "i4", "ppm")]
    + [(1, "f4", "tiff"), (255, "f4", "tiff")],
)
def test_deep_grey_keeps_its_brightness_in_dark_and_light_images(top, dtype, kind):
    for share in (RAMP * 0.4, RAMP * 0.5 + 0.5):
        found = read(saved((share * top).astype(dtype), kind))
        np.testing.assert_allclose(found[..., 0], share * 255, atol=1.01)


def test_a_very_dark_image_stays_dark_where_its_file_shows_the_depth():
    dark = (RAMP * 30).astype(np.uint16)
    (sbit := PngImagePlugin.PngInfo()).add(b"sBIT", b"\x10")
    files = [
        *(saved(dark * step) for step in (4, 16, 64, 256, 257)),
        saved(dark * 256 + 1, pnginfo=sbit),
        saved(dark * 16 + 1, "tiff", tiffinfo={281: 4095}),
        b"P5 30 20 4095\n" + (dark * 16 + 1).astype(">u2").tobytes(),
    ]
    for data in files:
        assert np.array_equal(read(data)[..., 0], dark)


def test_a_tiffs_sign_and_polarity_are_obeyed():
    def tiff(values, sample_format):
        """Pillow writes only one sample format for each width, so that field is replaced."""
        width = {2: "u2", 4: "i4"}[values.itemsize]
        data = saved(values.view(width), "tiff", tiffinfo={339: 1})
        at = data.index(struct.pack("<HHI", 339, 3, 1)) + 8
        return data[:at] + bytes([sample_format]) + data[at + 1 :]

    for share in (RAMP * 0.4, RAMP * 0.5 + 0.5):
        signed = tiff((share * 65535 - 32768).astype("i2"), 2)
        unsigned = tiff((share * (2**32 - 1)).astype("u4"), 1)
        negative = saved(((1 - share) * 65535).astype("u2"), "tiff", tiffinfo={262: 0})
        for data in (signed, unsigned, negative):
            np.testing.assert_allclose(read(data)[..., 0], share * 255, atol=1.01)


@pytest.mark.parametrize("kind", ["png", "jpeg", "webp", "tiff"])
def test_every_orientation_is_applied_once(kind):
    for orientation in range(1, 9):
        (exif := Image.Exif())[274] = orientation
        data = saved(PHOTO, kind, exif=exif)
        assert np.array_equal(read(data), ImageOps.exif_transpose(Image.open(io.BytesIO(data))))


def exif_of(*fields, order="<"):
    head = b"Exif\0\0" + (b"II*\0" if order == "<" else b"MM\0*")
    packed = b"".join(struct.pack(f"{order}HHI4s", *field) for field in fields)
    return head + struct.pack(f"{order}IH", 8, len(fields)) + packed + bytes(4)


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("kind", ["jpeg", "png", "webp"])
def test_an_odd_exif_field_spoils_neither_the_photo_nor_its_orientation(kind, order):
    turned, unit = ((tag, 3, 1, struct.pack(f"{order}H", n)) for tag, n in ((274, 6), (296, 2)))
    upright = np.rot90(read(saved(PHOTO, kind)), -1)
    for odd in (
        (282, 2, 3, b"72"),
        (282, 2, 2, b"7"),
        (271, 2, 99, b"\xff" * 4),
        (270, 99, 1, b""),
    ):
        exif = exif_of(*sorted([turned, unit, odd]), order=order)
        assert np.array_equal(read(saved(PHOTO, kind, exif=exif)), upright)


@pytest.mark.fault
@pytest.mark.parametrize("kind", ["jpeg", "png", "webp"])
def test_damaged_exif_never_breaks_a_photo(kind):
    rng, plain = np.random.default_rng(0), np.sort(read(saved(PHOTO, kind)), axis=None)
    whole = exif_of((274, 3, 1, b"\6"), (282, 4, 1, b"H"), (296, 3, 1, b"\2"), (34665, 4, 1, b"\b"))
    for _ in range(150):
        exif = np.frombuffer(whole, np.uint8)[: rng.integers(7, 2 * len(whole))].copy()
        exif[rng.integers(6, len(exif), 3)] = rng.choice([0, 1, 2, 5, 7, 11, 255], 3)
        found = read(saved(PHOTO, kind, exif=exif.tobytes()))
        assert np.array_equal(np.sort(found, axis=None), plain)


def test_zip_names_are_right_with_or_without_the_utf8_flag(tmp_path):
    names = {"crème": "utf-8", "Köln": "cp437", "猫": "utf-8"}  # the longest first
    with zipfile.ZipFile(path := tmp_path / "z.zip", "w") as archive:
        archive.writestr("├⌐/0.png", saved(PHOTO))  # flagged; as CP437 it would be UTF-8's é
        for name, encoding in names.items():
            archive.writestr(f"{'#' * len(name.encode(encoding))}/name.png", saved(PHOTO))
    data = path.read_bytes()
    for name, encoding in names.items():
        raw = name.encode(encoding)
        data = data.replace(b"#" * len(raw) + b"/name.png", raw + b"/name.png")
    path.write_bytes(data)
    assert prepare(str(path), 8).class_names == tuple(sorted([*names, "├⌐"]))


def test_an_export_reads_images_as_its_model_was_trained_to(tmp_path, capsys):
    export = shutil.copytree(ROOT / "tests/stored/format-1/export", tmp_path / "export")
    files = {
        "ink": drawing("RGBA png", 0),
        "ink then": saved(np.zeros_like(INK)),
        "ink now": saved(~INK),
        "deep": saved((INK * 4095).astype(np.uint16)),
        "deep then": saved((INK * 15).astype(np.uint8)),
        "deep now": saved(INK),
    }
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    for same, other in (("then", "now"), ("now", "then")):
        assert script.predict(export, [tmp_path / name for name in files], as_json=True) == 0
        rows = json.loads(capsys.readouterr().out)
        found = {name: row["confidence"] for name, row in zip(files, rows, strict=True)}
        for name in ("ink", "deep"):
            assert found[name] == found[f"{name} {same}"] != found[f"{name} {other}"]
        about = json.loads((export / "model.json").read_bytes())
        about["preprocessing"]["reading"] = READING
        (export / "model.json").write_text(json.dumps(about))
