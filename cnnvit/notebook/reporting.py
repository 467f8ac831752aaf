"""What the report notebooks call. Nothing here needs torch or the data set."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from cnnvit import places
from cnnvit.analysis.collect import collect
from cnnvit.analysis.findings import Findings
from cnnvit.notebook.parameters import Parameters
from cnnvit.notebook.showing import show_blocks
from cnnvit.report.blocks import Block, Prose

Section = Callable[[Findings], Iterator[Block]]


@dataclass(frozen=True)
class Report:
    findings: list[Findings]  # one for each data set
    out: Path | None

    def show(self, section: Section) -> None:
        for findings in self.findings:
            name, suffix = findings.evidence.dataset.name, ""
            if len(self.findings) > 1:
                suffix = "-" + re.sub(r"[^\w-]+", "-", name)
                show_blocks([Prose(name, "heading")])
            show_blocks(section(findings), self.out, suffix)

    def show_once(self, section: Callable[[list[Findings]], Iterator[Block]]) -> None:
        """A section that is about all the data sets together."""
        show_blocks(section(self.findings), self.out)


def open_report(parameters: Parameters) -> Report:
    """Reads and checks every record, or refuses with each reason."""
    evidence = collect(parameters.load(), parameters.store)
    out = places.in_project(parameters.out) if parameters.out else None
    return Report(list(map(Findings, evidence)), out)
