"""What an export's answers on a labelled set come to, as figures and in words.

A frame has a row an image: path, label, group, prediction, confidence, status, `is_known` (whether
the model has that class) and `is_trained_on`.
"""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from cnnvit import metrics
from cnnvit.analysis.inspection import Rate, rate_of
from cnnvit.analysis.intervals import ALPHA, balanced_sample, difference
from cnnvit.decision import STATUSES
from cnnvit.errors import Refusal, counted

FEWEST_DIFFERENT = 6  # images or groups. Fewer may all favour one model by chance.
MISTAKES_SHOWN = 10


def summary(frame: pd.DataFrame, normal: str | None) -> dict[str, Any]:
    """Plain values, for JSON. Images of a class that the model lacks are counted apart."""
    scored = frame[frame["is_known"]]
    correct = scored["label"] == scored["prediction"]
    top1 = _rate(correct, scored)
    found = {
        "images": len(scored),
        "top1": top1["share"],
        "top1_interval": top1["interval"],
        "balanced_top1": float(correct.groupby(scored["label"]).mean().mean()),
        "recall": {name: _rate(own, scored) for name, own in correct.groupby(scored["label"])},
        **{status: float((scored["status"] == status).mean()) for status in STATUSES},
        "ok_top1": _rate(correct[scored["status"] == "ok"], scored),
        "trained_on": int(scored["is_trained_on"].sum()),
        "unseen_top1": _rate(correct[~scored["is_trained_on"]], scored),
    }
    if normal is not None:
        passes = scored["prediction"] == normal
        found["normal"] = normal
        found["passed"] = _rate(passes[scored["label"] == normal], scored)
        found["missed"] = _rate(passes[scored["label"] != normal], scored)
    found["unknown_classes"] = {
        name: {"images": len(own), "unfamiliar": float((own == "unfamiliar").mean())}
        for name, own in frame[~frame["is_known"]].groupby("label")["status"]
    }
    mistakes = scored[~correct].sort_values("confidence", ascending=False, kind="stable")
    columns = ["path", "label", "prediction", "confidence", "status"]
    return found | {"mistakes": mistakes[columns].to_dict("records")}


def _rate(hits: pd.Series, frame: pd.DataFrame) -> dict[str, Any]:
    if hits.empty:
        return {"share": None, "interval": None, "images": 0}
    rate = rate_of(hits.to_numpy(), frame.loc[hits.index, "group"].to_numpy())
    return {"share": rate.share, "interval": [rate.low, rate.high], "images": rate.images}


def against(new: pd.DataFrame, old: pd.DataFrame) -> dict[str, Any]:
    """On the images that neither was trained on, of the classes that both have.

    Balanced accuracy decides, as it does between a study's models.
    """
    is_known = new["is_known"] & old["is_known"]
    is_trained_on = new["is_trained_on"] | old["is_trained_on"]
    # Another photo of a subject that a model was trained on flatters it too.
    is_trained_on = is_trained_on.groupby(new["group"]).transform("any")
    kept = is_known & ~is_trained_on
    groups = new["group"][kept]
    if groups.nunique() < 2:
        raise Refusal(
            f"Too few images are left to compare the models on: one or both were trained on "
            f"{is_trained_on.sum():,} of the {len(new):,}, or lack their class. Give new images."
        )
    labels = pd.factorize(new["label"][kept])[0]
    ours, theirs = ((own["label"] == own["prediction"])[kept].to_numpy() for own in (new, old))
    units = groups.to_numpy() if groups.duplicated().any() else None
    gain = difference(balanced_sample(ours, labels, units), balanced_sample(theirs, labels, units))
    verdict = "tied"
    if gain.p_value < ALPHA and groups[ours != theirs].nunique() >= FEWEST_DIFFERENT:
        verdict = "better" if gain.estimate > 0 else "worse"
    return {
        "verdict": verdict,
        "images": len(labels),
        "trained_on": int((is_known & is_trained_on).sum()),
        "of_unknown_classes": int((~is_known).sum()),
        "new_top1": float(ours.mean()),
        "old_top1": float(theirs.mean()),
        "new_balanced_top1": metrics.balanced_top1(labels, ours),
        "old_balanced_top1": metrics.balanced_top1(labels, theirs),
        "gain": gain.estimate,
        "gain_interval": [gain.low, gain.high],
    }


def in_words(found: dict[str, Any]) -> Iterator[str]:
    """The lines that `cnnvit score` prints."""
    low, high = found["top1_interval"]
    top1 = Rate(found["top1"], low, high, found["images"])
    yield f"{found['model']} is right on {top1} of {counted(found['images'], 'image')}."
    yield f"When every class counts alike, it gets {found['balanced_top1']:.1%}."
    if found["trained_on"]:
        yield f"It was trained or tuned on {found['trained_on']:,} of them, which flatters it."
        yield from _sentence("On the other {images:,}, it gets {rate}.", found["unseen_top1"])
    if "normal" in found:
        yield from _sentence("Of {images:,} normal images, it passes {rate}.", found["passed"])
        yield from _sentence("Of {images:,} of other classes, it misses {rate}.", found["missed"])
    yield f"It marks {found['unfamiliar']:.1%} as unfamiliar and {found['unsure']:.1%} as unsure."
    yield from _sentence("On the {images:,} that are ok, it gets {rate}.", found["ok_top1"])
    for name, own in found["unknown_classes"].items():
        yield (
            f"It has no class {name!r}, so that class's {counted(own['images'], 'image')} are not "
            f"scored. It marks {own['unfamiliar']:.0%} of them as unfamiliar."
        )

    yield "\nRecall of each class:"
    width = max(map(len, found["recall"]))
    for name, own in found["recall"].items():
        yield f"  {name:{width}}  {own['images']:6,} images  {_as_rate(own)}"
    mistakes = found["mistakes"]
    if mistakes:
        yield f"\n{counted(len(mistakes), 'mistake')}, the most confident first:"
    for each in mistakes[:MISTAKES_SHOWN]:
        answer = f"{each['prediction']} ({each['confidence']:.2f}, {each['status']})"
        yield f"  {each['path']}: {each['label']} was taken for {answer}"
    if len(mistakes) > MISTAKES_SHOWN:
        yield "  --json lists them all."
    if "against" in found:
        yield "\n" + " ".join(_comparison(found["model"], found["against"]))
    if found["notes"]:
        yield "\n" + "\n".join(found["notes"])


def _as_rate(found: dict[str, Any]) -> Rate:
    low, high = found["interval"]
    return Rate(found["share"], low, high, found["images"])


def _sentence(template: str, found: dict[str, Any]) -> Iterator[str]:
    if found["images"]:
        yield template.format(images=found["images"], rate=_as_rate(found))


def _comparison(model: str, found: dict[str, Any]) -> Iterator[str]:
    link = "with" if found["verdict"] == "tied" else "than"
    low, high = (100 * end for end in found["gain_interval"])
    yield f"{model} is {found['verdict']} {link} {found['model']}."
    yield (
        f"On the same {found['images']:,} images, with every class counting alike, it gets "
        f"{found['new_balanced_top1']:.1%} against {found['old_balanced_top1']:.1%}: a change of "
        f"{100 * found['gain']:+.1f} points (95% interval {low:+.1f} to {high:+.1f})."
    )
    if found["trained_on"]:
        yield f"That leaves out {found['trained_on']:,} images that either was trained or tuned on."
    if found["of_unknown_classes"]:
        yield f"It leaves out {found['of_unknown_classes']:,} of a class that either model lacks."
