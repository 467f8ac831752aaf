"""The confusion matrix."""

import numpy as np
import pandas as pd

from cnnvit.report.style import Figure, name_rows, short


def confusion_matrix(counts: pd.DataFrame, drawn: list[int]) -> Figure:
    """True classes down and answers across; of those at the places `drawn`."""
    shares = counts.div(counts.sum(axis=1).clip(lower=1), axis=0).to_numpy()[np.ix_(drawn, drawn)]
    counts, side = counts.iloc[drawn, drawn], min(8, 2.6 + 0.27 * len(drawn))
    figure = Figure((side, side), layout="constrained")
    axis, places = figure.subplots(), range(len(drawn))
    axis.pcolormesh(places, places, np.sqrt(shares), cmap="Blues", vmin=0, vmax=1, edgecolors="w")
    for (row, column), count in np.ndenumerate(counts.to_numpy()):
        if count:
            ink = "white" if shares[row, column] > 0.35 else "black"
            axis.text(column, row, count, color=ink, ha="center", va="center", size=8)
    name_rows(axis, counts.index)
    axis.set_xticks(places, map(short, counts), rotation=45, ha="right", rotation_mode="anchor")
    axis.set(xlabel="Answer", ylabel="Label", aspect="equal", frame_on=False)
    axis.grid(False)
    return figure
