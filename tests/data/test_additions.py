"""The table of `cnnvit predict --csv`, corrected in a spreadsheet, as a data set's labels."""

import io

import pandas as pd
import pytest
from helpers import picture

from cnnvit.data.sources.detect import find_source
from cnnvit.deploy.labelling import _review_table
from cnnvit.errors import Refusal
from cnnvit.study.schema import Reading

CLASSES = ["=1+1", "3-4", "café"]


def save(folder, names):
    for seed, name in enumerate(names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        picture(seed).save(folder / name)


def review(folder, how, file="new/labels"):
    """Six new photos. One label is corrected, one is cleared, and one row is deleted."""
    names = [f"new/{number}.png" for number in range(6)]
    save(folder, names)
    rows = [
        {"path": f"C:\\photos\\{name}", "label": CLASSES[n % 3], "confidence": 0.5, "status": "ok"}
        for n, name in enumerate(names)
    ]
    table = pd.read_csv(io.BytesIO(_review_table(rows)), dtype={"label": str}).drop(index=5)
    assert set(table["label"]) == {"'=1+1", "'3-4", "café"}
    table.loc[[0, 4], "label"] = ["café", ""]
    if how == "workbook":
        table.to_excel(folder / f"{file}.xlsx", index=False)
    else:
        styles = {
            "UTF-8": {"encoding": "utf-8-sig"},
            "European": {"encoding": "cp1252", "sep": ";", "decimal": ","},
        }
        table.to_csv(folder / f"{file}.csv", index=False, lineterminator="\r\n", **styles[how])
    return dict(zip(names, ["café", "3-4", "café", "=1+1"], strict=False))


def read(path, **keys):
    source = find_source(path, Reading(**keys))[1]()
    rows = [
        (name, source.classes[label], split, part.groups[place] if part.groups else None)
        for split, part in source.parts.items()
        for place, (name, label) in enumerate(zip(part.names, part.labels, strict=True))
    ]
    table = pd.DataFrame(rows, columns=["name", "label", "split", "group"]).set_index("name")
    return table, source.notes


@pytest.mark.parametrize("how", ["UTF-8", "European", "workbook"])
def test_the_table_is_a_data_set_of_its_own(tmp_path, how):
    added = review(tmp_path, how, "labels")
    for path in (tmp_path, next(tmp_path.glob("labels.*"))):
        assert read(path)[0]["label"].to_dict() == added


@pytest.mark.parametrize("how", ["UTF-8", "European", "workbook"])
@pytest.mark.parametrize("layout", ["folders", "splits", "groups", "table"])
def test_the_table_adds_its_photos_to_any_layout(tmp_path, layout, how):
    patterns = {
        "folders": "{label}/{n}.png",
        "splits": "{split}/{label}/{n}.png",
        "groups": "all/{label}/p{n}/a.png",
        "table": "leaf/{n}.png",
    }
    earlier = {}
    for n in range(100, 130):
        label, split = CLASSES[n % 3], "test" if n < 106 else "train"
        earlier[patterns[layout].format(label=label, split=split, n=n)] = label
    save(tmp_path, earlier)
    keys = {"groups": {"group": "folder"}, "table": {"label": "stress"}}.get(layout, {})
    if layout == "table":
        columns = {"id": range(100, 130), "stress": earlier.values(), "severity": [1, 2] * 15}
        pd.DataFrame(columns).to_csv(tmp_path / "dataset.csv", index=False)
    before, _ = read(tmp_path, **keys)

    added = review(tmp_path, how)
    after, notes = read(tmp_path, **keys)
    assert after["label"].to_dict() == earlier | added and not notes.stops
    pd.testing.assert_frame_equal(after.loc[before.index], before)
    assert set(after["split"][list(added)]) == {"train" if layout == "splits" else "all"}
    assert notes.skipped["images without a row"] == ["new/5.png"]


def test_unchecked_predictions_replace_no_label_of_a_table(tmp_path):
    review(tmp_path, "UTF-8")
    labels = {f"new/{n}.png": "ab"[n % 2] for n in range(6)}
    pd.Series(labels).rename_axis("file").rename("class").to_csv(tmp_path / "true.csv")
    assert read(tmp_path)[0]["label"].to_dict() == labels


def test_other_unlabelled_folders_do_not_become_classes(tmp_path):
    review(tmp_path, "UTF-8")
    save(tmp_path, ["monday/a.png", "tuesday/b.png"])
    assert "no row of new/labels.csv has such a label" in read(tmp_path)[1].stops[0]


def test_two_tables_that_disagree_are_refused(tmp_path):
    review(tmp_path, "UTF-8")
    (tmp_path / "again.csv").write_text("path,label,status\nnew/0.png,3-4,ok\n")
    with pytest.raises(Refusal, match=r"new/0\.png has two rows that disagree"):
        read(tmp_path)
