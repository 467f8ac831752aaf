"""Copies stay on one side of a split, other images do not stick together, and few ever move."""

import hashlib
import io
import shutil
from itertools import product
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import audit
from PIL import Image, ImageDraw, ImageEnhance

from cnnvit.data import kin
from cnnvit.data.cache import look_into, prepare
from cnnvit.data.dataset import open_dataset
from cnnvit.data.split import divide, pixel_hash
from cnnvit.study.recipe import Recipe


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("CNNVIT_CACHE", str(tmp_path / "cache"))


def picture(seed):
    coarse = np.random.default_rng(seed).integers(40, 200, (6, 8, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((64, 48), Image.Resampling.BICUBIC)


def copy_of(image, number):
    """Seven turns and none, each in eight mixtures of brightened, shrunken and recompressed."""
    if number % 8 < 7:
        image = image.transpose(number % 8)
    if number & 8:
        image = ImageEnhance.Brightness(image).enhance(1.15)
    if number & 16:
        image = image.resize((image.width * 2 // 3, image.height * 2 // 3))
    if number & 32:
        image.save(file := io.BytesIO(), "jpeg", quality=75)
        image = Image.open(file)
    return image


def arrow(x, y, length, way):
    pen = ImageDraw.Draw(sheet := Image.new("RGB", (64, 64), "white"))
    pen.line([x - length, y, x + length, y], "black", 5)
    pen.polygon([x + length, y, x + length - 10, y - 10, x + length - 10, y + 10], "black")
    return sheet if way == "right" else sheet.transpose(Image.Transpose.FLIP_LEFT_RIGHT)


def write(root, images):
    for name, image in images.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        image.save(root / name, compress_level=0)
    return root


def sides(path, **recipe):
    """Each image's split by its name, and the data set."""
    name, contents = look_into(path, 8)
    data = open_dataset(name, Recipe(image_size=8, **recipe))
    found = {
        contents.names[split.file.stem][row]: side
        for side, split in data.splits.items()
        for row in split.rows
    }
    return found, data


def relatives(images, labels):
    pixels = list(map(np.asarray, images))
    hashes = np.frombuffer(b"".join(map(pixel_hash, pixels)), np.uint8).reshape(-1, 32)
    return kin.find(np.array(list(map(kin.sketch, pixels)), kin.SKETCH), hashes, np.array(labels))


def test_64_copies_of_a_picture_are_one_family():
    images = [copy_of(picture(seed), number) for seed in range(4) for number in range(64)]
    found = relatives(images, [0] * len(images)).copies.reshape(4, 64)
    assert (found == found[:, :1]).all() and len(set(found[:, 0])) == 4


@pytest.mark.parametrize("form", ["flat", "folder", "zip", "parquet"])
def test_copies_share_a_side_of_every_split_that_is_made(tmp_path, form):
    top = "" if form == "flat" else "train/"
    images = {
        f"{top}{n % 2}/{n}-{number}.png": copy_of(picture(n), number)
        for n in range(40)
        for number in (7, 8 + n, 63 - n % 16)
    }
    images |= {f"test/{n % 2}/{n}-7.png": picture(n) for n in range(40, 44) if top}
    path = write(tmp_path / "images", images)
    pictures = {name: name.rpartition("-")[0] for name in images}
    if form == "zip":
        path = Path(shutil.make_archive(path, "zip", path))
    for split in ("train", "test") if form == "parquet" else ():
        own = [name for name in images if name.startswith(split)]
        cells = [{"bytes": (path / name).read_bytes()} for name in own]
        table = pa.table({"image": cells, "label": [int(name.split("/")[1]) for name in own]})
        pq.write_table(table, path / f"{split}.parquet")
        pictures |= {f"{split}.parquet, row {row}": pictures[name] for row, name in enumerate(own)}
    for seed in range(3):
        found, data = sides(path, split_seed=seed)
        assert len({(pictures[name], side) for name, side in found.items()}) == (44 if top else 40)
        assert data.keeps_copies and len(data.splits["validation"]) == 12


@pytest.mark.parametrize("top", ["", "train/"])
def test_data_without_copies_is_split_by_the_rank_of_its_hashes(tmp_path, top):
    """Stored runs depend on this."""
    images = {f"{top}{n % 2}/{n}.png": picture(n) for n in range(60)}
    tests = {f"test/{n % 2}/{n}.png": picture(n) for n in range(60, 62) if top}
    found, data = sides(write(tmp_path / "images", images | tests), split_seed=5)

    def rank(name):
        own = hashlib.sha256(b"48x64:" + images[name].tobytes()).digest()
        return hashlib.sha256(b"5:" + own).digest()

    first = ["validation"] * 3 if top else ["train"] + ["test"] * 6 + ["validation"] * 3
    for names in (list(images)[::2], list(images)[1::2]):
        assert [found[n] for n in sorted(names, key=rank)] == first + ["train"] * (30 - len(first))
    assert not data.keeps_copies


def test_drawings_and_classes_that_mirror_each_other_are_split_evenly(tmp_path):
    shapes = product(range(29, 35), range(29, 35), range(16, 23), ("left", "right"))
    images = {f"{shape[3]}/{n}.png": arrow(*shape) for n, shape in enumerate(shapes)}
    found = audit(write(tmp_path / "images", images))
    assert found["conflicts"] == found["leaks"] == []
    for counts in found["class_counts"].values():
        assert list(counts.values()) == pytest.approx([176, 25, 50], abs=12)


def test_photos_from_a_fixed_camera_are_not_one_picture(tmp_path):
    images = {f"{n % 2}/{n}.png": Image.blend(picture(0), picture(n), 0.1) for n in range(1, 101)}
    found = audit(write(tmp_path / "images", images))
    assert list(found["counts"].values()) == [70, 10, 20] and not found["conflicts"]


def test_a_large_family_does_not_fill_a_small_split():
    families = np.r_[[0] * 40, [1] * 39, range(2, 63)]
    hashes = [bytes([n]) for n in range(len(families))]
    for seed in range(20):
        found = divide(np.zeros(len(families), int), hashes, families, [0.2, 0.1], seed)
        assert np.bincount(found).tolist() == [98, 28, 14]


def test_leaks_across_the_users_splits_are_named(tmp_path):
    images = {
        f"{top}/{n % 2}/{n}.png": picture(n) for n, top in enumerate(["train"] * 9 + ["val"] * 3)
    }
    images |= {"test/0/turned.png": copy_of(picture(0), 58), "test/1/own.png": picture(99)}
    images |= {"val/1/mirror.png": copy_of(picture(1), 0), "train/0/b.png": copy_of(picture(2), 1)}
    path = write(tmp_path / "images", images)
    expected = (("test/0/turned.png", "train/0/0.png"), ("train/1/1.png", "val/1/mirror.png"))
    assert prepare(str(path), 8).leaks == tuple(map(tuple, audit(path)["leaks"])) == expected
    assert not sides(path)[1].keeps_copies


@pytest.mark.parametrize("shares", [[0.1], [0.2, 0.1]])
@pytest.mark.parametrize("change", ["add", "remove", "relabel"])
def test_changing_one_photo_moves_few_others(shares, change):
    """Half of the pictures have up to three copies, and the photo may be one of them."""
    rng = np.random.default_rng(0)
    families = np.repeat(range(200), np.where(rng.random(200) < 0.5, 1, rng.integers(2, 5, 200)))
    before = [(int(family) % 2, rng.bytes(32), int(family)) for family in families]

    def split(photos):
        labels, hashes, own = zip(*sorted(photos), strict=True)
        found = divide(np.array(labels), hashes, np.array(own), shares, seed=0)
        return dict(zip(hashes, found, strict=True))

    moved, then = [], split(before)
    for place in rng.choice(len(before), 60):
        (label, pixels, family), after = before[place], before[:place] + before[place + 1 :]
        after += {
            "add": [before[place], (label, rng.bytes(32), rng.choice([family, 200]))],
            "remove": [],
            "relabel": [(1 - label, pixels, family)],
        }[change]
        moved.append(sum(then.get(photo, side) != side for photo, side in split(after).items()))
    assert max(moved) <= 20 and np.mean(moved) < 4  # a fresh draw would move 70 or more
