"""A study's report as an object: its choice, and its sections, tables and figures by name."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from html import escape
from pathlib import Path
from typing import Any, TypeVar

import pandas as pd
from pydantic import ValidationError

from cnnvit import places
from cnnvit.analysis.findings import Findings
from cnnvit.analysis.handover import read_findings
from cnnvit.analysis.robustness import by_class
from cnnvit.errors import Refusal, nearest
from cnnvit.records.store import open_study
from cnnvit.report.blocks import Block, Plot, Prose, Section, Table
from cnnvit.report.sections import (
    accuracy,
    answer,
    choice,
    confidence,
    deployment,
    gallery,
    mistakes,
    overview,
    provenance,
    published,
    robustness,
    screen,
    training,
)
from cnnvit.report.style import Figure, looks
from cnnvit.report.verdict import cautions, in_short, stated
from cnnvit.study.arguments import checked
from cnnvit.study.load import explain, merge
from cnnvit.study.schema import Study, StudyFile
from cnnvit.study.stages import all_stages

Named = TypeVar("Named", Table, Plot)
Maker = Callable[[list[Findings]], Iterable[Block]]


def _each(section: Callable[[Findings], Iterable[Block]]) -> Maker:
    """A section about one data set -> the same for each of a study's, under their names."""

    def made(every: list[Findings]) -> Iterator[Block]:
        if len(every) == 1:
            yield from section(every[0])
            return
        for findings in every:
            name = findings.evidence.dataset.name
            for place, block in enumerate(section(findings)):
                if isinstance(block, Prose) and block.kind == "question":
                    block = replace(block, text=f"{block.text} ({name})")
                elif place == 0:
                    yield Prose(name, "heading")
                yield block if isinstance(block, Prose) else replace(block, dataset=name)

    return made


def _answer(every: list[Findings]) -> Iterator[Block]:
    note = answer.notes(every[0].evidence.study)
    yield from (*note[:1], *answer.overall(every), *_each(answer.answer)(every), *note[1:])


SECTIONS: dict[str, Maker] = {
    "answer": _answer,
    "screen": _each(screen.screen),
    "overview": overview.data_sets,
    "pretraining": overview.pretraining,
    "sizes": _each(overview.sizes),
    "budgets": _each(training.budgets),
    "learning-curves": _each(training.curves),
    "runtime": _each(training.runtime),
    "trials": _each(training.search),
    "accuracy": _each(accuracy.accuracy),
    "differences": _each(accuracy.differences),
    "classes": _each(accuracy.classes),
    "confusion": _each(mistakes.confusion),
    "noise-sweep": _each(robustness.noise_sweep),
    "corruptions": _each(robustness.corruptions),
    "collapse": _each(robustness.collapse),
    "batchnorm": _each(robustness.adaptation),
    "groups": _each(robustness.coarse_groups),
    "confusions": _each(robustness.confusions),
    "score": _each(choice.score),
    "flips": _each(choice.flips),
    "wins": _each(choice.acceptability),
    "pareto": _each(choice.pareto),
    "calibration": _each(confidence.calibration),
    "thresholds": _each(confidence.abstaining),
    "runtimes": _each(deployment.speeds),
    "exports": _each(deployment.accuracies),
    "verdicts": _each(deployment.verdicts),
    "reproduction": published.reproduction,
    "baseline": _each(published.baseline),
    "appendix": published.appendix,
    "limits": _each(provenance.limits),
    "provenance": _each(provenance.provenance),
    "gallery": _each(gallery.failures),
}


@checked
def load_report(
    study: Study | str | Path,
    runs: str | Path | None = None,
    dataset: str | None = None,
    out: str | Path | None = None,
) -> "Report":
    """Reads and checks a study's records, or refuses with every reason. It needs no torch or data.

    `dataset` keeps one of several data sets. With `out`, each section that is asked for also
    saves its figures and tables in that folder.

    >>> report = cnnvit.load_report("paper")
    >>> report.choice
    'cnn'
    """
    findings = read_findings(*open_study(study, runs))
    report = Report(findings, places.in_project(out) if out else None)
    return report if dataset is None else report.on(dataset)


@dataclass(frozen=True, eq=False)
class Report:
    """What `load_report` returns. Nothing is computed or drawn until it is asked for."""

    findings: list[Findings]  # one for each data set
    out: Path | None = None
    _made: dict[str, Section] = field(default_factory=dict, init=False)

    @property
    def study(self) -> Study:
        return self.findings[0].evidence.study

    @property
    def datasets(self) -> list[str]:
        return [findings.evidence.dataset.name for findings in self.findings]

    @property
    def choice(self) -> str | None:
        """The arch to use, or None where no model can be recommended."""
        first, *others = {findings.verdict.arch for findings in self.findings}
        if others:
            raise self._which("The choice", "choice")
        return first

    @property
    def answer(self) -> Section:
        """Which model to use, how sure that is and why. `str` of it is what the command prints."""
        return self.section("answer")

    @property
    def results(self) -> pd.DataFrame:
        """Every figure of every run, one to a row, as in results.csv."""
        return pd.concat([findings.results for findings in self.findings], ignore_index=True)

    @property
    def tables(self) -> "Tables":
        """DataFrames by name, as in tables/*.csv. Several data sets get a Data column."""
        return Tables(self)

    @property
    def mistakes(self) -> pd.DataFrame:
        """The test images that the chosen run gets wrong, likeliest wrong labels first."""
        if self.findings[1:]:
            raise self._which("The list of mistakes", "mistakes")
        return mistakes.mistakes_table(self.findings[0])

    @property
    def colours(self) -> dict[str, str]:
        """Each model's colour in the report's figures, by its label."""
        return {label: look["color"] for label, look in looks(self.study.labels.values()).items()}

    @checked
    def figure(self, name: str) -> Figure:
        """A new Matplotlib Figure, which is yours to restyle.

        >>> figure = cnnvit.load_report("paper").figure("accuracy")
        >>> figure.axes[0].get_title()
        'Clean top-1 (%)'
        """
        first, *_ = self._find(Plot, name)
        if first.dataset:
            raise self._which("This figure", f"figure({name!r})")
        return first.new_figure()

    @checked
    def section(self, name: str) -> Section:
        """One part of the report: its sentences, tables and figures, as the page shows them.

        >>> print(cnnvit.load_report("paper").section("noise-sweep"))
        The lead passes from CNN to ViT near σ = 0.023.
        """
        if name not in SECTIONS:
            raise Unknown("section", name, SECTIONS)
        if self.out:
            self._section(name).save(self.out)
        return self._section(name)

    @checked
    def on(self, dataset: str) -> "Report":
        """The report on one of the study's data sets.

        >>> cnnvit.load_report("paper").on("cifar100")
        <Report of paper. Choice: CNN>
        """
        if dataset not in self.datasets:
            raise Unknown("data set", dataset, self.datasets)
        return Report([self.findings[self.datasets.index(dataset)]], self.out)

    @checked
    def select(self, **keys: Any) -> "Report":
        """The report under other `selection` keys, which merge as they do under `extends`.

        >>> cnnvit.load_report("paper").select(weights={"noise": 0.6, "latency": 0}).choice
        'vit'
        """
        study, rule = self.study, self.study.selection
        own = rule.model_dump(exclude_unset=True)
        if keys.get("weights"):  # these may be the default ones
            own["weights"] = rule.weights.used
        try:
            merged = merge(own, keys, ("selection",))
            changed = Study.model_validate(dict(study) | {"selection": merged})
        except ValidationError as error:
            raise Refusal(explain(error, "select: ", StudyFile)) from None
        if set(all_stages(changed)) - set(all_stages(study)):
            raise Refusal(
                "select: these runs lack the scores under corruptions that this choice needs. Put "
                "the keys under `selection` in a study file, and `cnnvit run` it."
            )
        return Report([findings.what_if(changed.selection) for findings in self.findings])

    @checked
    def by_class(self, condition: str = "clean") -> pd.DataFrame:
        """Each class's test top-1 (%) as a mean over seeds, under a condition of `results`.

        >>> cnnvit.load_report("paper").by_class("fog:3").shape
        (100, 2)
        """
        if self.findings[1:]:
            raise self._which("The list of classes", f"by_class({condition!r})")
        evidence = self.findings[0].evidence
        if ("test", condition) not in evidence.labels:
            raise Unknown("condition", condition, dict.fromkeys(c for _, c in evidence.labels))
        return by_class(evidence, condition)

    def _section(self, name: str) -> Section:
        if name not in self._made:
            self._made[name] = Section(list(SECTIONS[name](self.findings)))
        return self._made[name]

    def _names(self, kind: type[Named]) -> list[str]:
        blocks = (block for name in SECTIONS for block in self._section(name).blocks)
        return list(dict.fromkeys(block.name for block in blocks if isinstance(block, kind)))

    def _find(self, kind: type[Named], name: str) -> list[Named]:
        """One for each data set. Most are in the section of their name, so that is made first."""
        for section in sorted(SECTIONS, key=lambda section: section != name):
            blocks = self._section(section).blocks
            if found := [b for b in blocks if isinstance(b, kind) and b.name == name]:
                return found
        raise Unknown("table" if kind is Table else "figure", name, self._names(kind))

    def _which(self, what: str, asked: str) -> Refusal:
        typed = " or ".join(f"report.on({name!r}).{asked}" for name in self.datasets)
        return Refusal(f"{what} depends on the data set. Ask for {typed}.")

    def __repr__(self) -> str:
        choices = "; ".join(dict.fromkeys(map(in_short, self.findings)))
        return f"<Report of {self.study.name}. Choice: {choices}>"

    def _repr_html_(self) -> str:
        told = _each(lambda findings: (*stated(findings), *cautions(findings)))(self.findings)
        asks = {
            "report.tables[name]": ", ".join(self._names(Table)),
            "report.figure(name)": ", ".join(self._names(Plot)),
            "report.answer": "the answer in full, with its picture",
            "report.select(weights={...})": "the report under your own weights or limits",
            **({"report.on(name)": ", ".join(self.datasets)} if self.findings[1:] else {}),
        }
        title = Prose(self.study.title or self.study.name, "heading")
        note = answer.notes(self.study)[:1]
        prose = "".join(b._repr_html_() for b in (title, *note, *told) if isinstance(b, Prose))
        items = "".join(
            f"<li><code>{ask}</code>: {escape(text)}</li>" for ask, text in asks.items()
        )
        return f"{prose}<ul>{items}</ul>"


@dataclass(frozen=True, eq=False)
class Tables(Mapping[str, pd.DataFrame]):
    report: Report

    def __getitem__(self, name: str) -> pd.DataFrame:
        found = self.report._find(Table, name)
        if not found[0].dataset:
            return found[0].data
        together = pd.concat({table.dataset: table.data for table in found}, names=["Data"])
        return together.reset_index("Data").reset_index(drop=True)

    def __iter__(self) -> Iterator[str]:
        return iter(self.report._names(Table))

    def __len__(self) -> int:
        return len(self.report._names(Table))

    def __repr__(self) -> str:
        return f"<Tables: {', '.join(self)}>"


class Unknown(Refusal, KeyError):
    """A name that the report lacks. As a KeyError, it lets `in` and `get` work on the tables."""

    def __init__(self, kind: str, name: str, known: Iterable[str]) -> None:
        guess = nearest(name, known := list(known))
        guess = f" {guess}" if guess.endswith("?") else ""
        super().__init__(f"This report has no {kind} {name!r}.{guess} It has: {', '.join(known)}.")

    def __str__(self) -> str:
        return self.args[0]  # a KeyError would put it in quotes
