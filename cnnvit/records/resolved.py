"""Resolved studies: a study file together with the data and the flags that it was run with.

A command resolves its study once, saves that, and gives the file to each notebook. There is a file
for each data set and set of flags, so running on other data takes nothing away.
"""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from cnnvit import places
from cnnvit.errors import Refusal
from cnnvit.lock import locked
from cnnvit.records.files import read_sealed, write_atomic, write_sealed
from cnnvit.records.formats import DataBinding, Resolved
from cnnvit.records.provenance import now
from cnnvit.records.screens import finalists, read_screening, stored_screen
from cnnvit.records.store import Store
from cnnvit.study.datasets import BUILT_IN, NAMES, DataName
from cnnvit.study.fingerprint import digest
from cnnvit.study.load import load_study, with_flags
from cnnvit.study.schema import Study

BINDING = "datasets.json"
UNSEARCHED = (
    "Related photos were not looked for when these runs were made, so the scores may be too high. "
    "`cnnvit run` looks for them, and trains again if the split changes."
)


def write_resolved(study: Study, store: Store, file: Path, by_command: bool = True) -> Path:
    """`load_study` reads the file, so it can be a notebook's `study`."""
    record = Resolved(
        study=study.model_dump(mode="json", exclude_unset=True),
        declared=_seen_from(store, study),
        made=now(),
        by_command=by_command,
    )
    write_sealed(file, record)
    return file


def save_resolved(study: Study, store: Store, by_command: bool = True) -> Path:
    """Writes it where later commands look for what the study has run on."""
    data = [(dataset.path, dataset.digest, dataset.families_digest) for dataset in study.datasets]
    key = digest([data, study.data, study.flags, by_command])[:12]
    folder = store.study_folder(study)
    with locked(folder / "resolved.lock"):
        return write_resolved(study, store, folder / f"resolved-{key}.json", by_command)


def open_study(
    study: Study | str | Path,
    runs: str | Path | None,
    data: str | None = None,
    arch: str | None = None,
) -> tuple[Study, Store]:
    """The study as it last ran to its end, on `data` if that is given. No image is read.

    The keys are those that its file has today. After a screen, it is the study of the finalists;
    with `arch`, the last one on the same data that had this finalist.
    """
    store = Store(places.runs(runs))
    every = as_run(load_study(study), store, data)
    last = next((each for each in every if is_trained(each, store)), every[0])
    if arch and last.screen:
        for each in (each for each in every if _question(each) == _question(last)):
            if read_screening(each, store) and arch in finalists(each, store).models:
                return finalists(each, store), store
    return after_screen(last, store), store


def _question(study: Study) -> object:
    """A model from other images, or for another rate of misses, is no answer to this."""
    images = [(source_of(dataset), dataset.digest) for dataset in study.datasets]
    return images, study.selection.normal, study.selection.max_miss


def as_run(study: Study, store: Store, data: str | None = None) -> list[Study]:
    """The study with each data set and each set of flags that it was run with, newest first."""
    if study.datasets:
        return [study]
    every = list(resolutions(study, store))
    found = [each for each in every if data is None or data in map(source_of, each.datasets)]
    if found:
        return found
    told = f"{study.name} has no runs on {data or ', '.join(study.data)} in {store.folder} yet."
    others = dict.fromkeys(source_of(dataset) for each in every for dataset in each.datasets)
    if others:
        told += f" It has run on {', '.join(others)}."
    raise Refusal(f"{told} `cnnvit run` it first.")


def after_screen(study: Study, store: Store) -> Study:
    return finalists(study, store) if study.screen else study


def is_trained(study: Study, store: Store) -> bool:
    if study.screen and not read_screening(study, store):
        return False
    study = after_screen(study, store)
    if store.is_searching(study):
        return False
    return all(store.find(job).is_complete for job in store.jobs(study))


def source_of(dataset: DataName) -> str:
    """Its path, or its built-in name."""
    return dataset.path or dataset.name


def sources_of(study: Study) -> str:
    return ", ".join(map(source_of, study.datasets))


def known_datasets(study: Study, store: Store) -> list[DataName]:
    """Those that the study's stored runs were split by, wherever the images were then."""
    found = [_datasets(record) for record in _saved(study, store)]
    found += [binding.datasets for binding in _published(study)]
    return [dataset for datasets in found for dataset in datasets]


def resolutions(study: Study, store: Store, by_command: bool = False) -> Iterator[Study]:
    """Newest first. Those from before the study's file named other data do not count."""
    for record in _saved(study, store):
        is_same_data = record.study["data"] == list(study.data)
        if not (is_same_data or record.declared == _seen_from(store, study)):
            continue
        if record.by_command or not by_command:
            flags = record.study.get("flags")
            with suppress(Refusal):  # the study's file no longer goes with those flags
                yield with_flags(study, flags if isinstance(flags, dict) else {}).on(
                    _datasets(record)
                )
    for binding in _bindings(study, [store.study_folder(study)]):
        if not _is_of_a_namesake(binding, study):
            earlier = _bound(study, binding)
            yield earlier.on(map(_doubted, earlier.datasets))
    if all(name in BUILT_IN for name in study.data):
        yield study.on(BUILT_IN[name] for name in study.data)
    else:
        yield from (_bound(study, binding) for binding in _published(study))


def publish_resolved(study: Study, store: Store, folder: Path) -> None:
    """What lets a published report's records be found, without any path."""
    binding = DataBinding(
        declared=_names(study),
        datasets=tuple(dataset.with_(path="", files_digest="") for dataset in study.datasets),
        self_normalising=True,
        flags=study.flags,
    )
    write_sealed(folder / BINDING, binding)
    if study.candidates:
        whole = with_flags(load_study(study.path), study.flags).on(study.datasets)
        screen = stored_screen(whole, store)
        assert screen
        write_atomic(folder / screen.name, screen.read_bytes())


def _saved(study: Study, store: Store) -> list[Resolved]:
    try:
        files = store.study_folder(study).glob("resolved-*.json")
        records = [read_sealed(file, Resolved) for file in files]
    except Refusal as error:
        raise Refusal(f"{error} Delete it, and `cnnvit run` writes it again.") from None
    return sorted(records, key=lambda record: record.made, reverse=True)


def _datasets(record: Resolved) -> tuple[DataName, ...]:
    stored = record.study["datasets"]
    assert isinstance(stored, list)
    return tuple(map(DataName.model_validate, stored))


def _seen_from(store: Store, study: Study) -> tuple[str, ...]:
    def relative(data: str) -> str:
        if Path(data).parent == places.SHIPPED:  # as `photos` has; an install moves with its venv
            return f"shipped:{Path(data).name}"
        if data in NAMES or Path(data).anchor != store.folder.anchor:  # on another drive
            return data
        return Path(os.path.relpath(data, store.folder)).as_posix()

    return tuple(map(relative, study.data))


def _names(study: Study) -> tuple[str, ...]:
    return tuple(Path(data).name for data in study.data)


def _published(study: Study) -> list[DataBinding]:
    return _bindings(study, [root / "reports" / study.name / "records" for root in places.roots()])


def _bindings(study: Study, folders: list[Path]) -> list[DataBinding]:
    files = [folder / BINDING for folder in folders if (folder / BINDING).is_file()]
    try:
        bindings = [read_sealed(file, DataBinding) for file in files]
    except Refusal as error:
        raise Refusal(f"{error} Delete it, and `cnnvit run` the study again.") from None
    return [binding for binding in bindings if binding.declared == _names(study)]


def _is_of_a_namesake(binding: DataBinding, study: Study) -> bool:
    """Whether the study now names another folder of the same name, which a binding cannot show."""
    for then, today in zip(map(Path, binding.sources), map(Path, study.data), strict=False):
        are_both_there = then.exists() and today.exists()
        if then.name == today.name and are_both_there and not then.samefile(today):
            return True
    return False


def _doubted(dataset: DataName) -> DataName:
    if dataset.is_published:
        return dataset
    return dataset.model_copy(update={"doubts": (*dataset.doubts, UNSEARCHED)})


def _bound(study: Study, binding: DataBinding) -> Study:
    study = with_flags(study, binding.flags)
    if not binding.self_normalising:
        study = study.model_copy(update={"self_normalised": frozenset()})
    datasets = list(binding.datasets)
    for place, source in enumerate(binding.sources):
        if source not in NAMES:
            datasets[place] = datasets[place].model_copy(update={"path": source})
    return study.on(datasets)
