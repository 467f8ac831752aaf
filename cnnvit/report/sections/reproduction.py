"""A publication's figures beside the study's own."""

from collections import Counter
from collections.abc import Iterator

import pandas as pd

from cnnvit.analysis.claims import Check, checks
from cnnvit.analysis.findings import Findings
from cnnvit.errors import counted
from cnnvit.report.blocks import Block, Prose, Table
from cnnvit.report.words import MEASURES, RUNTIMES, listing
from cnnvit.study.datasets import is_other_data
from cnnvit.study.schema import Claim, Study


def subject(claim: Claim, study: Study) -> str:
    measure, labels = MEASURES[claim.measure], [study.labels[arch] for arch in claim.models]
    if len(labels) == 1:
        return f"{measure.title}: {labels[0]}"
    joined = (" ÷ " if claim.measure == "latency_ratio" else " − ").join(labels)
    return f"{measure.title.replace('%', 'points')}: {joined}"


def published(claim: Claim) -> str:
    """With the digits that it was given."""
    scale = MEASURES[claim.measure].scale
    return ", ".join(f"{scale * x:g}" for x in claim.figure).replace("-", "−") or "higher"


def ours(check: Check) -> str | None:
    return MEASURES[check.claim.measure].span(check.ours) if check.ours else None


def reproduction(findings: Findings) -> Iterator[Block]:
    study = findings.evidence.study
    if not study.published or is_other_data(study, [findings.evidence.dataset]):
        return
    found = checks(findings, study.published.claims)
    counts = Counter(check.verdict for check in found).most_common()
    yield Prose("Do the published findings hold?", "question")
    tally = "; ".join(f"{kind}, {n}" for kind, n in counts)
    yield Prose(f"Of {counted(len(found), 'row')}: {tally}.")
    table = pd.DataFrame(
        [
            (
                subject(check.claim, study),
                published(check.claim),
                ours(check),
                str(check.timing.hardware) if check.timing else "",
                check.verdict,
            )
            for check in found
        ],
        columns=["Figure", "Published", "Ours (95% interval)", "Timed on", "Verdict"],
    )
    caption = (
        f"Published: {study.published.setting}. Our latencies are in "
        f"{RUNTIMES[study.selection.runtime]}, on the hardware named. A figure holds if our "
        "interval reaches it, or the span of its runs. It holds in direction only if our interval "
        "misses it but puts the models in the same order. That is strict, since a published "
        "figure has noise of its own. No row is corrected for the others."
    )
    yield Table("reproduction", caption, table)
    causes: dict[str, dict[str, None]] = {}
    for check in found:
        if check.claim.cause and check.ours and check.verdict != "holds":
            causes.setdefault(check.claim.cause, {})[MEASURES[check.claim.measure].name] = None
    if causes:
        yield Prose("Likely causes, where we differ", "heading")
    for cause, names in causes.items():
        about = listing(names)
        yield Prose(f"{about[0].upper()}{about[1:]}. {cause}", "item")
