"""The commands that a report suggests, such that they work as typed for its study and data."""

import shlex
from collections.abc import Iterator, Mapping

from cnnvit import places
from cnnvit.analysis.runs import StudyRuns
from cnnvit.records.resolved import source_of
from cnnvit.study.schema import Reading

ID_LETTERS = 6


def model_folder(runs: StudyRuns, arch: str) -> str:
    """Named for the run, since an export never replaces an earlier one."""
    return f"model-{runs.best_run(arch).completion.id[:ID_LETTERS]}"


def export_command(runs: StudyRuns, arch: str) -> str:
    words = ["cnnvit", "export", _study(runs), "--arch", arch]
    if runs.dataset.path and not runs.study.is_public:
        words += ["--data", runs.dataset.path]
    if len(runs.study.datasets) > 1:
        words += ["--dataset", runs.dataset.name]
    return shlex.join([*words, *_runs_folder(runs), "--out", model_folder(runs, arch)])


def run_command(runs: StudyRuns, **changes: object) -> str:
    """The study again, with its flags. A change to None leaves a flag out."""
    words = ["cnnvit", "run", _study(runs)]
    for dataset in runs.study.datasets:
        words += ["--data", _data(runs, source_of(dataset))]
    values = _leaves(runs.study.flags) | changes
    return shlex.join([*words, *_flags(values), *_runs_folder(runs)])


def compare_command(runs: StudyRuns, arch: str) -> str:
    """Scores this model against an earlier export on the study's data."""
    words = ["cnnvit", "score", model_folder(runs, arch), _data(runs, source_of(runs.dataset))]
    return shlex.join([*words, *_reading(runs), "--against", "OLD-MODEL"])


def _study(runs: StudyRuns) -> str:
    path = runs.study.path
    if path.parent in [root / "params" for root in places.roots()]:
        return runs.study.name
    return path.name if runs.study.is_public else str(path)


def _data(runs: StudyRuns, source: str) -> str:
    """A published page names no folder, and its records know of none."""
    is_unknown = runs.dataset.class_names and not runs.dataset.path
    return "YOUR-PHOTOS" if runs.study.is_public or is_unknown else source


def _runs_folder(runs: StudyRuns) -> list[str]:
    if runs.study.is_public or runs.store.folder == places.runs():
        return []
    return ["--runs", str(runs.store.folder)]


def _reading(runs: StudyRuns) -> list[str]:
    keys = runs.study.model_dump(mode="json", include=set(Reading.model_fields))
    return list(_flags(keys))


def _leaves(keys: Mapping[str, object]) -> dict[str, object]:
    """Each flag is named for the key that it sets, without the keys above that."""
    leaves: dict[str, object] = {}
    for key, value in keys.items():
        leaves |= _leaves(value) if isinstance(value, dict) else {key: value}
    return leaves


def _flags(values: Mapping[str, object]) -> Iterator[str]:
    for key, value in values.items():
        flag = "--" + key.replace("_", "-")
        if value is True:
            yield flag
        elif value is not None and value is not False:
            for each in value if isinstance(value, list) else [value]:
                yield from (flag, str(each))
