"""Layouts that could be misread: each is read rightly, or stops with flags that then work."""

import io
import json
import os
import re
import shlex
import struct
import sys
import tracemalloc
import zipfile
from collections import Counter

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import audit, picture
from hypothesis import given, strategies as st
from PIL import Image

from cnnvit.data.pixels import decode
from cnnvit.data.sources import source
from cnnvit.data.sources.detect import find_source
from cnnvit.data.sources.names import spelling
from cnnvit.errors import Refusal
from cnnvit.study.schema import Reading

CELLS = ["blast", "lymphocyte", "monocyte"]


def encoded(image, kind="png", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def fill(root, folders, count=3):
    """Returns the images' paths, whose file names all differ."""
    names = []
    for folder in folders:
        (root / folder).mkdir(parents=True, exist_ok=True)
        for _ in range(count):
            names.append(f"{folder}/img{len(names)}.png")
            picture(len(names)).save(root / names[-1])
    return names


def read(path, **keys):
    return find_source(path, Reading(**keys))[1]()


def column(found, field):
    """By each image's name."""
    values = {}
    for split, part in found.parts.items():
        each = {
            "label": [found.classes[label] for label in part.labels],
            "group": part.groups,
            "split": [split] * len(part.names),
        }
        values |= zip(part.names, each[field], strict=True)
    return values


def remedies(found):
    """Each set of flags that the one stop offers, as `read` takes them."""
    (stop,) = found.notes.stops
    offers = [shlex.split(flags) for flags in re.findall(r"add (--.*?)\.(?: |$)", stop)]
    return [dict(zip([w[2:] for w in words[::2]], words[1::2], strict=True)) for words in offers]


def table(root, **columns):
    pd.DataFrame(columns).to_csv(root / "labels.csv", index=False)


@pytest.mark.parametrize(
    ("outer", "form"),
    [
        (["Patient_00", "Patient_01"], "{outer}/{cell}"),
        (["10253", "10254", "10255", "10256"], "{outer}/{cell}"),
        (["ann", "bob", "cy", "di"], "{outer}/{cell}"),
        (["P1", "P2", "P3", "P4"], "{outer}/visit 1/{cell}"),
    ],
)
def test_patient_folders_stop_and_both_remedies_work(tmp_path, outer, form):
    folders = [form.format(outer=name, cell=cell) for name in outer for cell in CELLS]
    names = fill(tmp_path, folders[:-1])  # the last patient lacks a class
    by_inner, by_outer = (read(tmp_path, **keys) for keys in remedies(read(tmp_path)))
    assert column(by_inner, "label") == {name: name.split("/")[-2] for name in names}
    assert column(by_inner, "group") == {name: name.split("/")[0] for name in names}
    assert by_outer.classes == outer
    assert not by_inner.notes.stops and not by_outer.notes.stops
    grouped = read(tmp_path, group="folder")
    assert grouped.notes.stops if outer[0] == "ann" else grouped.classes == CELLS


def test_patients_with_one_class_each_inside_given_splits(tmp_path):
    splits = ["train"] * 4 + ["test"] * 2
    names = fill(tmp_path, [f"{split}/case{n}/{n % 2}" for n, split in enumerate(splits)])
    assert read(tmp_path).notes.stops
    found = read(tmp_path, group="folder")
    for place, field in enumerate(["split", "group", "label"]):
        assert column(found, field) == {name: name.split("/")[place] for name in names}


@pytest.mark.parametrize("form", ["{c}/clip_{n}", "{c}/{c}{n}x/{c}-left", "set/{c}/images/{c}-{n}"])
@pytest.mark.parametrize("classes", [["bus", "car", "train"], ["a", "b", "c", "d", "e"]])
def test_the_folders_below_each_class_are_its_groups(tmp_path, form, classes):
    fill(tmp_path, [form.format(c=c, n=n) for c in classes for n in range(3)], 2)
    assert not read(tmp_path).notes.stops
    found = read(tmp_path, group="folder")
    assert found.classes == classes and not found.notes.stops
    groups = {name.rpartition("/")[0]: group for name, group in column(found, "group").items()}
    assert len(set(groups.values())) == (3 if "clip" in form else 3 * len(classes))
    assert all(group in folder.split("/") for folder, group in groups.items())


def test_folders_are_groups_beside_a_table_too_and_must_be_there(tmp_path):
    names = fill(tmp_path / "a", ["p1", "p2", "p3"], 4)
    table(tmp_path / "a", file=names, label=["ill", "well"] * 6)
    assert column(read(tmp_path / "a", group="folder"), "group") == {n: n[:2] for n in names}
    fill(tmp_path / "b", ["cat", "dog"])
    with pytest.raises(Refusal, match="no folders to take as groups"):
        read(tmp_path / "b", group="folder")


@pytest.mark.parametrize("name", ["no_label", "Unlabeled", "_unsorted", "to be labelled"])
@pytest.mark.parametrize("has_table", [False, True])
def test_unlabelled_images_stop_and_both_remedies_work(tmp_path, name, has_table):
    classes = sorted(["cat", "unknown", name])
    names = fill(tmp_path, ["images"], 9) if has_table else fill(tmp_path, classes)
    if has_table:
        table(tmp_path, file=names, kind=classes * 3)
    without, confirmed = (read(tmp_path, **keys) for keys in remedies(read(tmp_path)))
    assert (without.classes, confirmed.classes) == (["cat", "unknown"], classes)
    assert not without.notes.stops and not confirmed.notes.stops


@pytest.mark.parametrize(
    ("folders", "file"),
    [
        (["batch_1", "batch_2"], None),
        (["monday", "tuesday"], "labels.xls"),
        (["2026-01-05", "2026-01-06"], "labels.json"),
        (["box1", "box2"], "labels.csv"),
    ],
)
def test_batches_whose_labels_cannot_be_read_stop(tmp_path, folders, file):
    fill(tmp_path, folders)
    if file:
        (tmp_path / file).write_text("name,label\nother.jpg,cat\n")
    (keys,) = remedies(read(tmp_path))
    confirmed = read(tmp_path, **keys)
    assert confirmed.classes == folders and not confirmed.notes.stops


@pytest.mark.parametrize("classes", [["0", "1"], ["n0144", "n0162"], ["cat", "dog"]])
def test_class_folders_beside_an_unrelated_table_do_not_stop(tmp_path, classes):
    fill(tmp_path, classes)
    (tmp_path / "about.csv").write_text("camera,lens\nx,y\n")
    assert not read(tmp_path).notes.stops


def test_a_workbook_labels_batch_folders_and_its_sheets_may_be_splits(tmp_path):
    names = fill(tmp_path, ["batch_1", "batch_2"], 6)
    rows = pd.DataFrame({"Photo": [name[8:] for name in names], "Grade": [1, 2, "NA"] * 4})
    wanted = dict(zip(names, map(str, rows["Grade"]), strict=True))
    rows.to_excel(path := tmp_path / "labels.xlsx", index=False, startrow=2, startcol=1)
    (tmp_path / "~$labels.xlsx").write_bytes(b"Excel's lock")
    for given_path in (tmp_path, path):
        found = read(given_path)
        assert column(found, "label") == wanted and not found.notes.stops
    with pd.ExcelWriter(path) as book:
        pd.DataFrame({"About": ["Graded in May"]}).to_excel(book, sheet_name="Notes")
        rows[:9].to_excel(book, sheet_name="Train", index=False)
        rows[9:].to_excel(book, sheet_name="Test", index=False)
    assert list(column(read(tmp_path), "split").values()) == ["train"] * 9 + ["test"] * 3
    path.write_bytes(path.read_bytes()[:500])
    with pytest.raises(Refusal, match=r"labels\.xlsx cannot be read"):
        read(tmp_path)


@pytest.mark.parametrize("name", ["thumbs", "Thumbnails", "mask", "predator", "dev board", "val"])
def test_a_name_alone_drops_no_class(tmp_path, name):
    fill(tmp_path, classes := sorted(["fist", "train", name]))
    picture(0).save(tmp_path / "cover.png")
    assert Counter(column(read(tmp_path), "label").values()) == dict.fromkeys(classes, 3)


def test_thumbnails_inside_a_class_are_left_out_whatever_their_names(tmp_path):
    fill(tmp_path, ["cat", "dog", "cat/thumbnails"])
    assert len(read(tmp_path).notes.skipped[source.COMPANIONS]) == 3


@pytest.mark.parametrize("labels", [["bus", "test tube", "train"], ["0", "1", "2"]])
@pytest.mark.parametrize("splits", [[""], ["train/", "test/"]])
def test_classes_named_like_splits_beside_a_table(tmp_path, labels, splits):
    names = fill(tmp_path, [s + c for s in splits for c in ("bus", "test tube", "train")], 2)
    own = np.tile(np.repeat(labels, 2), len(splits))
    table(tmp_path, image=names, label=own, owner=[f"o{n}" for n in range(len(names))])
    wanted = {name: name.split("/")[0] if splits[0] else source.UNSPLIT for name in names}
    for path in (tmp_path, tmp_path / "labels.csv"):
        found = read(path, group="owner")
        assert column(found, "split") == wanted and len(found.classes) == 3


def test_classes_that_are_all_named_like_splits_can_be_confirmed(tmp_path):
    fill(tmp_path, ["test tube", "train"])
    with pytest.raises(Refusal, match="add --label folder"):
        read(tmp_path)
    assert read(tmp_path, label="folder").classes == ["test tube", "train"]


def test_labels_are_not_taken_for_splits_or_for_placeholders(tmp_path):
    table(tmp_path, image=fill(tmp_path, ["images"], 4), label=["test", "train"] * 2)
    assert read(tmp_path).classes == ["test", "train"]
    shard(tmp_path / "signs.parquet", [-1, 1, 1])
    assert read(tmp_path / "signs.parquet").classes == ["-1", "1"]


def test_a_group_is_one_in_any_spelling(tmp_path):
    wide = "\uff30\uff17"
    groups = ["P7", "p7", "P 7", wide, "1", "1.0", "01", "\uff11", "1.1", "1.10", "10", ""]
    table(tmp_path, file=fill(tmp_path, ["images"], 12), label=["a", "b"] * 6, patient=groups)
    found = list(column(read(tmp_path, group="patient"), "group").values())
    assert found == ["P7"] * 4 + ["1"] * 4 + ["1.1", "1.10", "10", ""]
    rows = pd.read_csv(tmp_path / "labels.csv", dtype=str)
    rows.assign(split=["test"] + ["train"] * 11).to_csv(tmp_path / "labels.csv", index=False)
    with pytest.raises(Refusal, match="part 1 group, such as 'P7'"):
        read(tmp_path, group="patient")


@given(st.integers(0, 10**20), st.integers(0, 10**20))
def test_numbers_are_spelt_alike_only_if_they_are_equal(a, b):
    assert spelling(f"00{a}.0") == spelling(str(a)) != spelling(f"{a} {b}") != spelling(f"{a}{b}")
    assert (spelling(str(a)) == spelling(str(b))) == (a == b)


@pytest.mark.parametrize(
    ("counts", "wanted"),
    [
        ({"ripe": 9, "RIPE": 1, "raw": 5}, {"ripe": 10, "raw": 5}),
        ({"too ripe": 3, "too\u00a0 ripe": 2, "1": 2, "01": 2}, {"too ripe": 5, "1": 4}),
        ({"A": 8, "a": 2, "Aa": 4, "AA": 4}, {"A": 8, "a": 2, "Aa": 4, "AA": 4}),
    ],
)
def test_a_rare_spelling_of_a_label_joins_the_common_one_and_that_is_said(tmp_path, counts, wanted):
    labels = list(Counter(counts).elements())
    table(tmp_path, file=fill(tmp_path, ["images"], len(labels)), label=labels)
    found = read(tmp_path)
    assert Counter(column(found, "label").values()) == wanted
    said = "".join(found.notes.told)
    assert all((repr(label) in said) for label in counts.keys() - wanted.keys())


@pytest.mark.parametrize("classes", ["αβ", "дж", "犬猫", "éü"])
def test_utf8_is_never_taken_for_another_encoding(tmp_path, classes):
    table(tmp_path, image=fill(tmp_path, ["images"], 20), label=list(classes) * 10)
    assert read(tmp_path).classes == list(classes)


@pytest.mark.parametrize(
    "form",
    [
        "/data/local-files/?d=photos%5Cmy%20set%5C{}",
        "/data/local-files/?d={}",
        "https://example.org/photos/my%20set/{}?token=a/b",
    ],
)
def test_a_cell_may_be_an_address(tmp_path, form):
    names = fill(tmp_path, ["photos/my set"], 6)
    cells = [form.format(name.rpartition("/")[2]) for name in names]
    table(tmp_path, id=range(6), image=cells, choice=["ok", "bad"] * 3)
    assert column(read(tmp_path), "label") == dict(zip(names, ["ok", "bad"] * 3, strict=True))


@pytest.mark.skipif(sys.platform != "linux", reason="other systems allow no such name")
def test_names_that_are_not_utf8_are_read(tmp_path):
    fill(tmp_path, [os.fsdecode(b"cr\xe8me"), "tea"], 6)
    picture(99).save(tmp_path / "tea" / os.fsdecode(b"th\xe9.png"))
    found = audit(tmp_path)
    assert found["classes"] == ["crème", "tea"] and sum(found["counts"].values()) == 13


def shard(path, labels, names=None):
    cells = [{"bytes": encoded(picture(n))} for n in range(len(labels))]
    about = {"info": {"features": {"label": {"names": names}} if names else {}}}
    rows = pa.table({"image": cells, "label": labels}, metadata={"huggingface": json.dumps(about)})
    pq.write_table(rows, path)


def test_each_parquet_file_names_its_own_classes(tmp_path):
    shard(tmp_path / "train-0.parquet", [0, 1, 2], ["fox", "cat", "dog"])
    shard(tmp_path / "train-1.parquet", [0, 1], ["dog", "fox"])
    shard(tmp_path / "test.parquet", [0, 1, -1], ["cat", "fox"])
    found = read(tmp_path)
    assert found.classes == ["fox", "cat", "dog"]
    assert " ".join(column(found, "label").values()) == "fox cat dog dog fox cat fox"


@pytest.mark.parametrize(
    "splits",
    [
        {"train": "train", "dev": "validation", "eval": "test"},
        {"training": "train", "evaluation": "test"},
        {"train": "train", "eval": "validation", "test": "test"},
    ],
)
def test_every_parquet_file_is_read_or_listed_and_numbers_are_labels(tmp_path, splits):
    for name in [*splits, "extra"]:
        shard(tmp_path / f"{name}-00000-of-00001.parquet", [2002, 30, 1001])
    found = read(tmp_path)
    assert found.classes == ["30", "1001", "2002"]
    assert {name.split("-")[0]: own for name, own in column(found, "split").items()} == splits
    assert found.notes.skipped[source.NO_SPLIT] == ["extra-00000-of-00001.parquet"]
    assert "extra-00000" in found.notes.doubts[0]


@pytest.mark.parametrize(
    ("dtype", "kind", "low", "high", "depth"),
    [
        ("u2", "png", 0, 65535, 16),
        ("u2", "png", 0, 4095, 12),
        ("u2", "tiff", 0, 16383, 14),
        ("f4", "tiff", 0, 255, 8),
        ("f4", "tiff", 0, 3.999, 2),
        ("i4", "tiff", -4096, 4095, -13),
    ],
)
@pytest.mark.parametrize("form", ["folders", "parquet"])
def test_deep_grey_has_one_depth_for_the_set(tmp_path, dtype, kind, low, high, depth, form):
    ramp = np.random.default_rng(0).random((20, 30))
    middle = 0.501 if low else 0  # where the dark image has no negative value to show its sign
    shares = {"dark": middle + ramp * 0.007, "light": ramp}
    files = {
        name: encoded(Image.fromarray((low + share * (high - low)).astype(dtype)), kind)
        for name, share in shares.items()
    }
    if form == "parquet":
        rows = pa.table({"image": list(files.values()), "label": list(files)})
        pq.write_table(rows, tmp_path / "train.parquet")
    else:
        for name, content in files.items():
            (tmp_path / name).mkdir()
            (tmp_path / name / f"0.{kind}").write_bytes(content)
    found = read(tmp_path)
    assert found.depth == depth
    for name, load in zip(shares, found.parts[source.UNSPLIT].loaders, strict=True):
        np.testing.assert_allclose(load()[..., 0], shares[name] * 255, atol=1.1)
        assert np.array_equal(decode(io.BytesIO(files[name]), depth=depth), load())


def test_a_declared_depth_is_kept_and_a_lone_bright_pixel_is_named(tmp_path):
    fill(tmp_path, ["a", "b"])
    values = np.arange(600, dtype="u2").reshape(20, 30)
    Image.fromarray(values).save(tmp_path / "a/declared.tif", tiffinfo={281: 1023})
    assert read(tmp_path).depth is None
    for n in range(12):
        Image.fromarray(values + n).save(tmp_path / f"b/scan{n}.png")
    Image.fromarray(np.where(values, values, 65535).astype("u2")).save(tmp_path / "b/hot.png")
    found = read(tmp_path)
    assert found.depth == 16 and "b/hot.png has values up to 65535" in found.notes.doubts[0]
    assert np.array_equal(decode(tmp_path / "a/declared.tif", depth=16)[..., 0], values // 4)


def test_a_large_colour_profile_is_no_fault_but_an_endless_row_is():
    content = encoded(picture(0), icc_profile=bytes(15_000_000))
    assert np.array_equal(decode(io.BytesIO(content)), picture(0))
    with pytest.raises(ValueError, match="a side of 2,000,000 pixels"):
        decode(io.BytesIO(encoded(Image.new("1", (2_000_000, 1)))))


@pytest.mark.fault
@pytest.mark.parametrize("method", [zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
@pytest.mark.parametrize("fault", ["checksum", "size"])
def test_a_damaged_table_in_a_zip_is_refused_in_little_memory(tmp_path, method, fault):
    with zipfile.ZipFile(path := tmp_path / "z.zip", "w", method) as archive:
        for n in range(4):
            archive.writestr(f"img{n}.png", encoded(picture(n)))
        text = "".join(f"img{n}.png,{'ab'[n % 2]}\n" for n in range(4))
        archive.writestr("labels.csv", text.ljust(2**25 if fault == "size" else 0))
    data = bytearray(path.read_bytes())
    entry = data.rindex(b"PK\x01\x02")
    if fault == "size":
        struct.pack_into("<I", data, entry + 24, 100)
    else:
        assert len(list(read(path).parts[source.UNSPLIT].loaders)) == 4
        data[entry + 16] ^= 1
    path.write_bytes(data)
    tracemalloc.start()
    try:
        with pytest.raises(Refusal, match=r"labels\.csv is damaged"):
            read(path)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 2**23 or method == zipfile.ZIP_LZMA  # whose ratio is at most about 7,000
