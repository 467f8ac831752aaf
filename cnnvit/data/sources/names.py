"""What the names of classes, groups, folders and columns say."""

import re
import unicodedata
from collections.abc import Collection
from functools import lru_cache

import pandas as pd

SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
    **dict.fromkeys(("eval", "evaluation"), "evaluation"),  # the test set, unless there is one
}
UNLABELLED = re.compile(
    r"((un|no|non|not|without|missing)(label|tag|annotat|sort|classif|class|categor|assign)"
    r"(s|l?ed|ged|ied|i[sz]ed|y|ion)?|to(be)?(label|sort)(l?ed)?|todo)"
    r"(images?|imgs|photos|data|set)?"
)
BLANKS = {"na", "n/a", "nan", "null", "?", "-"}
# At most this share of the usual spelling's images, another case is a slip. The case of one or two
# letters often tells classes apart, as with handwritten a and A.
RARE, RARE_IF_SHORT = 1 / 3, 1 / 10


def composed(text: str) -> str:
    """macOS spells é in two parts."""
    return unicodedata.normalize("NFC", text)


def stem(name: str) -> str:
    return name.rpartition(".")[0] or name


def words(name: str) -> list[str]:
    """As in train_labels, trainLabels or "Train labels"."""
    return re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def typed(name: str) -> str:
    """As a flag's value."""
    return name if re.fullmatch(r"[\w.-]+", name) else f'"{name}"'


def split_of(*names: str) -> str:
    """The split that the first of these file or folder names speaks of; empty if none does."""
    for name in names:
        name = re.sub(r"(?i)train[ _-]?val(id)?(?![a-z])", "train", name)  # both, beside a test set
        name = re.sub(r"(?i)(train|val|valid|test)(set|data)", r"\1", name)
        said = {word for word in words(name) if word in SPLIT_NAMES}
        said = said - {"dev", "eval", "evaluation"} or said  # test-dev is a test set
        splits = {SPLIT_NAMES[word] for word in said}
        if len(splits) == 1:
            return splits.pop()
    return ""


def is_series(names: Collection[str]) -> bool:
    """Whether they differ in their numbers alone, as part_1 and part_2 do."""
    return len({re.sub(r"\d+", "", spelling(name)) for name in names}) == 1


def _tidied(text: str) -> str:
    """Without what nobody means: the width of letters, spaces, and zeros around a whole number."""
    text = re.sub("[\uff00-\uffef]+", lambda wide: unicodedata.normalize("NFKC", wide[0]), text)
    text = " ".join(re.sub("[\u200b\u2060\ufeff]", "", composed(text)).split())
    text = re.sub(r"(?<!\d) | (?!\d)", "", text)  # "1 2" is not "12"
    return re.sub(r"^(-?)0*(\d+)(\.0+)?$", r"\1\2", text)


@lru_cache(2**12)
def spelling(text: str) -> str:
    """The same for every way to write one name."""
    return _tidied(text).casefold()


def usual_spellings(labels: pd.Series, keep: Collection[str] = ()) -> dict[str, str]:
    """The labels that are another spelling of a more common one, and that one."""
    counts = {str(label): count for label, count in labels.value_counts().items()}
    by_spelling: dict[str, list[str]] = {}
    respelt = {}
    for label in sorted(counts, key=lambda label: (-counts[label], len(label), label)):
        kept = by_spelling.setdefault(spelling(label), [])
        share = RARE if len(label) > 2 else RARE_IF_SHORT
        usual = [other for other in kept if _tidied(other) == _tidied(label)]
        usual += [other for other in kept if counts[label] <= share * counts[other]]
        if usual and label not in keep:
            respelt[label] = usual[0]
        else:
            kept.append(label)
    return respelt


def means_unlabelled(label: str) -> bool:
    return bool(UNLABELLED.fullmatch("".join(words(label))))


def doubts(classes: list[str]) -> list[str]:
    """Of labels that may be no class of their own. Each kind is told once."""
    known = set(classes)
    spelt_twice = pd.Index(map(spelling, classes)).duplicated(keep=False)
    alike = [name for name in pd.Index(classes)[spelt_twice] if len(name) > 1]
    blank = [name for name in classes if name.casefold() in BLANKS or means_unlabelled(name)]
    pieces = {name: set(re.split(r"[ ,;|+]+", name)) for name in classes}
    mixed = [name for name, own in pieces.items() if len(own) > 1 and own <= known]
    odd = [name for name in classes if name.casefold() in ("test", "thumbnails")]
    kinds = {
        "differ only in case. If they are one class, spell them alike.": alike,
        "may stand for a missing label. If so, leave it out with --exclude.": blank,
        "may be several labels in one. If so, leave them out with --exclude.": mixed,
        "is read as a class. If it is none, leave it out with --exclude.": odd,
    }
    return [f"{', '.join(map(repr, own[:4]))} {text}" for text, own in kinds.items() if own]
