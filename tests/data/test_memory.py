"""Images that are held in Python. The same images in files, and NumPy, are the oracles."""

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset
from torchvision import datasets, transforms

import cnnvit
from cnnvit.study.recipe import Recipe

RECIPE = Recipe(image_size=8, mean=(0.4, 0.5, 0.6), std=(0.2, 0.25, 0.3))
X = np.random.default_rng(0).integers(0, 256, (72, 10, 12, 3), np.uint8)
Y = np.arange(72) % 12
NAMES = np.array([f"class {label:02}" for label in Y])
UNIT = torch.from_numpy(X).permute(0, 3, 1, 2) / 255
NORMALISE = transforms.Normalize(RECIPE.mean, RECIPE.std)


def load(data, **keywords):
    return cnnvit.load_data(data, RECIPE, **keywords)


def assert_same(found, expected):
    assert (found.name.digest, found.split_digest) == (expected.name.digest, expected.split_digest)
    for name in ("train", "validation", "test"):
        ours, theirs = found[name].in_stored_order(), expected[name].in_stored_order()
        np.testing.assert_array_equal(ours.images, theirs.images)
        np.testing.assert_array_equal(ours.labels, theirs.labels)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("photos")
    for place, (image, name) in enumerate(zip(X, NAMES, strict=True)):
        (root / name).mkdir(exist_ok=True)
        Image.fromarray(image).save(root / name / f"{place}.png")
    return root


@pytest.fixture(scope="module")
def from_files(folder):
    return load(folder)


class Stream(IterableDataset):
    def __iter__(self):
        return zip(X, Y, strict=True)

    def __len__(self):
        return len(X)


FORMS = {
    "uint8": lambda: (X, Y),
    "channels first": lambda: [X.transpose(0, 3, 1, 2), Y.tolist()],
    "reversed": lambda: (X[::-1], Y[::-1]),
    "floats to 255": lambda: (X.astype(float), Y.astype(float)),
    "int64": lambda: (X.astype(int), Y[:, None]),
    "tensors to 1": lambda: (UNIT.clone().requires_grad_(), torch.from_numpy(Y)),
    "normalised": lambda: (NORMALISE(UNIT).half(), Y + 1),
    "one-hot": lambda: (X, np.eye(12)[Y]),
    "PIL and names": lambda: (list(map(Image.fromarray, X)), NAMES),
    "pandas": lambda: (X, pd.Series(NAMES, index=np.arange(72)[::-1], dtype="category")),
    "TensorDataset": lambda: TensorDataset(UNIT, torch.from_numpy(Y), torch.arange(72)),
    "a stream": lambda: zip(X, Y, strict=True),
    "IterableDataset": Stream,
    "dicts": lambda: [{"img": image, "label": label} for image, label in zip(X, Y, strict=True)],
    "only train": lambda: {"train": (X, Y)},
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_is_the_data_that_files_give(from_files, form):
    assert_same(load(FORMS[form]()), from_files)


def test_torchvision_datasets_and_paths_keep_their_class_names(folder, from_files):
    to_tensor = transforms.Compose([transforms.ToTensor(), NORMALISE])
    plain = datasets.ImageFolder(folder)
    paths = [path for path, _ in plain.samples], [plain.classes[n] for n in plain.targets]
    for given in (plain, Subset(datasets.ImageFolder(folder, to_tensor), range(72)), paths):
        found = load(given)
        assert_same(found, from_files)
        assert found.classes == from_files.classes


def test_each_split_names_its_own_labels():
    class Named(list):
        pass

    train, test = Named(zip(X[:60], Y[:60] % 3, strict=True)), Named((x, 1) for x in X[60:])
    train.classes, test.classes = ["zebra", "ant", "moth"], ["ant", "zebra"]
    data = load({"train": train, "test": test})
    assert data.classes == train.classes and set(data["test"].labels) == {0}


@pytest.mark.parametrize("shape", [(72, 10, 12), (72, 1, 10, 12), (72, 10, 12, 1)])
def test_grey_images_get_three_equal_channels(shape):
    assert_same(load((X[..., 0].reshape(shape), Y)), load((X[..., [0, 0, 0]], Y)))


def test_splits_keep_the_order_in_which_they_were_given():
    images = X[:, :8, :8]
    data = load({"train": (images[:60], Y[:60]), "test": (images[60:], Y[60:])})
    assert data.classes == [str(label) for label in range(12)]
    np.testing.assert_array_equal(data["test"].images, images[60:])
    np.testing.assert_array_equal(data["test"].labels, Y[60:])
    assert data["test"].paths[:2] == ["test image 0", "test image 1"]
    assert len(data["train"]) + len(data["validation"]) == 60


def test_copies_and_groups_stay_on_one_side(capsys):
    def sides(data):
        places = {int(p.split()[1]): name for name, own in data.splits.items() for p in own.paths}
        return pd.Series(places).sort_index()

    twice = sides(load((np.concatenate([X, X]), np.tile(Y, 2))))
    assert twice[:72].tolist() == twice[72:].tolist()
    groups = np.arange(72) // 6
    assert (sides(load((X, Y % 2), group=groups)).groupby(groups).nunique() == 1).all()
    assert not capsys.readouterr().out
    load({"train": (X, Y), "validation": (X[:5] // 2, Y[:5]), "test": (X[:3], Y[:3])})
    assert "copies of 3 test images, such as test image 0" in capsys.readouterr().out


def test_excluded_labels_are_left_out():
    data = load((X, np.where(Y < 2, Y, -1)), exclude=[-1])
    assert data.classes == ["0", "1"] and data.counts.sum().sum() == 12


class Flipping(TensorDataset):
    def __getitem__(self, place):
        image, label = super().__getitem__(place)
        return transforms.RandomHorizontalFlip()(image), label


@pytest.mark.parametrize(
    ("data", "told"),
    [
        ((2 * UNIT - 1, Y), "from -1 to 1.*normalised, but not with the recipe's"),
        ((X // 16 * 1.0, Y), "from 0 to 15.*stands for white"),
        ((X.astype(np.uint16) * 257, Y), "stands for white"),
        ((torch.cat([255 * UNIT[:1], UNIT[1:]]), Y), "image 0: .*beyond the scale of the others"),
        ((UNIT / 0, Y), "NaN or infinite"),
        ((X.reshape(72, -1), Y), "reshape flat rows"),
        ((Y, X), "images before the labels"),
        ((X[..., [0, 1, 2, 2]], Y), "three of its four channels"),
        ((X[:, :3], Y), "either first or last"),
        ((X, Y[1:]), "72 images and 71 labels"),
        ((X, Y / 2), "image 1: Its label is 0.5"),
        ((X, [None, *NAMES[1:]]), "Its label is None"),
        ((X, np.full((72, 2), 0.5)), "not one-hot"),
        ((X, Y - 1), r"exclude=\['-1'\]"),
        ((X, 0 * Y), "needs two classes"),
        ((X[:12], Y[:12]), "too few different images"),
        (X, "cannot be one ndarray"),
        (list(X), r"must be \(image, label\)"),
        (None, "cannot be NoneType"),
        ({"images": X, "labels": Y}, "keys name splits"),
        ({"train": (X, Y % 2), "test": (X, Y % 3)}, "no training image: 2"),
        (DataLoader(TensorDataset(UNIT)), r"\.dataset"),
        (Flipping(UNIT, torch.from_numpy(Y)), "at random"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unclear_data_is_refused_with_its_cause(data, told):
    torch.manual_seed(0)
    with pytest.raises(cnnvit.Refusal, match=told):
        load(data)
