"""What the pretrained model finds: views of one subject, and classes that a mirror changes."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from helpers import picture
from PIL import Image, ImageDraw, ImageEnhance, ImageFont

from cnnvit.data import features
from cnnvit.data.cache import cached_folder
from cnnvit.data.dataset import open_dataset, resolve_data
from cnnvit.data.decoding import previews, read_index
from cnnvit.errors import Refusal
from cnnvit.study.recipe import Recipe
from cnnvit.study.schema import Reading

SMALL = Recipe(image_size=8)


@pytest.fixture(autouse=True)
def searching(tmp_path, monkeypatch):
    monkeypatch.setenv("CNNVIT_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("CNNVIT_FIND_RELATED", raising=False)


@pytest.fixture(scope="module")
def model():
    try:
        features._model()
    except features.NoModel as failure:
        pytest.skip(str(failure))


@pytest.fixture(scope="module")
def photos(model):
    if "CNNVIT_TEST_DATA" not in os.environ:
        pytest.skip("CNNVIT_TEST_DATA is not set")
    with zipfile.ZipFile(Path(os.environ["CNNVIT_TEST_DATA"]) / "photos/trashnet.zip") as archive:
        names = sorted(name for name in archive.namelist() if name.endswith(".jpg"))[::40]
        return [Image.open(archive.open(name)).resize((160, 160)) for name in names]


def view(photo, rng):
    """Turned, cropped and exposed a little differently."""
    x, y = rng.integers(10, 30, 2).tolist()
    photo = photo.rotate(rng.uniform(-15, 15), Image.Resampling.BILINEAR)
    return ImageEnhance.Brightness(photo.crop((x, y, x + 120, y + 120))).enhance(
        rng.uniform(0.8, 1.1)
    )


def resolve(root, images, recipe=SMALL, known=()):
    for name, image in images.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        image.save(root / name)
    return resolve_data(str(root), recipe, Reading(), known)


def bursts(photos, views):
    rng = np.random.default_rng(0)
    return {
        f"{n % 2}/{n}-{k}.jpg": view(photo, rng)
        for n, photo in enumerate(photos)
        for k in range(views)
    }


def sides(name):
    splits = open_dataset(name, SMALL).splits
    return {path: side for side, split in splits.items() for path in split.paths}


@pytest.mark.parametrize(("step", "views"), [(2, 4), (8, 30)])
def test_views_of_a_subject_stay_on_one_side(photos, tmp_path, step, views):
    name = resolve(tmp_path / "images", bursts(photos[::step], views))
    found = sides(name)
    trained = {path.split("-")[0] for path, side in found.items() if side == "train"}
    leaked = [path.split("-")[0] in trained for path, side in found.items() if side != "train"]
    assert np.mean(leaked) < 0.05 and name.searched and not name.mirror_changes_label
    assert name.family_count == pytest.approx(len(photos[::step]), rel=0.15)


def test_adding_photos_moves_few_others(photos, tmp_path):
    before = sides(resolve(tmp_path / "images", bursts(photos[2:], 3)))
    after = sides(resolve(tmp_path / "images", {"0/new.jpg": photos[0], "1/new.jpg": photos[1]}))
    assert np.mean([after[path] != side for path, side in before.items()]) < 0.1  # afresh: 0.46


def letters(classes, count):
    rng, images = np.random.default_rng(0), {}
    for n in range(count * len(classes)):
        image, letter = picture(n).resize((96, 96)), classes[n % len(classes)]
        font = ImageFont.load_default(int(rng.integers(40, 64)))
        place = rng.integers(32, 64, 2).tolist()
        ImageDraw.Draw(image).text(place, letter, "white", font, "mm")
        images[f"{letter}/{n}.png"] = image
    return images


@pytest.mark.parametrize(("classes", "changes"), [("bdox", True), ("oxv", False)])
def test_a_mirror_changes_some_letters(model, tmp_path, classes, changes):
    name = resolve(tmp_path / "images", letters(classes, 40))
    assert name.mirror_changes_label == changes == ("mirror" in "".join(name.notes))


def test_the_test_images_do_not_decide_about_mirroring(model, tmp_path):
    images = {f"test/{name}": image for name, image in letters("bd", 40).items()}
    images |= {f"train/{'bd'[n % 2]}/{n}.png": picture(100 + n) for n in range(40)}
    assert not resolve(tmp_path / "images", images).mirror_changes_label


def test_another_image_size_finds_the_same_without_torch(model, tmp_path):
    state, threads = torch.get_rng_state(), torch.get_num_threads()
    features._model.cache_clear()
    name = resolve(
        tmp_path / "images", bursts([picture(n).resize((160, 160)) for n in range(8)], 3)
    )
    assert torch.equal(state, torch.get_rng_state()) and threads == torch.get_num_threads()
    code = (
        "import sys, cnnvit; found = cnnvit.audit_data(sys.argv[1], image_size=20).name;"
        "print(found.families_digest, found.searched, 'torch' in sys.modules)"
    )
    told = subprocess.check_output([sys.executable, "-c", code, tmp_path / "images"], text=True)
    assert told.split() == [name.families_digest, "True", "False"]


def test_the_features_are_timms_own(model, tmp_path):
    name = resolve(tmp_path / "images", letters("ox", 5))
    folder = cached_folder(name.digest, 8)
    hashes = read_index(folder).hashes
    plain = timm.create_model(features.MODEL, pretrained=True, num_classes=0).eval()
    convert = timm.data.create_transform(128, interpolation="bilinear", crop_pct=1)
    wanted = plain(torch.stack([convert(Image.open(file)) for file in previews(folder, hashes)]))
    np.testing.assert_allclose(features.last_features(folder, hashes), wanted.detach(), atol=0.01)


def test_without_the_model_it_says_so_and_keeps_copies_together(tmp_path, monkeypatch):
    def refuse(_):
        raise Refusal("The Hub is away.")

    features._model.cache_clear()
    monkeypatch.setattr("cnnvit.models.hub.fetch", refuse)
    images = {f"{n % 2}/{n}-{k}.png": picture(n).rotate(180 * k) for n in range(40) for k in (0, 1)}
    name = resolve(tmp_path / "images", images)
    (doubt,) = name.doubts
    assert doubt.startswith("Related photos were not looked for") and "Hub is away" in doubt
    assert (name.searched, name.family_count) == (False, 40)
    assert not resolve(tmp_path / "images", {}, known=[name.with_(searched=True)]).doubts
