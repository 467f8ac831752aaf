"""A learning curve: how well a head on fixed features does with fewer of the images."""

from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd

from cnnvit.metrics import Array

SHARES = (0.125, 0.25, 0.5, 1.0)  # of each fold's training families


def learning_curve(
    answer: Callable[[Array, Array], Array],
    labels: Array,
    families: Array,
    held_out: Sequence[Array],
) -> pd.DataFrame:
    """Cross-validates again with a half, a quarter and an eighth of the training families.

    `answer(taught, asked)` fits a head to the first rows and returns its logits for the second.
    `held_out` has each fold's rows. The result has a row for each share, fold and class: how many
    of that class's images were `taught`, how many were `asked`, and how many were `right`.
    """
    classes = int(labels.max()) + 1
    tables = []
    for fold, asked in enumerate(held_out):
        others = np.setdiff1d(np.arange(len(labels)), asked)
        if not len(asked) or not len(others):
            continue
        places = _places(labels[others], families[others], seed=fold)
        for share in SHARES:
            taught = others[places < share]
            is_right = answer(taught, asked).argmax(axis=1) == labels[asked]
            counts = {
                "taught": np.bincount(labels[taught], minlength=classes),
                "asked": np.bincount(labels[asked], minlength=classes),
                "right": np.bincount(labels[asked][is_right], minlength=classes),
            }
            keys = {"share": share, "fold": fold, "label": np.arange(classes)}
            tables.append(pd.DataFrame(keys | counts))
    return pd.concat(tables, ignore_index=True)


def _places(labels: Array, families: Array, seed: int) -> Array:
    """Each image's place, from 0 up to 1, in a random order of the families.

    The images below any share are whole families, with about that share of each class. A family
    of several classes counts with its rarest.
    """
    images = pd.DataFrame({"family": families, "label": labels})
    images["class_size"] = np.bincount(labels)[labels]
    rarest_first = images.sort_values("class_size", kind="stable")
    class_of_family = rarest_first.groupby("family")["label"].first()
    shuffled = class_of_family.sample(frac=1, random_state=seed)
    by_class = shuffled.groupby(shuffled)
    place_of_family = by_class.cumcount() / by_class.transform("size")
    return place_of_family[families].to_numpy()
