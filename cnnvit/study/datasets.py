"""What names a data set, and the built-in ones, whose digests are pinned."""

from cnnvit.study.schema import Frozen, Study


class DataName(Frozen):
    name: str
    digest: str
    classes: int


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
TITLES = {"cifar100": "CIFAR-100", "digits": "scikit-learn's handwritten digits"}
CREDITS = {
    "cifar100": "Collected by Alex Krizhevsky, Vinod Nair and Geoffrey Hinton, and labelled by "
    "students (2009).",
    "digits": "From the UCI optical digits collection of E. Alpaydin and C. Kaynak (1998).",
}


def name_data(name: str, digest: str, classes: int) -> DataName:
    """The built-in data set with this digest, or else the user's own, never under its name."""
    for known in BUILT_IN.values():
        if known.digest == digest:
            return known
    borrowed = name.lower().replace("-", "").replace("_", "") in BUILT_IN
    return DataName(name=f"own-{name}" if borrowed else name, digest=digest, classes=classes)


def is_other_data(study: Study, datasets: list[DataName]) -> bool:
    """Whether a study of built-in data was given something else in its place."""
    declared = [BUILT_IN.get(name) for name in study.data]
    return all(declared) and set(declared) != set(datasets)
