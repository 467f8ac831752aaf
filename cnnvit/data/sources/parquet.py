"""Reads a data set in Hugging Face's Parquet form, whose rows hold the images themselves."""

import io
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from cnnvit.data.pixels import decode
from cnnvit.data.sources import columns
from cnnvit.data.sources.files import Files, Key, stem
from cnnvit.data.sources.source import UNSPLIT, Notes, Source, assemble, split_of
from cnnvit.errors import Refusal
from cnnvit.metrics import Array
from cnnvit.study.schema import Reading

FINE, COARSE = "fine_label", "coarse_label"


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


def find_shards(others: list[Key], files: Files) -> dict[Key, str]:
    """The Parquet files that hold images, with their splits."""
    found = {}
    for key in (key for key in others if key[-1].lower().endswith(".parquet")):
        with _opened(key, files) as shard:
            if any(map(_holds_images, shard.schema_arrow.types)):
                found[key] = split_of(stem(key[-1]), *key[-2:-1])
    found = {key: split for key, split in found.items() if split} or dict.fromkeys(found, UNSPLIT)
    if (
        len(places := sorted({"/".join(p for p in key[:-1] if not split_of(p)) for key in found}))
        > 1
    ):
        raise Refusal(f"It holds several data sets ({', '.join(places)}); name one.")
    for key, split in found.items():
        total, count = (
            stem(key[-1]).partition("-of-")[2].partition("-")[0],
            [*found.values()].count(split),
        )
        if total.isdigit() and int(total) != count:
            raise Refusal(
                f"It has {count} Parquet files like {key[-1]}, but their names say {int(total)}. "
                "Copy the whole set, once."
            )
    return found


def read_parquet(shards: dict[Key, str], files: Files, reading: Reading, notes: Notes) -> Source:
    with _opened(next(iter(shards)), files) as first:
        schema = first.schema_arrow
    pictures = [field.name for field in schema if _holds_images(field.type)]
    usual = [name for name in pictures if name in ("img", "image")] or pictures
    if not reading.image and usual[1:]:
        raise columns.ask("image", pd.DataFrame(dict.fromkeys(usual, "an image"), [0]))
    image = columns.named(reading.image or usual[0], pictures, "image")
    table, orders = _read_cells(shards, files, schema)
    rows = pd.DataFrame(list(table.index), columns=["shard", "row"])
    table = table.reset_index(drop=True)

    label = reading.label or next((name for name in (FINE, "label") if name in table), None)
    label = label and columns.named(label, table.columns, "label")
    given = columns.take_split(table, [label]) if len(set(shards.values())) == 1 else None
    table = table.drop(columns=given[0]) if given else table
    free = table.drop(columns=reading.group or [], errors="ignore")
    declared = free[[name for name in free if name in orders and name != "label"]]
    label = label or columns.choose_label(free if declared.empty else declared)
    notes.told.append(f"The labels are from the column {label!r}.")
    rows["label"] = table.pop(label)
    rows["split"] = given[1] if given else rows["shard"].map(shards.get)
    depth = 1 + (len({key[-1] for key in shards}) < len(shards))
    rows["name"] = [
        f"{'/'.join(k[-depth:])}, row {n}" for k, n in rows[["shard", "row"]].to_numpy()
    ]
    owners = columns.take_owners(
        table.drop(columns=COARSE, errors="ignore"), rows["label"], reading, notes
    )
    rows = rows.assign(owner=owners) if reading.group else rows
    load = partial(_loaders, files, image)
    source = assemble(rows, load, reading, notes, orders.get(label, ()))
    if label != FINE or COARSE not in orders:
        return source
    coarse = dict(zip(rows["label"], table[COARSE], strict=True))
    return replace(source, groups=[coarse.get(name, "") for name in source.classes])


def _read_cells(
    shards: dict[Key, str], files: Files, schema: pa.Schema
) -> tuple[pd.DataFrame, dict[str, list[str]]]:
    """The plain columns as text, and the classes of those that hold an index, in their order."""
    plain = [f.name for f in schema if not (_holds_images(f.type) or pa.types.is_nested(f.type))]
    parts = []
    for key in shards:
        with _opened(key, files) as shard:
            own = shard.read(plain).replace_schema_metadata()
        parts.append(
            own.to_pandas(types_mapper=pd.ArrowDtype).set_axis(
                [(key, n) for n in range(own.num_rows)]
            )
        )
    table, orders = pd.concat(parts), {}
    metadata = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    features = metadata.get("info", {}).get("features", {})
    for column in table.select_dtypes("integer"):
        names = features.get(column, {}).get("names")
        if not names and column in (FINE, "label"):
            names = list(map(str, range(table[column].max() + 1)))
        if names:
            # The Hub's copy of CIFAR-100 has this class's name cut short.
            names = ["crab" if (i, name) == (26, "cra") else name for i, name in enumerate(names)]
            repeated = pd.Index(names).duplicated()
            orders[column] = [name + f" ({i})" * int(repeated[i]) for i, name in enumerate(names)]
            table[column] = table[column].map(dict(enumerate(orders[column])))  # -1 is no label
    return table.astype("string").fillna("").apply(lambda cells: cells.str.strip()), orders


def _loaders(files: Files, column: str, rows: pd.DataFrame) -> Iterator[Callable[[], Array]]:
    for key in dict.fromkeys(rows["shard"]):
        wanted = set(rows["row"][rows["shard"].map(key.__eq__)])
        with _opened(key, files) as shard:
            batches = shard.iter_batches(64, columns=[column])
            for row, cell in enumerate(c for batch in batches for c in batch.column(0).to_pylist()):
                if row in wanted:
                    content = cell["bytes"] if isinstance(cell, dict) else cell
                    yield partial(decode, io.BytesIO(content or b""))
