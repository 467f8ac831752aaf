import io
import json
import os
import re
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
from helpers import audit, cpu, picture, variant
from PIL import Image

import cnnvit
from cnnvit.cli import main
from cnnvit.data.cache import prepare
from cnnvit.data.dataset import open_dataset
from cnnvit.data.pixels import decode
from cnnvit.data.sources import files
from cnnvit.errors import Refusal
from cnnvit.records.store import Store
from cnnvit.study.identity import plan_jobs
from cnnvit.study.recipe import Recipe
from cnnvit.study.schema import Reading
from cnnvit.training.attempt import train_run


def fill(root, counts):
    for folder, count in counts.items():
        (root / folder).mkdir(parents=True)
        for n in range(count):
            picture([n, *folder.encode()]).save(root / folder / f"{n}.png")
    return root


def opened(path, **recipe):
    return open_dataset(prepare(str(path), 32), Recipe(**recipe))


@pytest.fixture
def flat(tmp_path):
    return fill(tmp_path / "my photos", {"bus": 20, "train": 10})


def test_a_flat_folder_is_split_three_ways_by_class_and_seed(flat):
    data = opened(flat)
    counts = {name: np.bincount(split.labels).tolist() for name, split in data.splits.items()}
    assert data.classes == ["bus", "train"]
    assert counts == {"train": [14, 7], "validation": [2, 1], "test": [4, 2]}
    assert sorted(np.concatenate([split.rows for split in data.splits.values()])) == [*range(30)]
    assert data.split_digest == opened(flat).split_digest != opened(flat, split_seed=1).split_digest


def test_litter_names_and_zipping_change_nothing(flat, tmp_path):
    before = audit(flat)
    for name in (".ipynb_checkpoints/0.png", "__MACOSX/bus/0.png", "bus/._0.png", "cover.png"):
        (flat / name).parent.mkdir(parents=True, exist_ok=True)
        picture(0).save(flat / name)
    for name in (".DS_Store", "bus/Thumbs.db", "bus/notes.txt"):
        (flat / name).touch()
    (flat / "bus/0.png").rename(flat / "bus/Renamed é.PNG")
    (flat / "bus/circle").symlink_to(flat)
    after = audit(flat)
    (flat / "bus/circle").unlink()
    zipped = audit(Path(shutil.make_archive(tmp_path / "z", "zip", tmp_path, flat.name)))
    for found in (after, zipped):
        assert (found["skipped"], found["broken"]) == (7, {})
        assert all(found[key] == before[key] for key in ("digest", "classes", "counts"))


def test_a_renamed_class_keeps_the_digest_and_shows_its_new_name(flat):
    before = prepare(str(flat), 32)
    (flat / "bus").rename(flat / "coach")
    after = prepare(str(flat), 32)
    assert (after.digest, after.class_names) == (before.digest, ("coach", "train"))
    assert opened(flat).classes == ["coach", "train"]


def test_sources_with_the_same_pixels_keep_their_own_names(flat, tmp_path):
    other = shutil.copytree(flat, tmp_path / "other")
    (other / "bus").rename(other / "coach")
    (other / "coach/empty.jpg").touch()
    found = [prepare(str(path), 8, Reading(skip_broken=True)) for path in (flat, other) * 2]
    assert len({name.digest for name in found}) == 1
    names = [(("bus", "train"), ()), (("coach", "train"), ("coach/empty.jpg",))]
    assert [(name.class_names, name.broken) for name in found] == names * 2


def test_a_file_replaced_by_one_of_equal_size_and_date_is_noticed(flat):
    own = [flat / "bus/x.bmp", flat / "train/x.bmp", flat.parent / "x.bmp"]
    for seed, file in enumerate(own[:2]):
        picture(seed).save(file)
        os.utime(file, (0, 0))
    digests = [prepare(str(flat), 8).digest]
    for source, target in ((0, 2), (1, 0), (2, 1)):
        own[source].replace(own[target])
    digests.append(prepare(str(flat), 8).digest)
    shutil.copy2(own[0], own[1])
    assert len({*digests, prepare(str(flat), 8).digest}) == 3


def test_a_class_missing_from_a_split_keeps_every_index(tmp_path):
    counts = {"Train/a": 3, "Train/b": 3, "Train/c": 3, "valid/b": 2, "test/a": 1, "test/c": 2}
    splits = opened(fill(tmp_path, counts)).splits
    assert (splits["validation"].labels.tolist(), splits["test"].labels.tolist()) == (
        [1, 1],
        [0, 2, 2],
    )


@pytest.mark.parametrize(
    ("counts", "told"),
    [
        ({"train/a": 3, "train/b": 3, "test/B": 2}, "no training image: B"),
        ({"train/a": 3, "train/b": 3, "extra/a": 2}, "'extra' lies beside"),
        ({"val/a": 3, "test/b": 3}, "no labelled training images"),
        ({"train": 3, "test": 3}, "no two class folders"),
        ({"a": 5}, "no two class folders"),
        ({"a": 1, "b": 1}, "too few different images"),
    ],
)
def test_an_unusable_layout_is_refused(tmp_path, counts, told):
    with pytest.raises(Refusal, match=told):
        opened(fill(tmp_path, counts))


def test_tiny_imagenets_labels_come_from_its_list_and_its_test_folder_is_never_scored(tmp_path):
    fill(tmp_path, {"train/n1/images": 3, "train/n2/images": 3, "val/images": 3, "test/images": 4})
    (tmp_path / "val/val_annotations.txt").write_text("0.png\tn2\t0\n1.png\tn1\t0\n2.png\tn2\t0\n")
    data = opened(tmp_path)
    assert (data.classes, data.splits["test"].labels.tolist()) == (["n1", "n2"], [0, 1, 1])
    expected = Image.open(tmp_path / "val/images/1.png").resize((32, 32), Image.Resampling.BICUBIC)
    assert np.array_equal(data.splits["test"].images[0], expected)


def test_broken_files_are_all_listed_and_skipping_them_is_recorded(flat, tmp_path):
    (flat / "bus/empty.jpg").touch()
    (flat / "train/half.png").write_bytes((flat / "bus/0.png").read_bytes()[:900])
    (flat / "train/phone.HEIC").write_bytes(b"\0\0\0\x18ftypheic")
    with pytest.raises(Refusal, match=r"(?s)bus/empty.jpg.*half.png.*phone.HEIC.*skip_broken"):
        prepare(str(flat), 8)
    job = plan_jobs(
        variant(tmp_path, "skip_broken: true"), [prepare(str(flat), 8, Reading(skip_broken=True))]
    )[0]
    list(train_run(job, run := Store(tmp_path / "runs").own(job), cpu()))
    assert run.completion().data.broken == ("bus/empty.jpg", "train/half.png", "train/phone.HEIC")


def saved(image, kind="png", **options):
    image.save(file := io.BytesIO(), kind, **options)
    file.seek(0)
    return file


def test_photos_come_upright_and_16_bit_images_are_scaled():
    upright, exif = picture(0), Image.Exif()
    exif[0x0112] = 6  # "turn me clockwise"
    assert np.array_equal(decode(saved(upright.rotate(90, expand=True), exif=exif)), upright)
    deep = Image.fromarray(np.array([[0, 128 * 257, 65535]], np.uint16))
    assert decode(saved(deep))[0].tolist() == [[0] * 3, [128] * 3, [255] * 3]


@pytest.mark.parametrize(
    ("mode", "kind"), [("L", "png"), ("P", "gif"), ("RGBA", "png"), ("CMYK", "jpeg")]
)
def test_every_mode_becomes_rgb(mode, kind):
    grey = Image.new("RGB", (9, 5), (102, 102, 102))
    np.testing.assert_allclose(decode(saved(grey.convert(mode), kind)), np.asarray(grey), atol=2)


def test_limits_are_refused_by_name(flat, tmp_path, monkeypatch):
    zipped = shutil.make_archive(tmp_path / "z", "zip", flat)
    monkeypatch.setattr(files, "MOST_ZIP_GIB", 1e-6)
    with pytest.raises(Refusal, match=r"z\.zip: It unpacks to over"):
        prepare(zipped, 32)
    Image.new("1", (20_000, 10_000)).save(flat / "bus/huge.png")
    with pytest.raises(Refusal, match=r"bus/huge\.png: .*exceeds limit"):
        prepare(str(flat), 32)


def test_a_zip_that_windows_packed_with_deflate64_says_to_unpack_it(flat, tmp_path):
    zipped = Path(shutil.make_archive(tmp_path / "z", "zip", flat))
    method = re.compile(rb"(?s)(PK\x01\x02.{6})\x08\x00")  # in each entry of its directory
    zipped.write_bytes(method.sub(rb"\1\t\0", zipped.read_bytes()))
    with pytest.raises(Refusal, match=r"Deflate64\. Unpack it yourself"):
        prepare(str(zipped), 32)


def test_thousands_of_copies_fit_on_a_screen_and_go_whole_into_a_file(tmp_path, capsys):
    flat = fill(tmp_path, {"bus": 20, "train": 30})
    for n in range(2000):
        shutil.copy(flat / "bus/0.png", flat / f"train/copy{n}.png")
    assert main(["data", str(flat)]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) < 20 and max(map(len, lines[:-1])) < 120
    assert Path(lines[-1].partition(": ")[2]).read_text().count("copy") == 2000


def test_a_zip_writes_nothing_outside_the_cache(flat, tmp_path):
    zipped = shutil.make_archive(tmp_path / "z", "zip", flat)
    with zipfile.ZipFile(zipped, "a") as archive:
        archive.writestr("../out.png", saved(picture(0)).read())
    before = sorted(tmp_path.parent.glob("*")), sorted(tmp_path.rglob("*"))
    assert audit(Path(zipped))["skipped"] == 1
    assert before == (sorted(tmp_path.parent.glob("*")), sorted(tmp_path.rglob("*")))


def test_the_audit_names_leaks_conflicts_and_lone_images(tmp_path, capsys):
    fill(tmp_path, {"train/a": 8, "train/b": 4, "train/c": 1, "val/a": 2, "test/a": 2})
    Image.open(tmp_path / "train/a/0.png").save(tmp_path / "test/a/leak.jpg")
    shutil.copy(tmp_path / "train/a/1.png", tmp_path / "train/b/both.png")
    assert main(["data", str(tmp_path), "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert found["counts"] == {"train": 14, "validation": 2, "test": 3}
    assert found["leaks"] == [["test/a/leak.jpg", "train/a/0.png"]]
    assert found["conflicts"] == [["train/a/1.png", "train/b/both.png"]]
    assert (found["single_image_classes"], found["imbalance"]) == (["c"], 13)
    assert main(["data", str(tmp_path)]) == 0
    assert "test/a/leak.jpg ~ train/a/0.png" in capsys.readouterr().out


@pytest.mark.skipif("CNNVIT_TEST_DATA" not in os.environ, reason="CNNVIT_TEST_DATA is not set")
def test_real_tiny_imagenet():
    found = audit(Path(os.environ["CNNVIT_TEST_DATA"]) / "tiny-imagenet-subset.zip")
    each = {"train": 45, "validation": 5, "test": 10}
    assert list(found["class_counts"].values()) == [each] * 200


def test_a_contact_sheet_has_each_class_in_its_row():
    found = cnnvit.audit_data("digits", image_size=16)
    (axis,) = found.contact_sheet().axes
    sheet, train = axis.images[0].get_array(), found.data["train"]
    for row, name in enumerate(axis.get_yticklabels()):
        own = {image.tobytes() for image in train[train.labels == row].images}
        tiles = {sheet[17 * row :, 17 * column :][:16, :16].tobytes() for column in range(8)}
        assert len(tiles) == 8 and tiles <= own and name.get_text().startswith(f"{row} (")
