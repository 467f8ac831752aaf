"""Families without the model: copies, what names state, chains, and the splits that follow."""

import hashlib
import io
import json
import os
import shutil
from itertools import product
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import ROOT, audit, picture
from hypothesis import given, strategies as st
from IPython.lib.pretty import pretty
from PIL import Image, ImageDraw, ImageEnhance

import cnnvit
from cnnvit.data import families, links
from cnnvit.data.dataset import open_dataset, resolve_data
from cnnvit.data.split import divide
from cnnvit.errors import Refusal
from cnnvit.study.datasets import DataName
from cnnvit.study.recipe import Recipe
from cnnvit.study.schema import Reading

SMALL = Recipe(image_size=8)


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("CNNVIT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("CNNVIT_FIND_RELATED", "0")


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


def resolve(path, known=(), **reading):
    return resolve_data(str(path), SMALL, Reading(**reading), known)


def sides(path, **recipe):
    """Each image's split by its name, and the data set."""
    data = open_dataset(resolve(path), Recipe(image_size=8, **recipe))
    return {name: side for side, split in data.splits.items() for name in split.paths}, data


def test_64_copies_of_a_picture_are_one_family(tmp_path):
    images = {f"{n % 2}/{n}-{k}.png": copy_of(picture(n), k) for n in range(6) for k in range(64)}
    found = audit(write(tmp_path / "images", images))["families"]
    assert [(len(own), len({name.split("-")[0] for name in own})) for own in found] == [(64, 1)] * 6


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
        assert data.name.families_digest and len(data.splits["validation"]) == 12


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
    assert data.name.families_digest is None and data["test"].groups is None


def test_drawings_and_classes_that_mirror_each_other_are_split_evenly(tmp_path):
    shapes = product(range(29, 35), range(29, 35), range(16, 23), ("left", "right"))
    images = {f"{shape[3]}/{n}.png": arrow(*shape) for n, shape in enumerate(shapes)}
    found = audit(write(tmp_path / "images", images))
    assert found["conflicts"] == found["leaks"] == []
    for counts in found["class_counts"].values():
        assert list(counts.values()) == pytest.approx([176, 25, 50], abs=16)


def test_photos_from_a_fixed_camera_are_not_one_picture(tmp_path):
    images = {f"{n % 2}/{n}.png": Image.blend(picture(0), picture(n), 0.1) for n in range(1, 101)}
    found = audit(write(tmp_path / "images", images))
    assert list(found["counts"].values()) == [70, 10, 20] and not found["conflicts"]


def test_a_large_family_does_not_fill_a_small_split():
    numbers = np.r_[[0] * 40, [1] * 39, range(2, 63)]
    hashes = [bytes([n]) for n in range(len(numbers))]
    for seed in range(20):
        found = divide(np.zeros(len(numbers), int), hashes, numbers, [0.2, 0.1], seed)
        assert np.bincount(found).tolist() == [98, 28, 14]


def test_leaks_across_the_users_splits_are_named(tmp_path):
    images = {
        f"{top}/{n % 2}/{n}.png": picture(n) for n, top in enumerate(["train"] * 9 + ["val"] * 3)
    }
    images |= {"test/0/turned.png": copy_of(picture(0), 58), "test/1/own.png": picture(99)}
    images |= {"val/1/mirror.png": copy_of(picture(1), 0), "train/0/b.png": copy_of(picture(2), 1)}
    path = write(tmp_path / "images", images)
    expected = (("test/0/turned.png", "train/0/0.png"), ("train/1/1.png", "val/1/mirror.png"))
    assert resolve(path).leaks == tuple(map(tuple, audit(path)["leaks"])) == expected
    data = sides(path)[1]
    assert data["test"][data.with_relative()].paths == ["test/0/turned.png"]


@pytest.mark.parametrize("shares", [[0.1], [0.2, 0.1]])
@pytest.mark.parametrize("change", ["add", "remove", "relabel"])
def test_changing_one_photo_moves_few_others(shares, change):
    """Half of the pictures have up to three copies, and the photo may be one of them."""
    rng = np.random.default_rng(0)
    numbers = np.repeat(range(200), np.where(rng.random(200) < 0.5, 1, rng.integers(2, 5, 200)))
    before = [(int(family) % 2, rng.bytes(32), int(family)) for family in numbers]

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


@pytest.mark.parametrize(
    "pattern",
    ["{c}/IMG_{s}_jpg.rf.{n:032x}.png", "{c}/s{s}/{n}.png", "{c}/images/s{s}/day{n}/a.png"],
)
def test_what_names_state_holds_though_the_pictures_differ(tmp_path, pattern):
    subjects = {pattern.format(c=n // 3 % 2, s=n // 3, n=n): n // 3 for n in range(60)}
    path = write(tmp_path / "images", {name: picture(n) for n, name in enumerate(subjects)})
    found, data = sides(path)
    assert len({(subjects[name], side) for name, side in found.items()}) == 20
    assert data.name.family_count == 20 and len(set(data["test"].groups)) == len(data["test"]) / 3


@pytest.mark.parametrize("pattern", ["{c}/batch{s}/{n}.png", "{c}/image_jpg.rf.{n:032x}.png"])
def test_a_few_folders_or_one_name_for_all_are_no_subjects(tmp_path, pattern):
    images = {pattern.format(c=n % 2, s=n % 3, n=n): picture(n) for n in range(60)}
    data = sides(write(tmp_path / "images", images))[1]
    assert data.name.families_digest is None and list(data.counts.sum()) == [42, 6, 12]


def test_a_copy_joins_two_named_groups(tmp_path):
    images = {f"{n}.png": picture(n) for n in range(60)} | {"4.png": copy_of(picture(0), 1)}
    path = write(tmp_path / "images", images)
    rows = [f"{n}.png,c{n % 2},p{n // 2}" for n in range(60)]
    (path / "labels.csv").write_text("\n".join(["image,label,patient", *rows]))
    data = open_dataset(resolve(path, group="patient"), SMALL)
    group = {n: g for s in data.splits.values() for n, g in zip(s.paths, s.groups, strict=True)}
    assert group["1.png"] == group["5.png"] and len(set(group.values())) == 29


def test_only_close_links_join_large_groups():
    labels, each = np.arange(120) % 2, np.arange(120)
    between = np.array([(0, 12, 0.9), (24, 36, 0.2)], links.LINK)
    found, crowded = families.gather(labels, each, each // 12, [], between)
    assert [list(rows) for rows in families.members(found)] == [[24, 36]] and not crowded


def test_a_chain_through_a_class_is_cut_at_its_longest_links():
    labels, each = np.repeat([0, 1], 40), np.arange(80)
    lengths = np.where(each[:39] % 10 == 9, 0.6, 0.3)
    chain = np.rec.fromarrays([each[:39], each[1:40], lengths], dtype=links.LINK)
    pair = np.array([(50, 51, 0.99)], links.LINK)
    found, crowded = families.gather(labels, each, each, [], np.concatenate([chain, pair]))
    assert list(map(len, families.members(found))) == [10, 10, 10, 10, 2] and crowded == [0]


@given(st.integers(0, 1000))
def test_every_class_reaches_every_side_though_families_mix_classes(seed):
    rng = np.random.default_rng(seed)
    labels, numbers = np.r_[[0] * 60, [1] * 3, [2] * 4, 3], np.arange(68)
    numbers[60:] = rng.choice(60, 8, replace=False)
    found = divide(labels, [rng.bytes(32) for _ in labels], numbers, [0.2, 0.1], seed)
    assert [set(found[labels == label]) for label in range(4)] == [{0, 1, 2}] * 3 + [{0}]
    assert (found == found[numbers]).all()


def test_the_search_by_cells_finds_what_comparing_every_pair_does(monkeypatch):
    rng = np.random.default_rng(0)
    vectors = np.repeat(rng.normal(size=(500, 64)), 4, axis=0) + 0.3 * rng.normal(size=(2000, 64))
    monkeypatch.setattr(links, "IMAGES_A_CELL", 40)
    found = families.joined(np.arange(2000), links=links.close_pairs(vectors))
    assert (found == np.arange(2000) // 4 * 4).mean() > 0.99


@given(st.lists(st.integers(0, 9), min_size=1))
def test_packed_families_come_back(numbers):
    back = families.unpack(families.pack(np.array(numbers)), len(numbers))
    assert back.tolist() == [numbers.index(number) for number in numbers]


def test_a_stored_name_gives_its_split_in_another_cache_and_under_other_names(
    tmp_path, monkeypatch
):
    images = {f"{n // 3 % 2}/s{n // 3}/{n}.png": picture(n) for n in range(60)}
    then = resolve(write(tmp_path / "then", images)).with_(searched=True, mirror_changes_label=True)
    digest = open_dataset(then, SMALL).split_digest
    monkeypatch.setenv("CNNVIT_CACHE", str(tmp_path / "another"))
    flat = write(tmp_path / "now", {f"{n // 3 % 2}/{n}.png": picture(n) for n in range(60)})
    now = resolve(flat, [DataName.model_validate_json(then.model_dump_json())])
    assert (now.families_digest, now.mirror_changes_label) == (then.families_digest, True)
    assert open_dataset(now, SMALL).split_digest == digest and now.path == str(flat)
    assert all((flat / name).is_file() for name in now.family_examples[0])
    assert resolve(flat, [then.with_(searched=False)]).families_digest is None


def test_a_run_is_told_every_problem_of_the_audit(tmp_path):
    names = [f"{top}/{c}" for top, count in (("train", 9), ("test", 2)) for c in "ab" * count]
    images = {f"{name}/{n}.png": picture(n) for n, name in enumerate([*names, "train/lone"])}
    images |= {"test/a/leak.png": picture(0), "train/a/twice.png": picture(1)}
    path = write(tmp_path / "images", images)
    (path / "train/a/empty.png").touch()
    found = cnnvit.audit_data(path, image_size=8)
    with pytest.raises(Refusal, match=r"(?s)empty\.png.*--skip-broken"):
        resolve(path)
    doubts = resolve(path, skip_broken=True).doubts
    named = ["empty.png", "leak.png", "twice.png", "lone", "b (11)"]
    assert len(doubts) == found.problems["problem"].nunique() == len(named)
    for doubt, name in zip(doubts, named, strict=True):
        assert name in doubt and doubt in " ".join(repr(found).split())
    assert found.counts.loc["lone"].tolist() == [1, 0, 0]


def test_a_class_that_repeats_the_others_stops_a_run(tmp_path):
    images = {f"{top}{n % 2}/{n}.png": picture(n) for n in range(20) for top in ("", "my cells/")}
    path = write(tmp_path / "images", images)
    with pytest.raises(Refusal, match="--exclude 'my cells'"):
        resolve(path)
    assert "exclude='my cells'" in pretty(cnnvit.audit_data(path, image_size=8))
    assert resolve(path, exclude="my cells").class_names == ("0", "1")


def test_the_pictures_of_an_audit_leave_nothing_out(tmp_path):
    images = {f"c{n % 45}/{n}.png": picture(n) for n in range(180)}
    images |= {f"c{n + 1}/copy.png": picture(n) for n in range(25)}
    found = cnnvit.audit_data(write(tmp_path / "images", images), image_size=8)
    assert len(found.contact_sheet().axes[0].get_yticklabels()) == 45
    assert sum(len(axis.images) for axis in found.show_conflicts().axes) == 50
    sheet = found.show_families().axes[0].images[0].get_array()
    assert np.array_equal(sheet[:8, :8], sheet[:8, 9:17]) and sheet[:8, :8].std() > 0


@pytest.mark.skipif("CNNVIT_TEST_DATA" not in os.environ, reason="CNNVIT_TEST_DATA is not set")
def test_published_trashnet_keeps_its_split():
    records = ROOT / "reports/trashnet/records"
    known = DataName(**json.loads((records / "datasets.json").read_bytes())["datasets"][0])
    recipe = cnnvit.load_study("trashnet").recipe.model_copy(update={"image_size": 8})
    name = resolve(Path(os.environ["CNNVIT_TEST_DATA"]) / "photos/trashnet.zip", [known])
    then = json.loads(next(records.glob("*/complete.json")).read_bytes())["data"]["split_digest"]
    assert open_dataset(name, recipe).split_digest == then


def test_published_data_is_split_without_regard_to_copies(tmp_path, monkeypatch):
    images = {f"{n % 2}/{n}-{k}.png": copy_of(picture(n), k) for n in range(20) for k in (0, 7)}
    own = resolve(path := write(tmp_path / "images", images))
    monkeypatch.setattr("cnnvit.study.datasets.PUBLISHED", (own.digest,))
    published = resolve(path)
    assert (own.family_count, published.family_count, published.families_digest) == (20, 0, None)
    assert open_dataset(own, SMALL).split_digest != open_dataset(published, SMALL).split_digest
