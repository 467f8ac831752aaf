"""Reads a study file: finds it, merges what it extends, and validates it."""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import to_jsonable_python
from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError
from ruamel.yaml.events import AliasEvent, CollectionEndEvent, CollectionStartEvent, Event

from cnnvit import places
from cnnvit.errors import Refusal, nearest
from cnnvit.lock import locked
from cnnvit.study.arguments import checked
from cnnvit.study.datasets import NAMES
from cnnvit.study.fingerprint import digest
from cnnvit.study.recipe import Recipe
from cnnvit.study.schema import NORMALISATION_KEYS, Selection, Study, StudyFile
from cnnvit.study.values import is_file

SUFFIXES = (".yaml", ".yml")
MOST_BYTES, MOST_VALUES, MOST_DEPTH = 2**18, 100_000, 32


@checked
def load_study(study: Study | str | Path, **keys: Any) -> Study:
    """A study by its name in params/, or by its path.

    Keywords are study keys, and merge as they would in a file that `extends` it. The result is
    another study, with a name of its own. Its paths start at the project.

    >>> study = cnnvit.load_study("demo", seeds=[1, 2], recipe={"epochs": 3})
    >>> study.recipe.epochs, list(study.models)
    (3, ['cnn', 'vit'])
    """
    if not isinstance(study, Study) and Path(study).suffix == ".json":
        study = _read_resolved(places.in_project(study))
    if isinstance(study, Study) and not keys:
        return study
    named = study.path if isinstance(study, Study) else study
    if str(named).endswith(SUFFIXES):
        named = places.in_project(named)
    path = _find(str(named), places.project(), places.roots())
    if not keys:
        return _load(path)
    # The notebooks that run a study are given a file, so the keywords become one.
    try:
        keys = to_jsonable_python(keys, fallback=lambda array: array.tolist())
    except AttributeError:
        raise Refusal(
            "load_study takes what a study file can hold. For a model of your own, save it with "
            "%%writefile nets.py, and give models={'mine': {'model': 'nets.py:make'}}."
        ) from None
    _anchor_paths(keys, places.in_project)
    keys = {"extends": str(path), **keys}
    file = _changed() / f"{path.stem}-{digest(repr(keys))[:6]}.yaml"
    with locked(_changed() / "lock"):  # parallel jobs make the same call
        if not file.exists():
            YAML().dump(keys, file)
        try:
            return _load(file)
        except Refusal as error:
            file.unlink()
            raise Refusal(str(error).replace(str(file), "load_study")) from None


def with_flags(study: Study, flags: dict[str, Any]) -> Study:
    """The same study, under the same name, with the keys that the command line set."""
    return study if flags == study.flags else _load(study.path, flags)


def _read_resolved(path: Path) -> Study:
    """What a command hands to its notebooks: see `cnnvit.records.resolved`."""
    try:
        return Study.model_validate(json.loads(path.read_bytes())["study"])
    except (OSError, ValueError, KeyError, TypeError):
        raise Refusal(
            f"{path} is not a study that `cnnvit run` has resolved. Give a name or a YAML file."
        ) from None


def baselines(study: Study) -> list[Study]:
    """Its baseline, that one's baseline, and so on."""
    found = {study.path.resolve(): study}
    while study.baseline and Path(study.baseline).resolve() not in found:
        study = load_study(study.baseline)
        found[study.path.resolve()] = study
    return list(found.values())[1:]


def _changed() -> Path:
    return places.cache() / "studies"


def _load(path: Path, flags: Mapping[str, Any] = {}) -> Study:
    files: list[dict[str, Any]] = []
    keys = _read(path, (), files)
    _drop_published_rule(keys, files)
    if "screen" in flags and "screen" not in keys:
        raise Refusal(f"{path.stem} has no screen for --quick to stop after. Try the study photos.")
    keys = merge(keys, dict(flags), ())
    try:
        valid = StudyFile.model_validate(keys)
    except ValidationError as error:
        where = f"{path.stem} with these flags" if flags else path
        raise Refusal(explain(error, f"{where}: ", StudyFile)) from None
    if "max_miss" in flags.get("selection", {}) and not valid.selection.normal:
        raise Refusal("--max-miss limits what passes as normal, so name that class with --normal.")
    own = _self_normalised(valid, files)
    return Study(path=path, self_normalised=own, flags=dict(flags), **dict(valid))


def _self_normalised(study: StudyFile, files: list[dict[str, Any]]) -> frozenset[str]:
    """The pretrained archs for which the study sets no mean and deviation.

    Those are meant for the models that their file knows of, or for all if it knows of none. So a
    checkpoint that is added to `demo` does not get the statistics of digits. `files` has the
    study's own keys first, and then each parent's.
    """
    pretrained = {arch for arch, entry in study.models.items() if entry.weights}
    if not NORMALISATION_KEYS & study.recipe.model_fields_set:
        return frozenset(pretrained)
    added_later: set[str] = set()
    for place, keys in enumerate(files):
        recipe = keys.get("recipe") or {}
        if any(recipe.get(key) for key in NORMALISATION_KEYS):
            knows_models = any(each.get("models") for each in files[place:])
            return frozenset(pretrained & added_later if knows_models else ())
        for arch, entry in (keys.get("models") or {}).items():
            if {"model", "weights"} & set(entry or ()):
                added_later.add(str(arch))
    return frozenset()


def _drop_published_rule(merged: dict[str, Any], files: list[dict[str, Any]]) -> None:
    """A publication's weights and size limit suit its budget. A study that only inherits them has
    not asked for them."""

    def inherited(key: str) -> bool:
        rules = [(keys, keys.get("selection")) for keys in files]
        setters = [keys for keys, rule in rules if isinstance(rule, dict) and rule.get(key)]
        return bool(setters) and all("published" in k and k is not files[0] for k in setters)

    if isinstance(rule := merged.get("selection"), dict):
        if inherited("weights") and rule.get("weights") == Selection().weights.used:
            del rule["weights"]
        if inherited("max_params") and not merged.get("budget"):
            rule.pop("max_params", None)


def explain(error: ValidationError, prefix: str, schema: type[BaseModel]) -> str:
    """pydantic's findings, a line each, with the key and what would be right."""
    lines: dict[str, str] = {}
    for finding in error.errors():
        key = ".".join(str(part) for part in finding["loc"])
        if any(seen.startswith(f"{key}.") for seen in lines):
            continue  # a list that is "too short" only because its item was refused
        if finding["type"] == "extra_forbidden" and key in Recipe.model_fields:
            text = f"unknown key. It belongs to the recipe, as in recipe: {{{key}: ...}}"
        elif finding["type"] == "extra_forbidden":
            text = f"unknown key. {nearest(finding['loc'][-1], _keys(schema, finding['loc']))}"
        elif finding["type"] == "missing":
            text = "is missing; add it."
        elif finding["type"] == "value_error":
            text = str(finding["ctx"]["error"])
        elif finding["type"] == "tuple_type":
            text = f"expected a list, with a dash before each item, not {finding['input']!r}"
        elif finding["type"] == "model_type":
            text = f"expected keys and values, as in {{key: value}}, not {finding['input']!r}"
        else:
            text = f"{finding['msg']}, not {finding['input']!r}"
        lines[key] = f"{prefix}{key}: {text}" if key else prefix + text
    return "\n".join(lines.values())


def _keys(schema: type[BaseModel], location: tuple[int | str, ...]) -> list[str]:
    """The keys allowed beside the last part of `location`."""
    path = iter(location[:-1])
    for part in path:
        kind = schema.model_fields[str(part)].annotation
        if getattr(kind, "__origin__", None) in (dict, tuple):
            next(path)
        schema = next(k for k in (kind, *get_args(kind)) if hasattr(k, "model_fields"))  # type: ignore[assignment]
    return [*schema.model_fields, *(["extends"] if schema is StudyFile else [])]


def _find(study: str, base: Path, roots: list[Path], skip: Path | None = None) -> Path:
    named = [root / "params" / f"{study}.yaml" for root in roots]
    for path in (*named, base / Path(study).expanduser(), _changed() / f"{study}.yaml"):
        if path.is_file() and path.resolve() != skip:
            return path.resolve()
    if study.endswith(SUFFIXES) or Path(study).name != study:
        raise Refusal(f"There is no study file {base / study}.")
    names = sorted({p.stem for root in roots for p in (root / "params").glob("*.yaml")})
    raise Refusal(f"There is no study named {study!r}. {nearest(study, names)}")


def _other_study(path: Path, key: str, name: object) -> Path:
    try:
        return _find(str(name), path.parent, places.roots(), skip=path)
    except Refusal as error:
        is_self = str(name) in (path.stem, path.name, str(path)) or path.parent / str(name) == path
        told = "the study names itself. Name another, such as demo." if is_self else error
        raise Refusal(f"{path}: {key}: {told}") from None


def _read(path: Path, children: tuple[Path, ...], files: list[dict[str, Any]]) -> dict[str, Any]:
    """The merged keys. Each file's own keys are added to `files`, the study's first."""
    if path in children:
        raise Refusal(f"{path}: extends: the studies extend each other in a circle.")
    if path.stat().st_size > MOST_BYTES:
        raise Refusal(f"{path} is no study file: those have at most {MOST_BYTES // 2**10} KiB.")
    try:
        # YAML 1.2, so 3e-4 is a number; given bytes, the parser honours a byte-order mark.
        _check_size(path, YAML(typ="safe", pure=True).parse(path.read_bytes()))
        keys = YAML(typ="safe", pure=True).load(path.read_bytes())
    except YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        if mark is None:
            raise Refusal(f"{path} is not UTF-8 text; save it as UTF-8. ({error})") from None
        problem = getattr(error, "problem", "")
        hint = " Indent with spaces, not tabs." if "\\t" in problem else ""
        hint += ' Put text that has a colon in "quotes".' * ("mapping values" in problem)
        if "\N{NO-BREAK SPACE}".encode() in path.read_bytes():  # as pasted from a web page
            hint += " The file has no-break spaces: replace them with plain ones."
        raise Refusal(f"{path}, line {mark.line + 1}: {problem}.{hint}") from None
    if not isinstance(keys, dict):
        raise Refusal(f"{path} must hold keys and values, such as 'extends: paper'.")
    _anchor_paths(keys, path.parent.joinpath)
    files.append(keys)
    if keys.get("baseline") is not None and not children:
        keys["baseline"] = str(_other_study(path, "baseline", keys["baseline"]))
    if isinstance(lender := keys.get("published"), str):
        keys["published"] = _borrow(path, lender, children)
    parent: dict[str, Any] = {}
    if (extends := keys.pop("extends", None)) is not None:
        parent = _read(_other_study(path, "extends", extends), (*children, path), files)
        # A study must say for itself what it is, and whether test data may choose its model.
        for key in ("title", "note", "publish_weights", "baseline", "published", "appendix"):
            parent.pop(key, None)
        if isinstance(parent.get("selection"), dict):
            parent["selection"].pop("split", None)
    try:
        return merge(parent, keys, ())
    except Refusal as error:
        raise Refusal(f"{path}: {error}") from None


def _borrow(path: Path, lender: str, children: tuple[Path, ...]) -> dict[str, Any]:
    """Another study's claims, for a study that runs a part of it."""
    keys = _read(_other_study(path, "published", lender), (*children, path), [])
    if not isinstance(keys.get("published"), dict):
        raise Refusal(f"{path}: published: the study {lender} has no claims to borrow.")
    labels = {arch: own.get("label", arch) for arch, own in keys.get("models", {}).items()}
    return {"labels": labels} | keys["published"]


def _check_size(path: Path, events: Iterable[Event]) -> None:
    """Before anything is built, since a few nested aliases stand for billions of values."""
    values, sizes = 0, {}
    inside: list[tuple[str | None, int]] = []  # each open list's or mapping's anchor, and its start
    for event in events:
        if isinstance(event, CollectionStartEvent):
            inside.append((event.anchor, values))
        elif isinstance(event, CollectionEndEvent):
            anchor, start = inside.pop()
            sizes[anchor] = values - start
        elif isinstance(event, AliasEvent):
            if event.anchor in dict(inside):
                raise Refusal(f"{path}: the alias *{event.anchor} is inside itself. Write it out.")
            values += sizes.get(event.anchor, 0)
        if (values := values + 1) > MOST_VALUES or len(inside) > MOST_DEPTH:
            raise Refusal(
                f"{path} holds over {MOST_VALUES:,} values, counting what its aliases stand for, "
                f"or is nested over {MOST_DEPTH} deep. Write its keys out plainly."
            )


def merge(parent: dict[str, Any], child: dict[str, Any], at: tuple[str, ...]) -> dict[str, Any]:
    """Mappings merge key by key, anything else replaces, and null removes."""
    merged = dict(parent)
    if at[:-1] == ("models",) and re.match(r"timm:.*\.", str(child.get("model"))):
        merged.pop("weights", None)  # the name has a tag of its own
    for key, value in child.items():
        if value is None:
            _check_removal(key, parent, at)
            merged.pop(key, None)
        elif isinstance(value, dict):
            inherited = merged.get(key)
            merged[key] = merge(inherited if isinstance(inherited, dict) else {}, value, (*at, key))
        else:
            merged[key] = value
    return merged


def _check_removal(key: str, parent: dict[str, Any], at: tuple[str, ...]) -> None:
    """A misspelt key set to null would remove nothing, and validation would never see it."""
    if key in parent or "args" in at[2:]:
        return
    try:
        known = list(parent) if at == ("models",) else _keys(StudyFile, (*at, key))
    except (KeyError, StopIteration):
        return  # the mapping that holds it is wrong, which validation reports
    if key not in known:
        hint = nearest(key, known) if known else "Give it a value."
        raise Refusal(f"{'.'.join(map(str, (*at, key)))}: there is no such key to remove. {hint}")


def _tidy(data: Any) -> Any:
    is_path = isinstance(data, str) and Path(data).is_absolute()
    return str(places.tidy(Path(data))) if is_path else data


def _anchor_paths(keys: dict[str, Any], locate: Callable[[Path], Path]) -> None:
    """Makes the paths absolute. Values of a wrong type are left to validation."""

    def anchored(value: Any) -> Any:
        is_path = isinstance(value, str) and value and value not in NAMES
        return str(locate(Path(value).expanduser())) if is_path else value

    if data := keys.get("data"):
        listed = data if isinstance(data, list) else [data]
        keys["data"] = [_tidy(anchored(item)) for item in listed]
    if notebooks := keys.get("notebooks"):  # a bare name is a shipped notebook
        listed = notebooks if isinstance(notebooks, list) else [notebooks]
        keys["notebooks"] = [anchored(n) if str(n).endswith(".ipynb") else n for n in listed]
    if isinstance(evaluation := keys.get("evaluation"), dict):
        for key in evaluation.keys() & {"official_corruptions"}:
            evaluation[key] = anchored(evaluation[key])
    if isinstance(models := keys.get("models"), dict):
        for entry in models.values():
            if isinstance(entry, dict) and ".py:" in str(entry.get("model")):
                file, _, maker = str(entry["model"]).rpartition(":")
                entry["model"] = f"{anchored(file)}:{maker}"
            if isinstance(entry, dict) and is_file(str(entry.get("weights"))):
                entry["weights"] = anchored(entry["weights"])
