"""The first half of the tour, with a reader's own images in place of the digits."""

import nbformat
import numpy as np
import pytest
from helpers import ROOT
from PIL import Image

import cnnvit


@pytest.fixture
def cells():
    found = [cell.source for cell in nbformat.read(ROOT / "notebooks/tour.ipynb", 4).cells]
    return lambda words: next(source for source in found if words in source)


def test_the_sample_fits_on_a_sheet_however_many_images_there_are(cells, study, monkeypatch):
    data, shown = cnnvit.load_data("digits", study.recipe), []
    monkeypatch.setattr(cnnvit, "show_images", lambda images, _: shown.append(len(images)))
    for count in (3, 60_000):
        data.splits["train"] = data["train"][np.zeros(count, int)]
        exec(cells("some = "), {"cnnvit": cnnvit, "data": data})
    assert shown == [3, 16]


def test_mistakes_have_class_names_and_there_may_be_none(cells, study, tmp_path, capsys):
    rng = np.random.default_rng(0)
    for name in ("cat", "dog"):
        (tmp_path / name).mkdir()
        for number in range(30):
            pixels = rng.integers(0, 255, (8, 8, 3), np.uint8)
            Image.fromarray(pixels).save(tmp_path / name / f"{number}.png")
    data, shown = cnnvit.load_data(tmp_path, study.recipe), []
    scores = cnnvit.evaluate(cnnvit.build_model("cnn", 2), data, study.recipe)
    names = {"cnnvit": cnnvit, "data": data, "display": shown.append}
    exec(cells("worst = "), {**names, "scores": scores.assign(correct=True)})
    assert "no mistake" in capsys.readouterr().out and not shown
    all_cats = scores.assign(prediction=0, correct=scores["label"] == 0)
    exec(cells("worst = "), {**names, "scores": all_cats})
    assert shown[0].axes[0].get_title() == "dog\ntaken for cat"
