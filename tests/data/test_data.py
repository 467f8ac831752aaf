import os
import pickle
from pathlib import Path

import numpy as np
import pytest
from cifar_files import FINE, SPLITS, cifar10, packed, parquet, unpacked
from hypothesis import given, strategies as st

from cnnvit.data.cache import prepare
from cnnvit.data.dataset import open_dataset
from cnnvit.data.split import hold_out
from cnnvit.errors import Refusal
from cnnvit.study.datasets import BUILT_IN
from cnnvit.study.load import load_study
from cnnvit.study.recipe import Recipe


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("CNNVIT_CACHE", str(tmp_path / "cache"))


def test_every_form_of_the_same_images_is_one_data_set(tmp_path, monkeypatch):
    found = []
    for form in (parquet, unpacked, packed):
        monkeypatch.setenv("CNNVIT_CACHE", str(tmp_path / f"cache-{form.__name__}"))
        name = prepare(str(form(tmp_path / form.__name__)), 32)
        data = open_dataset(name, Recipe())
        found.append((name.digest, data.split_digest, data.classes, data.superclasses))
        test = data.splits["test"]
        stored = {(i.tobytes(), y) for i, y in zip(test.images, test.labels, strict=True)}
        assert stored == {(i.tobytes(), y) for i, y in zip(*SPLITS["test"], strict=True)}
    assert found[0] == found[1] == found[2]
    assert found[0][2:] == (FINE, ["insects", "insects", "mammals"])


def test_a_source_is_decoded_once(tmp_path, monkeypatch):
    first = prepare(path := str(parquet(tmp_path / "p")), 32)
    monkeypatch.setattr("cnnvit.data.cache.decode_source", None)
    assert prepare(path, 32) == first


@pytest.mark.parametrize("form", [parquet, packed])
@pytest.mark.fault
def test_half_a_file_is_refused_by_name(tmp_path, form):
    path = form(tmp_path / "data")
    file = next(path.glob("train*")) if path.is_dir() else path
    file.write_bytes(file.read_bytes()[:5000])
    with pytest.raises(Refusal, match=f"{file.name} is not a whole"):
        prepare(str(path), 32)


def test_a_missing_shard_is_refused(tmp_path):
    shard = next(parquet(tmp_path / "p").glob("train*"))
    shard.rename(shard.with_name("train-00000-of-00002.parquet"))
    with pytest.raises(Refusal, match="their names say 2"):
        prepare(str(shard.parent), 32)


@pytest.mark.fault
def test_an_archive_runs_no_code(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (unpacked(tmp_path / "a") / "cifar-100-python/train").write_bytes(pickle.dumps(Payload()))
    with pytest.raises(Refusal, match="asks to run"):
        prepare(str(tmp_path / "a"), 32)
    assert not (tmp_path / "ran").exists()


def test_cifar10s_layout_gives_the_same_images(tmp_path):
    packed, wanted = cifar10(tmp_path / "cifar10"), prepare(str(parquet(tmp_path / "p")), 32)
    found = [prepare(str(path), 32) for path in (packed, packed.parent)]
    assert [name.digest for name in found] == [wanted.digest] * 2
    assert [name.name for name in found] == ["cifar-10-python", "own-cifar10"]


@pytest.mark.skipif("CNNVIT_TEST_DATA" not in os.environ, reason="CNNVIT_TEST_DATA is not set")
def test_real_cifar100():
    name = prepare(str(Path(os.environ["CNNVIT_TEST_DATA"]) / "cifar100"), 32)
    assert name == BUILT_IN["cifar100"]
    data = open_dataset(name, load_study("paper").recipe)
    per_class = {split: set(np.bincount(part.labels)) for split, part in data.splits.items()}
    assert per_class == {"train": {450}, "validation": {50}, "test": {100}}
    means = data.splits["test"].images.mean(axis=(0, 1, 2)) / 255
    assert means == pytest.approx([0.50879641, 0.48739301, 0.44194221], abs=1e-7)
    assert (data.classes[26], len(set(data.superclasses))) == ("crab", 20)


@given(st.lists(st.integers(1, 60), min_size=2, max_size=6), st.integers(0, 2**16))
@pytest.mark.fault
def test_the_split_is_stratified_and_ignores_order(counts, seed):
    rng, labels = np.random.default_rng(seed), np.repeat(range(len(counts)), counts)
    hashes, order = [rng.bytes(32) for _ in labels], rng.permutation(len(labels))
    held = hold_out(labels, hashes, 0.1, seed)
    assert (hold_out(labels[order], [hashes[i] for i in order], 0.1, seed) == held[order]).all()
    for count, kept in zip(counts, np.bincount(labels, held), strict=True):
        assert abs(kept - 0.1 * count) < 1 and kept < count
