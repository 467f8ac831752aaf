"""Labels from tables, Roboflow's exports and Parquet, each against the same images in folders."""

import io
import json
import shutil

import numpy as np
import pandas as pd
import pillow_heif
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import audit, picture
from PIL import Image, ImageDraw

import cnnvit
from cnnvit.cli import main
from cnnvit.data.pixels import decode
from cnnvit.errors import Refusal
from cnnvit.study.recipe import Recipe

CLASSES = ["NA", "crème brûlée", "dog"]
ROWS = [(f"{n:03}", CLASSES[n % 3]) for n in range(1, 31)]
SPLITS = ["train"] * 18 + ["valid"] * 6 + ["test"] * 6


def save(root, name_of, rows=ROWS):
    for place, (name, label) in enumerate(rows):
        (file := root / name_of(name, label, SPLITS[place])).parent.mkdir(
            parents=True, exist_ok=True
        )
        picture(int(name)).save(file)
    return root


@pytest.fixture(scope="module")
def wanted(tmp_path_factory):
    """The digests of class folders, without splits and with them."""
    flat = save(tmp_path_factory.mktemp("flat"), lambda n, label, _: f"{label}/{n}.png")
    split = save(tmp_path_factory.mktemp("split"), lambda n, label, s: f"{s}/{label}/{n}.png")
    return audit(flat)["digest"], audit(split)["digest"]


@pytest.fixture
def root(tmp_path):
    return save(tmp_path / "set", lambda n, *_: f"images/{n}.png")


def lines(form, header="", rows=ROWS):
    each = (
        form.format(n=n, i=int(n), label=label, s=s)
        for (n, label), s in zip(rows, SPLITS, strict=False)
    )
    return header + "".join(f"{line}\n" for line in each)


PLAIN = lines("{n}.png,{label}", "file,label\n")
SAVED = {
    "commas": PLAIN.encode(),
    "semicolons and decimal commas": lines("{n}.png;{i},5;{label}", "Bild;kg;Art\r\n").encode(
        "cp1252"
    ),
    "tabs in UTF-16": lines("{n}\t{label}", "id\tkind\n").encode("utf-16"),
    "spaces": lines("images/{n}.png  {label}").encode(),
    "a mark, a title and empty rows": f"Labels 2026,\n,\n\n{PLAIN},\n,\n".encode("utf-8-sig"),
    "a title with a comma": f"Photos, labelled\n{PLAIN}".encode(),
    "a row of units": lines(
        "{n}.png,{i}.5,{i}.1,{label}", "file,mass,size,label\n,kg,cm,\n"
    ).encode(),
    "no header": lines("{label},{n}.PNG").encode(),
    "stray spaces": lines(' {n}.png , "{label}" ', " file , label \n").encode(),
    "Windows paths": lines(r"C:\Users\me\Pictures\{n}.png,{label}", "path,label\n").encode(),
    "lost zeros": lines("{i},{label}", "id,label\n").encode(),
    "floats, after row numbers": lines("{i},{i}.0,{label}", ",id,label\n").encode(),
    "a repeated header and rows": (PLAIN + PLAIN).encode(),
    "a class's number too": pd.read_csv(io.StringIO(PLAIN), na_filter=False)
    .assign(class_id=lambda table: table.index % 3, dark=False)
    .to_csv()
    .encode(),
}


@pytest.mark.parametrize("way", SAVED)
def test_a_table_as_people_save_it_gives_the_folders_digest(way, root, wanted):
    (root / "labels.csv").write_bytes(SAVED[way])
    found = audit(root)
    assert (found["digest"], found["classes"], found["skipped"]) == (wanted[0], CLASSES, 0)


def test_every_door_takes_the_table_its_folder_or_a_zip(root, wanted, tmp_path, capsys):
    (table := root / "notes/labels.txt").parent.mkdir()
    table.write_text(lines("../images/{n}.png,{label},{s}", "file,label,part\n"), "utf-8")
    zipped = shutil.make_archive(tmp_path / "z", "zip", tmp_path, "set")
    assert [audit(path)["digest"] for path in (table, root, zipped)] == [wanted[1]] * 3
    data = cnnvit.load_data(table, Recipe())
    assert sorted(data["test"].paths) == [str(root / f"images/{n}.png") for n, _ in ROWS[24:]]
    capsys.readouterr()
    assert main(["data", zipped, "--label", "LABEL", "--exclude", "dog", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["classes"] == CLASSES[:2]


def test_a_table_for_each_split_among_a_competitions_other_files(tmp_path, wanted):
    rows = list(zip(ROWS, SPLITS, strict=True))
    root = save(tmp_path, lambda n, _, s: f"{s}_images/{int(n) % (18 if s == 'train' else 6)}.png")
    for split in set(SPLITS):
        own = [(int(n) % SPLITS.count(s), label) for (n, label), s in rows if s == split]
        (root / f"{split}Labels.csv").write_text(lines("{n},{label}", "id,label\n", own), "utf-8")
    (root / "sample_submission.csv").write_text("id,label\n0,dog\n1,dog\n")
    assert audit(root)["digest"] == wanted[1]


@pytest.mark.parametrize("name", ["_classes.csv", "metadata.csv", "metadata.jsonl"])
def test_roboflows_and_hugging_faces_layouts(name, tmp_path, wanted):
    root = save(tmp_path, lambda n, _, s: f"{s}/{n}.png")
    table = pd.DataFrame([(f"{n}.png", label) for n, label in ROWS], columns=["file_name", "kind"])
    if name == "_classes.csv":
        table = pd.get_dummies(table, columns=["kind"], prefix="", prefix_sep=" ", dtype=int)
    for split, own in table.groupby(np.array(SPLITS)):
        text = (
            own.to_json(orient="records", lines=True) if "json" in name else own.to_csv(index=False)
        )
        (root / split / name).write_text(text, "utf-8")
    assert audit(root)["digest"] == wanted[1]
    if name == "_classes.csv":
        for n in (98, 99):
            picture(n).save(root / f"train/{n}.png")
        with (root / "train" / name).open("a") as file:
            file.write("98.png, 0, 0, 0\n99.png, 1, 0, 1\n")
        found = audit(root)
        assert found["digest"] == wanted[1]
        assert found["skipped_files"] == {
            "images of several classes": ["train/99.png: NA, dog"],
            "images without a class": ["train/98.png"],
        }


@pytest.mark.parametrize("kind", ["names", "indexes", "zipped"])
def test_parquet_under_any_column_names(kind, tmp_path, wanted):
    cells = []
    for name, _ in ROWS:
        picture(int(name)).save(png := io.BytesIO(), "png")
        cells.append({"bytes": png.getvalue(), "path": None})
    labels = [label if kind == "names" else CLASSES.index(label) for _, label in ROWS]
    about = {"info": {"features": {"dish": {"names": CLASSES}} if kind != "names" else {}}}
    columns = {"photo": cells, "dish": labels, "weight": np.arange(30) / 7}
    table = pa.table(columns, metadata={"huggingface": json.dumps(about)})
    (tmp_path / "set/data").mkdir(parents=True)
    for split, start, count in (("train", 0, 18), ("validation", 18, 6), ("test", 24, 6)):
        pq.write_table(table.slice(start, count), tmp_path / f"set/data/{split}-0-of-1.parquet")
    path = tmp_path / "set"
    path = shutil.make_archive(path, "zip", path) if kind == "zipped" else path
    assert (audit(path)["digest"], audit(path)["classes"]) == (wanted[1], CLASSES)
    assert audit(path, exclude="NA")["counts"] == {"train": 12, "validation": 4, "test": 4}


def test_what_has_no_partner_is_listed_and_stops_nothing(root, wanted, capsys):
    picture(77).save(root / "images/extra.png")
    (root / "labels.csv").write_text(PLAIN.replace("label\n", "label\ngone,dog\n"), "utf-8")
    found = audit(root)
    assert found["digest"] == wanted[0]
    assert found["skipped_files"] == {
        "rows without a file": ["labels.csv, line 2: gone"],
        "images without a row": ["images/extra.png"],
    }
    assert main(["data", str(root)]) == 0
    listed = pd.read_csv(capsys.readouterr().out.splitlines()[-1].removeprefix("The whole list: "))
    assert {"images/extra.png", "labels.csv, line 2: gone"} < set(listed["item"])


@pytest.mark.parametrize(
    ("text", "keys", "told"),
    [
        (
            lines("{n},{label},{s}x", "id,dish,shop\n"),
            {},
            r"(?s)dish  3 values: .*dog.*shop.*--label",
        ),
        (PLAIN, {"label": "lable"}, "no column 'lable'. Did you mean 'label'"),
        (PLAIN, {"exclude": "dgo"}, "no image has the label 'dgo'"),
        (PLAIN.replace(".png", ".jpg", 20), {}, "20 of the 30 rows of labels.csv name no image"),
        (PLAIN.replace(".png", ".jpg"), {}, "No column of labels.csv names its images"),
        (PLAIN.replace("dog", "dog, wet", 1), {}, "line 3, has more cells"),
        (lines("{n},{label},{s}", "id,label,split\n").replace("test", "x"), {}, "the split 'x'"),
        (lines("{n},{label},{s},a", "id,label,split,by\n"), {"group": "by"}, "part 1 group"),
    ],
)
def test_what_is_ambiguous_or_wrong_is_refused_with_its_cause(root, text, keys, told):
    (root / "labels.csv").write_text(text, "utf-8")
    with pytest.raises(Refusal, match=told):
        audit(root, **keys)


def test_a_row_never_takes_a_namesake_from_another_folder(tmp_path):
    root = save(tmp_path, lambda n, label, _: f"{label}/{int(n) // 3}.png")
    rows = [(f"{label}/{int(n) // 3}.png", label.upper()) for n, label in ROWS]
    (table := root / "labels.csv").write_text("".join(f"{a},{b}\n" for a, b in rows), "utf-8")
    for label in CLASSES[1:]:
        (root / label / "4.png").unlink()
    found = audit(table)
    assert len(found["skipped_files"]["rows without a file"]) == 2
    assert sum(found["class_counts"]["NA"].values()) == 10


def test_class_folders_beside_a_table_are_never_overruled_in_silence(tmp_path, wanted):
    root = save(tmp_path, lambda n, label, _: f"{label}/{n}.png")
    (root / "list.csv").write_text(lines("{n}.png,{i}", "file,size\n"), "utf-8")
    assert audit(root)["digest"] == wanted[0]
    (root / "list.csv").write_text(lines("{n}.png,{s}x", "file,label\n"), "utf-8")
    with pytest.raises(Refusal, match=r"(?s)label .*folder .*--label"):
        audit(root)
    assert audit(root, label="folder")["digest"] == wanted[0]
    assert audit(root, label="label")["classes"] == ["testx", "trainx", "validx"]


@pytest.mark.parametrize(
    "place",
    ["{label}/{n}.bmp", "{label}/{n}_mask.png", "{label}/masks/{n}.png", "masks/{label}/{n}.png"],
)
@pytest.mark.parametrize("kind", ["mask", "thumbnail"])
def test_masks_and_thumbnails_are_left_out_and_named(place, kind, tmp_path, wanted):
    root = save(tmp_path, lambda n, label, _: f"{label}/{n}.png")
    for n, label in ROWS:
        ImageDraw.Draw(mask := Image.new("L", (64, 48))).ellipse([0, 0, int(n), 20], 255)
        (file := root / place.format(n=n, label=label)).parent.mkdir(parents=True, exist_ok=True)
        (mask if kind == "mask" else picture(int(n)).resize((24, 18))).save(file)
    found = audit(root)
    assert (found["digest"], found["skipped_by_reason"]) == (wanted[0], {"masks or thumbnails": 30})


def test_a_class_of_people_in_masks_is_kept(tmp_path):
    root = save(tmp_path, lambda n, *_: f"{['mask', 'no_mask'][int(n) % 2]}/{int(n) // 2}.png")
    picture(99).save(root / "mask/1.jpg")
    assert sum(audit(root)["counts"].values()) == 31


@pytest.mark.parametrize("kind", ["heic", "avif"])
@pytest.mark.parametrize("turned", [False, True])
def test_phone_formats_come_upright(kind, turned):
    upright, exif, file = picture(0), Image.Exif(), io.BytesIO()
    exif[0x0112] = 6 if turned else 1
    stored = upright.rotate(90, expand=True) if turned else upright
    if kind == "heic":
        stored.info["exif"] = exif.tobytes()
        pillow_heif.encode(
            "RGB", stored.size, stored.tobytes(), file, quality=95, exif=exif.tobytes()
        )
    else:
        stored.save(file, "avif", quality=95, exif=exif)
    assert np.abs(decode(io.BytesIO(file.getvalue())) - np.asarray(upright, int)).mean() < 4


def listed(root, name, form, wanted):
    rows = [row for row, split in zip(ROWS, SPLITS, strict=True) if split in wanted]
    (root / name).write_text(lines(form, rows=rows), "utf-8")


@pytest.mark.parametrize("form", ["{label}/{n}", "{n}.png\t{label}"])
def test_a_given_test_set_is_kept_whatever_its_tables_are_called(form, tmp_path):
    root = save(tmp_path, lambda n, label, _: f"{label}/{n}.png" if "/" in form else f"{n}.png")
    listed(root, "train_val.txt", form, ["train", "valid"])
    listed(root, "testset.txt", form, ["test"])
    listed(root, "all.txt", form, SPLITS)
    test = cnnvit.load_data(root, Recipe())["test"]
    assert sorted(path[-7:-4] for path in test.paths) == [name for name, _ in ROWS[24:]]


def test_split_folders_under_other_names_are_no_classes(tmp_path, wanted):
    root = save(tmp_path, lambda n, label, s: f"seg_{s}/seg_{s}/{label}/{n}.png")
    save(root, lambda n, *_: f"seg_pred/seg_pred/{n}.png", ROWS[:2])
    assert audit(root)["digest"] == wanted[1]


def test_row_numbers_never_stand_in_for_names_that_fit_no_file(root):
    text = "".join(f"{31 - int(n)},{n}.jpg,{label}\n" for n, label in ROWS)
    for header in ("id", ""):
        (root / "labels.csv").write_text(f"{header},file,label\n{text}", "utf-8")
        with pytest.raises(Refusal, match=r"could be the image|No column of labels\.csv"):
            audit(root)


def test_the_group_may_be_in_a_second_table(root):
    (root / "labels.csv").write_text(PLAIN, "utf-8")
    (root / "about.csv").write_text(
        "file,lesion_id\n" + "".join(f"{n},{int(n) // 2}\n" for n, _ in ROWS)
    )
    assert "30 images share its 16 values" in "".join(audit(root)["notes"])
    data = cnnvit.load_data(root, Recipe(), group="lesion_id")
    assert sum(len(set(split.groups)) for split in data.splits.values()) == 16


def test_labels_that_may_be_no_class_are_pointed_out(root):
    labels = ["1", "1.0", "#N/A", "cat", "Cat", "dog", "cat dog", "?"] * 4
    (root / "labels.csv").write_text(
        lines(
            "{n},{label}",
            "id,label\n",
            [(n, own) for (n, _), own in zip(ROWS, labels, strict=False)],
        )
    )
    found = audit(root)
    assert found["classes"] == ["1", "?", "Cat", "cat", "cat dog", "dog"]
    assert [note.split(" may")[0].split(" differ")[0] for note in found["notes"][-3:]] == [
        "'Cat', 'cat'",
        "'?'",
        "'cat dog'",
    ]
