"""What names a data set, and the built-in ones, whose digests are pinned."""

from typing import TYPE_CHECKING, Any

from pydantic import ConfigDict

from cnnvit.study.values import Frozen

if TYPE_CHECKING:
    from cnnvit.study.schema import Study


class DataName(Frozen):
    """The digest leaves out every name, so those come with the data, as it was last read."""

    model_config = ConfigDict(extra="ignore")  # Stored files have keys that are no longer used.

    name: str
    digest: str
    classes: int
    class_names: tuple[str, ...] = ()  # empty for built-in data, whose records have them
    leaks: tuple[tuple[str, ...], ...] = ()  # copies of one picture across the data's own splits
    broken: tuple[str, ...] = ()  # unreadable images that were left out
    notes: tuple[str, ...] = ()  # how it was read, and what was left out
    doubts: tuple[str, ...] = ()  # what may spoil a study, with the remedy
    path: str = ""  # where it was read; empty for built-in data, and in a published study
    files_digest: str = ""  # of the names and sizes of the files there
    depth: int | None = None  # the bits of its deep grey images, where their files declare none
    families: str = ""  # which images stay together, as data/families.py packs it
    families_digest: str | None = None  # of that, for a run's id
    searched: bool = False  # whether the model looked for related photos and for mirror images
    crowded: tuple[int, ...] = ()  # the classes in which related photos had to be parted
    family_count: int = 0  # families of two or more related photos
    family_examples: tuple[tuple[str, ...], ...] = ()  # a few of them, by their files' names
    mirror_changes_label: bool = False  # as with left and right, so no run mirrors its images

    @property
    def is_published(self) -> bool:
        """Published results rest on its split, so related photos are never looked for."""
        return self.digest in PUBLISHED or self.name in NAMES

    def with_(self, **changes: Any) -> "DataName":
        """A validated copy, in which lists have become tuples."""
        return DataName.model_validate(self.model_dump() | changes)


BUILT_IN = {
    known.name: known
    for known in (
        DataName(
            name="cifar100",
            digest="b19a4a40eb878341d0b4c9f30174471f7ef41291f14666b09342d00217c805f7",
            classes=100,
        ),
        DataName(
            name="digits",
            digest="4f453fc4bc06bb2beb5a90ca7ad8b919c6399c86eac0f6b35e74bfbb44abbe18",
            classes=10,
        ),
    )
}
# These are known by their authors' files, not by a pixel digest: each one's address and MD5.
ARCHIVES = {
    "cifar10": (
        "https://www.cs.toronto.edu/~kriz/cifar-10-python.tar.gz",
        "c58f30108f718f92721af3b95e74349a",
    ),
    "tiny-imagenet": (
        "http://cs231n.stanford.edu/tiny-imagenet-200.zip",
        "90528d7ca1a48142e341f4ef8d21d0de",
    ),
}
PUBLISHED = (
    *(known.digest for known in BUILT_IN.values()),
    "2574a8c018569c4052d32b46726af60f78e604c0badd46ad943d41f61b2402fa",  # cifar10-subset
    "9ae69a04ed6b831ca9b280d6663fc7d01d9154346c00ed2fe2a1dcc3f1295a8a",  # tiny-imagenet-subset
)
NAMES = (*BUILT_IN, *ARCHIVES)
TITLES = {
    "cifar10": "CIFAR-10",
    "cifar100": "CIFAR-100",
    "tiny-imagenet": "Tiny ImageNet",
    "digits": "scikit-learn's handwritten digits",
}
CREDITS = {
    **dict.fromkeys(
        ("cifar10", "cifar100"),
        "Collected by Alex Krizhevsky, Vinod Nair and Geoffrey Hinton, and labelled by students "
        "(2009).",
    ),
    "tiny-imagenet": "Made for Stanford's CS231n from ImageNet, with its labellers' labels.",
    "digits": "From the UCI optical digits collection of E. Alpaydin and C. Kaynak (1998).",
}


def name_data(name: str, digest: str, classes: int) -> DataName:
    """The built-in data set with this digest, or else the user's own, never under its name."""
    for known in BUILT_IN.values():
        if known.digest == digest:
            return known
    borrowed = _letters(name) in map(_letters, NAMES)
    return DataName(name=f"own-{name}" if borrowed else name, digest=digest, classes=classes)


def _letters(name: str) -> str:
    return "".join(filter(str.isalnum, name.lower()))


def is_other_data(study: "Study", datasets: list[DataName]) -> bool:
    """Whether a study of built-in data was given something else in its place."""
    return set(study.data) <= set(NAMES) and set(study.data) != {d.name for d in datasets}
