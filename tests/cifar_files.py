"""A small data set in each form in which CIFAR is published."""

import io
import json
import pickle
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

FINE, COARSE = ["ant", "bee", "cat"], ["insects", "mammals"]
RNG = np.random.default_rng(0)
SPLITS = {
    split: (RNG.integers(256, size=(count, 32, 32, 3), dtype=np.uint8), np.arange(count) % 3)
    for split, count in (("train", 30), ("test", 6))
}


def parquet(folder):
    """In another order than the archive's."""
    folder.mkdir()
    features = {"fine_label": {"names": FINE}, "coarse_label": {"names": COARSE}}
    for split, (images, labels) in SPLITS.items():
        cells = []
        for image in images[::-1]:
            Image.fromarray(image).save(png := io.BytesIO(), format="png")
            cells.append({"bytes": png.getvalue(), "path": None})
        columns = {"img": cells, "fine_label": labels[::-1], "coarse_label": labels[::-1] // 2}
        table = pa.table(
            columns, metadata={"huggingface": json.dumps({"info": {"features": features}})}
        )
        pq.write_table(table, folder / f"{split}-00000-of-00001.parquet")
    return folder


def unpacked(folder):
    (inner := folder / "cifar-100-python").mkdir(parents=True)
    files = {"meta": {b"fine_label_names": FINE, b"coarse_label_names": COARSE}}
    for split, (images, labels) in SPLITS.items():
        files[split] = {
            b"data": images.transpose(0, 3, 1, 2).reshape(len(labels), -1),
            b"fine_labels": labels.tolist(),
            b"coarse_labels": (labels // 2).tolist(),
        }
    for name, content in files.items():
        (inner / name).write_bytes(pickle.dumps(content, protocol=2))
    return folder


def packed(folder):
    with tarfile.open(path := unpacked(folder) / "cifar-100-python.tar.gz", "w:gz") as archive:
        archive.add(folder / "cifar-100-python", "cifar-100-python")
    return path


def cifar10(folder):
    (inner := folder / "cifar-10-batches-py").mkdir(parents=True)
    files = {"batches.meta": {b"label_names": FINE}}
    train = [tuple(part[n::5] for part in SPLITS["train"]) for n in range(5)]
    names = [*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"]
    for name, (images, labels) in zip(names, [*train, SPLITS["test"]], strict=True):
        pixels = images.transpose(0, 3, 1, 2).reshape(len(labels), -1)
        files[name] = {b"data": pixels, b"labels": labels.tolist()}
    for name, content in files.items():
        (inner / name).write_bytes(pickle.dumps(content, protocol=2))
    with tarfile.open(path := folder / "cifar-10-python.tar.gz", "w:gz") as archive:
        archive.add(inner, inner.name)
    return path
