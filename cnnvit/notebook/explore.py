"""The controls of explore.ipynb."""

import ipywidgets as widgets
from IPython.display import display

from cnnvit.analysis.findings import Findings
from cnnvit.analysis.selection import FIGURE
from cnnvit.notebook.reporting import Report
from cnnvit.notebook.showing import show_blocks
from cnnvit.report.blocks import Prose
from cnnvit.report.sections.explore import SWEEP, one_class, what_if
from cnnvit.report.words import CRITERIA
from cnnvit.study.schema import Weights

WIDE = {"style": {"description_width": "11em"}, "layout": {"width": "36em"}}
SLIDER = {**WIDE, "continuous_update": False}


def weigh(report: Report) -> None:
    for findings in report.findings:
        _weigh(findings)


def pick(report: Report) -> None:
    for findings in report.findings:
        _pick(findings)


def _weigh(findings: Findings) -> None:
    rule, figures = findings.evidence.study.selection, findings.figures
    scored = any(each.is_weighted for each in (findings, *findings.tiers.values()))
    controls = {
        criterion: widgets.FloatSlider(
            weight, min=0, max=1, step=0.01, description=CRITERIA[criterion], **SLIDER
        )
        for criterion, weight in (rule.weights if scored else Weights(clean=1))
        if FIGURE[criterion] in figures
    }
    most = max(int(2 * figures["params"].max()), rule.max_params or 0)
    controls["max_params"] = widgets.IntSlider(
        rule.max_params or most, min=1, max=most, description="most parameters", **SLIDER
    )
    if "latency_ms" in figures:
        slowest = max(2 * figures["latency_ms"].max(), rule.max_latency_ms or 0)
        span = {"min": slowest / 200, "max": slowest, "step": slowest / 200}
        controls["max_latency_ms"] = widgets.FloatSlider(
            rule.max_latency_ms or slowest, description="most latency (ms)", **span, **SLIDER
        )

    start = {key: control.value for key, control in controls.items()}

    def redraw(**values: float) -> None:
        """Only what was moved replaces the study's own rule."""
        moved: dict[str, object] = {key: v for key, v in values.items() if v != start[key]}
        weights = {key: values[key] for key in CRITERIA if key in values}
        if moved.keys() & weights.keys():
            if not any(weights.values()):
                show_blocks([Prose("Give at least one criterion a weight.")])
                return
            moved["weights"] = Weights(**weights)
        changes = {key: value for key, value in moved.items() if key not in weights}
        show_blocks(what_if(findings, rule.model_copy(update=changes)))

    display(widgets.VBox([*controls.values(), widgets.interactive_output(redraw, controls)]))


def _pick(findings: Findings) -> None:
    evidence = findings.evidence
    corruptions = [*[SWEEP] * bool(evidence.study.evaluation.sweep), *evidence.families()]
    if not corruptions:
        show_blocks([Prose("This study has neither a noise sweep nor corruptions.")])
        return
    classes = [("all classes", -1), *((name, i) for i, name in enumerate(evidence.data.classes))]
    controls = {
        "label": widgets.Dropdown(options=classes, description="class", **WIDE),
        "corruption": widgets.Dropdown(options=corruptions, description="corruption", **WIDE),
    }

    def redraw(label: int, corruption: str) -> None:
        show_blocks(one_class(findings, None if label < 0 else label, corruption))

    display(widgets.VBox([*controls.values(), widgets.interactive_output(redraw, controls)]))
