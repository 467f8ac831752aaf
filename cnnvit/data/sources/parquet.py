"""Reads a data set in Hugging Face's Parquet form, whose rows hold the images themselves."""

import io
import json
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from cnnvit.data.sources import columns
from cnnvit.data.sources.files import Files, Key
from cnnvit.data.sources.names import split_of, stem
from cnnvit.data.sources.source import NO_SPLIT, UNSPLIT, Notes, Opener, Source, assemble
from cnnvit.errors import Refusal
from cnnvit.study.schema import Reading

FINE, COARSE = "fine_label", "coarse_label"
USUAL_LABELS, USUAL_IMAGES = (FINE, "label"), ("img", "image")


@contextmanager
def _opened(key: Key, files: Files) -> Iterator[pq.ParquetFile]:
    try:
        with files[key]() as file:
            yield pq.ParquetFile(file, pre_buffer=False, buffer_size=2**20)
    except (pa.ArrowException, OSError) as error:
        raise Refusal(f"{key[-1]} is not a whole Parquet file ({error}). Fetch it again.") from None


def _holds_images(kind: pa.DataType) -> bool:
    if pa.types.is_struct(kind):
        return "bytes" in [field.name for field in kind]
    return pa.types.is_binary(kind) or pa.types.is_large_binary(kind)


def find_shards(others: list[Key], files: Files) -> dict[Key, pa.Schema]:
    """The Parquet files that hold images."""
    schemas = {}
    for key in others:
        if key[-1].lower().endswith(".parquet"):
            with _opened(key, files) as shard:
                schemas[key] = shard.schema_arrow
    return {key: own for key, own in schemas.items() if any(map(_holds_images, own.types))}


def _splits(shards: list[Key], notes: Notes) -> dict[Key, str]:
    """Each file's split, the training files first."""
    splits = {key: split_of(stem(key[-1]), *key[-2:-1]) for key in shards}
    if set(splits.values()) == {""}:
        splits = dict.fromkeys(shards, UNSPLIT)
    left_out = ["/".join(key) for key in shards if not splits[key]]
    if left_out:
        notes.skipped[NO_SPLIT] += left_out
        notes.doubts.append(
            f"{left_out[0]} is left out, since its name gives no split. To use such a file, put "
            "train, validation or test in its name."
        )
    splits = {key: splits[key] for key in sorted(shards, key=lambda key: splits[key] != "train")}
    splits = {key: split for key, split in splits.items() if split}
    places = {"/".join(folder for folder in key[:-1] if not split_of(folder)) for key in splits}
    if len(places) > 1:
        raise Refusal(f"It holds several data sets ({', '.join(sorted(places))}); name one.")
    counts = Counter(splits.values())
    for key, split in splits.items():
        total = stem(key[-1]).partition("-of-")[2].partition("-")[0]
        if total.isdigit() and int(total) != counts[split]:
            raise Refusal(
                f"It has {counts[split]} Parquet files like {key[-1]}, but their names say "
                f"{int(total)}. Copy the whole set, once."
            )
    return splits


def read_parquet(
    shards: dict[Key, pa.Schema], files: Files, reading: Reading, notes: Notes
) -> Source:
    splits = _splits(list(shards), notes)
    shards = {key: shards[key] for key in splits}
    image = _image_column(shards, reading)
    table, declared = _read_cells(shards, files)
    rows = pd.DataFrame(list(table.index), columns=["shard", "row"])
    table = table.reset_index(drop=True)
    shown_parts = 1 if len({key[-1] for key in shards}) == len(shards) else 2
    rows["name"] = [f"{'/'.join(key[-shown_parts:])}, row {n}" for key, n in rows.to_numpy()]

    label = reading.label or next((name for name in USUAL_LABELS if name in table), None)
    label = columns.named(label, table, "label") if label else None
    group = columns.named(reading.group, table, "group") if reading.group else None
    given = columns.take_split(table, [label]) if len(set(splits.values())) == 1 else None
    rows["split"] = given[1] if given else rows["shard"].map(splits.get)
    free = table.drop(columns=[name for name in (group, given and given[0]) if name])
    if not label:
        label = columns.choose_label(
            free[[name for name in free if name in declared] or list(free)]
        )
    notes.told.append(f"The labels are from the column {label!r}.")
    rows["label"] = table[label]
    if group:
        rows["group"] = columns.take_group(table, group, notes)
    else:
        spare = free.drop(columns=[label, COARSE], errors="ignore")
        columns.question_groups(spare, rows["label"], notes)

    order = declared.get(label, [])
    kinds = [schema.field(label).type for schema in shards.values() if label in schema.names]
    if not order and label in USUAL_LABELS and all(map(pa.types.is_integer, kinds)):
        order = sorted(set(rows["label"]) - {""}, key=int)
    source = assemble(rows, partial(_openers, files, image), reading, notes, order, label)
    if label != FINE or COARSE not in declared:
        return source
    coarse = dict(zip(rows["label"], table[COARSE], strict=True))
    return replace(source, superclasses=[coarse.get(name, "") for name in source.classes])


def _image_column(shards: dict[Key, pa.Schema], reading: Reading) -> str:
    first = next(iter(shards.values()))
    pictures = [field.name for field in first if _holds_images(field.type)]
    usual = [name for name in pictures if name in USUAL_IMAGES] or pictures
    if not reading.image and len(usual) > 1:
        raise columns.ask("image", pd.DataFrame(dict.fromkeys(usual, "an image"), [0]))
    image = columns.named(reading.image or usual[0], pictures, "image")
    for key, schema in shards.items():
        if image not in schema.names:
            raise Refusal(f"{key[-1]} has no column {image!r}. Rename its own, or move it away.")
    return image


def _class_names(schema: pa.Schema) -> dict[str, list[str]]:
    """The names that a file gives to the numbers in its columns."""
    about = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    found = {}
    for column, feature in about.get("info", {}).get("features", {}).items():
        names: list[str] = []
        numbered = feature.get("names", ()) if isinstance(feature, dict) else ()
        for number, name in enumerate(numbered):
            if (number, name) == (26, "cra"):  # the Hub's copy of CIFAR-100 has it cut short
                name = "crab"
            names.append(f"{name} ({number})" if name in names else name)
        if names:
            found[column] = names
    return found


def _read_cells(
    shards: dict[Key, pa.Schema], files: Files
) -> tuple[pd.DataFrame, dict[str, list[str]]]:
    """The plain columns as text, and the classes of those that number theirs, in their order.

    Each file's numbers mean its own names; or the others', if it has none.
    """
    own_names = {key: _class_names(schema) for key, schema in shards.items()}
    declared: dict[str, list[str]] = {}
    for by_column in own_names.values():
        for column, names in by_column.items():
            declared[column] = list(dict.fromkeys([*declared.get(column, ()), *names]))
    parts = []
    for key, schema in shards.items():
        plain = [
            f.name for f in schema if not (_holds_images(f.type) or pa.types.is_nested(f.type))
        ]
        with _opened(key, files) as shard:
            part = shard.read(plain).replace_schema_metadata().to_pandas(types_mapper=pd.ArrowDtype)
            part.index = pd.Index([(key, n) for n in range(shard.metadata.num_rows)])
        for column in part.select_dtypes("integer"):
            if column in declared:
                names = own_names[key].get(column, declared[column])
                part[column] = part[column].map(dict(enumerate(names)))
            elif column in USUAL_LABELS and set(part[column].dropna()) != {-1, 1}:
                part[column] = part[column].where(part[column] >= 0)  # elsewhere, -1 is no label
        parts.append(part.astype("string"))
    return pd.concat(parts).fillna("").apply(lambda cells: cells.str.strip()), declared


def _openers(files: Files, column: str, rows: pd.DataFrame) -> Iterator[Opener]:
    for key, own in rows.groupby("shard", sort=False):
        wanted = set(own["row"])
        with _opened(key, files) as shard:
            batches = shard.iter_batches(64, columns=[column])
            cells = (cell for batch in batches for cell in batch.column(0).to_pylist())
            for row, cell in enumerate(cells):
                if row in wanted:
                    content = cell["bytes"] if isinstance(cell, dict) else cell
                    yield partial(io.BytesIO, content or b"")
