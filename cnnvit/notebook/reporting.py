"""What the report notebooks call. Nothing here needs torch or the data set."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from cnnvit import places
from cnnvit.analysis.collect import collect
from cnnvit.analysis.findings import Findings
from cnnvit.errors import Refusal
from cnnvit.notebook.parameters import Parameters
from cnnvit.notebook.showing import show_blocks
from cnnvit.records.store import Store
from cnnvit.report.blocks import Block, Prose
from cnnvit.study.load import load_study
from cnnvit.study.schema import Study

Section = Callable[[Findings], Iterator[Block]]
Comparison = Callable[[Findings, Study, Findings | None], Iterator[Block]]


@dataclass(frozen=True)
class Report:
    findings: list[Findings]  # one for each data set
    out: Path | None
    store: Store

    def show(self, section: Section) -> None:
        for findings in self.findings:
            blocks, name, suffix = section(findings), findings.evidence.dataset.name, ""
            if len(self.findings) > 1:
                suffix, blocks = "-" + re.sub(r"[^\w-]+", "-", name), _headed(name, blocks)
            show_blocks(blocks, self.out, suffix)

    def show_against(self, section: Comparison) -> None:
        """A section about the study, its baseline, and that one's findings if it has any here."""
        if not (path := self.findings[0].evidence.study.baseline):
            return
        baseline, found = load_study(path), {}
        with suppress(Refusal):
            found = {each.dataset.digest: Findings(each) for each in collect(baseline, self.store)}

        def paired(findings: Findings) -> Iterator[Block]:
            other = found.get(findings.evidence.dataset.digest)
            same = other and _same_test_images(findings, other)
            return section(findings, baseline, other if same else None)

        self.show(paired)

    def show_once(self, section: Callable[[list[Findings]], Iterator[Block]]) -> None:
        """A section that is about all the data sets together."""
        show_blocks(section(self.findings), self.out)


def _headed(name: str, blocks: Iterator[Block]) -> Iterator[Block]:
    """Names the data set, unless the section has nothing to show."""
    for first in blocks:
        if isinstance(first, Prose) and first.kind == "question":
            yield replace(first, text=f"{first.text} ({name})")
        else:
            yield from (Prose(name, "heading"), first)
        yield from blocks


def _same_test_images(a: Findings, b: Findings) -> bool:
    """Without an official test set, the test images follow from the split."""
    return a.evidence.data.split_digest == b.evidence.data.split_digest


def open_report(parameters: Parameters) -> Report:
    """Reads and checks every record, or refuses with each reason."""
    evidence = collect(parameters.load(), parameters.store)
    out = places.in_project(parameters.out) if parameters.out else None
    return Report(list(map(Findings, evidence)), out, parameters.store)
