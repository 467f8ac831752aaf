"""Figures that a study file brings along: those to reproduce, and those of its appendix."""

from typing import Annotated, Literal, Self

from pydantic import Field, StrictFloat, StrictInt, model_validator

from cnnvit.study.values import DISTINCT, ONE_OR_MORE, Frozen, Real, Text


class Claim(Frozen):
    """A published figure: of one model, or of the first against the closest of the others."""

    measure: Literal[
        "clean",
        "top5",
        "noise",
        "ece",
        "nll",
        "brier",
        "classes_at_zero",
        "best_epoch",
        "score",
        "latency_part",
        "other_parts",
        "latency_ratio",
    ]
    models: Annotated[tuple[Text, ...], Field(min_length=1), ONE_OR_MORE, DISTINCT]
    data: Text | None = None  # in a study of several data sets
    order: Literal["higher", "lower"] = "higher"
    figure: Annotated[tuple[Real, ...], ONE_OR_MORE] = ()  # several span the published runs
    cause: Text | None = None

    @model_validator(mode="after")
    def _says_something(self) -> Self:
        if len(self.models) == 1 and self.measure == "latency_ratio":
            raise ValueError("a ratio needs two models")
        if len(self.models) == 1 and not self.figure:
            raise ValueError("give a figure, or two models with the higher one first")
        if self.measure == "latency_ratio" and min(self.figure, default=1) <= 0:
            raise ValueError("a ratio must be above 0")
        return self


class Appendix(Frozen):
    """A question that the study's author answers, in words and perhaps in a table."""

    question: Text
    text: Text
    table: tuple[tuple[StrictInt | StrictFloat | str | None, ...], ...] = ()  # its header first
    caption: Text | None = None

    @model_validator(mode="after")
    def _is_a_table(self) -> Self:
        if self.table and {len(row) for row in self.table} != {len(set(map(str, self.table[0])))}:
            raise ValueError("name each column once, and give every row a value for each")
        return self


class Publication(Frozen):
    source: Text | None = None  # its title and authors
    setting: Text
    claims: Annotated[tuple[Claim, ...], Field(min_length=1)]
    labels: dict[Text, Text] = Field(default_factory=dict)  # of models that this study may lack
