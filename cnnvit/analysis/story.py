"""What the fixed text of essay.ipynb takes for granted, checked against a study's records."""

from cnnvit.analysis.findings import Findings
from cnnvit.analysis.intervals import Interval, difference
from cnnvit.analysis.robustness import adaptation_gains

PAIR = CNN, VIT = "cnn", "vit"
MATCHED = 1.05  # the larger budget over the smaller, at most


def lead(findings: Findings, measure: str, first: str, second: str) -> Interval:
    return difference(findings.sample(measure, first), findings.sample(measure, second))


def untrue(findings: Findings) -> list[str]:
    """Empty if the essay may be told of this study."""
    evidence = findings.evidence
    if {arch: entry.model for arch, entry in evidence.study.models.items()} != {CNN: CNN, VIT: VIT}:
        return ["the study is of the built-in cnn and vit alone"]
    cnn, vit = (evidence.records[arch][0] for arch in PAIR)
    ratios = (
        cnn.completion.params / vit.completion.params,
        cnn.completion.macs / vit.completion.macs,
    )
    helped = {gain.arch: gain.over_control.low > 0 for gain in adaptation_gains(evidence)}
    said = {
        "the budgets are the same": all(1 / MATCHED <= ratio <= MATCHED for ratio in ratios),
        "the recipe is the same": cnn.job.spec.recipe == vit.job.spec.recipe,
        "the CNN leads on clean images": lead(findings, "clean", CNN, VIT).low > 0,
        "the ViT leads under noise": lead(findings, "noise", VIT, CNN).low > 0,
        "noisy BatchNorm statistics help the CNN": helped == {CNN: True},
        "the noise was swept": evidence.study.evaluation.sweep,
        "corruptions were scored": evidence.families(),
        "a weighted score chooses": findings.is_weighted,
        "both models were timed and scored": evidence.timed and len(findings.choice.ranking) == 2,
    }
    return [premise for premise, holds in said.items() if not holds]
