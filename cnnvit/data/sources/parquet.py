"""Reads a data set in Hugging Face's Parquet form."""

import io
import json
import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from cnnvit.data.pixels import decode
from cnnvit.data.sources.source import SPLIT_NAMES, Part, Source, settle
from cnnvit.errors import Refusal
from cnnvit.metrics import Array


def split_of(file: Path) -> str | None:
    return SPLIT_NAMES.get(re.split(r"[^a-z]", file.name.lower())[0])


def read_parquet(files: list[Path]) -> Source:
    tables = {file: _read_labels(file) for file in files}
    parts = {}
    for split in dict.fromkeys(map(split_of, files)):
        shards = [file for file in files if split_of(file) == split]
        _check_shards(shards)
        labels = np.concatenate([tables[file].column(0).to_numpy() for file in shards])
        names = [f"{file.name}, row {row}" for file in shards for row in range(len(tables[file]))]
        parts[str(split)] = Part(labels, names, _loaders(shards))
    if len(parts) < 2:  # Hub data sets come split, so one alone is half a download
        raise Refusal(
            f"{files[0].parent} needs train-*.parquet and test-*.parquet. Copy both there."
        )
    parts = settle(parts, files[0].parent)
    first = tables[files[0]]
    metadata = json.loads((first.schema.metadata or {}).get(b"huggingface", "{}"))
    features = metadata.get("info", {}).get("features", {})
    named = [features.get(column, {}).get("names") for column in first.column_names]
    classes = named[0] or [str(label) for label in range(parts["train"].labels.max() + 1)]
    # The Hub's copy of CIFAR-100 has this class's name cut short.
    classes = ["crab" if (i, name) == (26, "cra") else name for i, name in enumerate(classes)]
    groups = None
    if len(named) == 2 and named[1]:
        both = pa.concat_tables(tables.values())
        group = dict(zip(*both.to_pydict().values(), strict=True))
        groups = [named[1][group[i]] if i in group else "" for i in range(len(classes))]
    return Source(parts, classes, groups)


def _check_shards(shards: list[Path]) -> None:
    folder, split = shards[0].parent, shards[0].stem.partition("-")[0]
    total = shards[0].stem.partition("-of-")[2].partition("-")[0]
    if total.isdigit() and int(total) != len(shards):
        raise Refusal(
            f"{folder} has {len(shards)} {split}-*.parquet files, but their names say "
            f"{int(total)}. Copy the whole set, once."
        )


def _column(file: Path, *choices: str) -> str:
    columns = pq.read_schema(file).names
    for choice in choices:
        if choice in columns:
            return choice
    raise Refusal(f"{file} has no column named {' or '.join(choices)}, only {', '.join(columns)}.")


def _read_labels(file: Path) -> pa.Table:
    """The label column, then the coarse one if there is one."""
    try:
        coarse = {"coarse_label"}.intersection(pq.read_schema(file).names)
        table = pq.read_table(file, columns=[_column(file, "fine_label", "label"), *coarse])
    except (pa.ArrowException, OSError) as error:
        raise Refusal(f"{file} is not a whole Parquet file ({error}). Fetch it again.") from None
    if not pa.types.is_integer(table.schema.types[0]) or table.column(0).null_count:
        raise Refusal(f"{file}: {table.column_names[0]} must be a class index in every row.")
    return table


def _loaders(shards: list[Path]) -> Iterator[Callable[[], Array]]:
    for file in shards:
        column = _column(file, "img", "image")
        try:
            for batch in pq.ParquetFile(file).iter_batches(256, columns=[column]):
                for cell in batch.column(0).to_pylist():
                    yield partial(decode, io.BytesIO(cell["bytes"]))
        except (pa.ArrowException, OSError, TypeError, KeyError) as error:
            raise Refusal(f"{file}: {column} holds no images ({error}). Fetch it again.") from None
