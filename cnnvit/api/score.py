"""`cnnvit score`: an export's results on all of a labelled set, alone or against another's."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from joblib import Parallel, cpu_count, delayed
from PIL import Image
from tqdm import tqdm

from cnnvit.analysis.scoring import against, summary
from cnnvit.data.cache import locate
from cnnvit.data.decoding import MOST_THREADS
from cnnvit.data.families import joined
from cnnvit.data.pixels import UNREADABLE
from cnnvit.data.sources.detect import find_source
from cnnvit.data.sources.names import spelling
from cnnvit.data.sources.source import LITTER, NOT_IMAGES, Source, ToScore
from cnnvit.data.split import pixel_hash
from cnnvit.deploy.classifier import Classifier
from cnnvit.errors import Refusal, counted
from cnnvit.metrics import Array

MOST_BROKEN_LISTED = 20


def score_export(folder: Path, data: str, old: Path | None, keys: dict[str, Any]) -> dict[str, Any]:
    """`keys` say how to read the data, as in a study file."""
    try:
        models = [Classifier(each, threads=1) for each in (folder, old) if each]
    except (OSError, ValueError) as error:
        raise Refusal(str(error)) from None
    about = models[0].about
    reading = ToScore(**keys, classes=about["classes"], depth=about["preprocessing"].get("depth"))
    _, read = find_source(locate(data), reading)
    source = read()
    if source.notes.stops:
        raise Refusal(f"{data}: {' '.join(source.notes.stops)}")
    for model in models:
        if not any(_class_in(model, name) for name in source.classes):
            raise Refusal(
                f"{data} has the classes {', '.join(source.classes[:10])}, and {model.folder} "
                f"knows none of them. Name them as it does: {', '.join(model.classes)}."
            )

    frames, broken = _answers(models, source)
    if broken and not reading.skip_broken:
        listed = "".join(f"  {line}\n" for line in broken[:MOST_BROKEN_LISTED])
        raise Refusal(
            f"{data} has {counted(len(broken), 'image')} that cannot be read:\n{listed}Replace or "
            "remove them, or leave them out with --skip-broken."
        )
    if not frames[0]["is_known"].any():
        raise Refusal(f"{data} has no readable image of a class that {folder} knows.")
    found = {"model": str(folder), "data": data} | summary(frames[0], about.get("normal"))
    if old:
        found["against"] = {"model": str(old)} | against(*frames)

    notes = [*source.notes.told, *source.notes.doubts]
    for reason, names in (source.notes.skipped | {"unreadable images": broken}).items():
        if names and reason not in (LITTER, NOT_IMAGES):
            notes.append(f"Left out: {len(names):,} {reason}.")
    for model in models:
        if "image_keys" not in model.training:
            notes.append(
                f"{model.folder} does not list the images that it was trained on, so it may be "
                "flattered by some of these. A new export of it would list them."
            )
    return found | {"notes": notes}


def _class_in(model: Classifier, label: str) -> str | None:
    """The model's class of this name, in whichever spelling."""
    if label in model.classes:
        return label
    alike = [name for name in model.classes if spelling(name) == spelling(label)]
    return alike[0] if len(alike) == 1 else None


def _answers(models: list[Classifier], source: Source) -> tuple[list[pd.DataFrame], list[str]]:
    """For each model, a frame as `cnnvit.analysis.scoring` takes it; and the unreadable images."""
    listed: list[tuple[str, int, str]] = []
    for part in source.parts.values():
        groups = part.groups or [""] * len(part.names)
        listed += zip(part.names, part.labels.tolist(), groups, strict=True)
    loaders = (load for part in source.parts.values() for load in part.loaders)
    workers = Parallel(min(MOST_THREADS, cpu_count()), prefer="threads", return_as="generator")
    results = workers(map(delayed(partial(_ask, models)), loaders))
    progress = tqdm(results, "Scoring", len(listed), disable=None, leave=False)

    images: list[tuple[object, ...]] = []
    answers, broken = [], []
    for result, (name, label, group) in zip(progress, listed, strict=True):
        if isinstance(result, str):
            broken.append(f"{name}: {result}")
            continue
        key, own = result
        images.append((name, source.classes[label], group or len(images), key))
        answers.append(own)
    if not images:
        raise Refusal(f"No image can be read. {broken[0]}.")
    table = pd.DataFrame(images, columns=["path", "label", "group", "key"])
    keys = table.pop("key").to_numpy(np.uint64)
    table["group"] = joined(keys, pd.factorize(table["group"])[0])  # copies count as one

    frames = []
    for place, model in enumerate(models):
        frame = pd.DataFrame([own[place] for own in answers]).rename(
            columns={"label": "prediction"}
        )
        known = table["label"].map({name: _class_in(model, name) for name in source.classes})
        frame["label"] = known.fillna(table["label"])
        frame["is_known"] = known.notna()
        frame["is_trained_on"] = np.isin(keys, model.training.get("image_keys", keys[:0]))
        frames.append(frame.join(table[["path", "group"]]))
    return frames, broken


def _ask(
    models: list[Classifier], load: Callable[[], Array]
) -> tuple[int, list[dict[str, Any]]] | str:
    """The image's key, as training has it, and each model's answer; or why it cannot be read."""
    try:
        pixels = load()
    except UNREADABLE as error:
        return str(error)
    photo = Image.fromarray(pixels)
    answers = [model.answer(model.shrink(photo)) for model in models]
    for answer in answers:
        del answer["probabilities"]
    return int.from_bytes(pixel_hash(pixels)[:8], "little"), answers
