import numpy as np

from cnnvit.training.curve import SHARES, learning_curve


def test_the_curve_teaches_whole_families_of_every_class_and_never_those_asked():
    families = np.repeat(np.arange(200), 3)
    labels = np.where(families < 10, 2, families % 2)
    held_out = [np.flatnonzero(families % 5 == fold) for fold in range(5)]
    calls = []

    def answer(taught, asked):
        calls.append((taught, asked))
        return np.eye(3)[np.minimum(labels[asked], 1)]  # the last class is always missed

    curve = learning_curve(answer, labels, families, held_out)

    assert len(calls) == 5 * len(SHARES)
    for taught, asked in calls:
        assert not set(families[taught]) & set(families[asked])
        assert set(np.bincount(families[taught])) == {0, 3}
        assert set(labels[taught]) == {0, 1, 2}
    totals = curve.groupby(["share", "label"])[["taught", "asked", "right"]].sum()
    assert totals.loc[1.0].to_numpy().tolist() == [[1140, 285, 285], [1140, 285, 285], [120, 30, 0]]
    assert totals.loc[0.5, "taught"].tolist() == [570, 570, 60]
