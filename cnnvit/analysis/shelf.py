"""What a shelf's measured costs say: who breaks a limit, and how long the rest will take."""

from collections.abc import Mapping

from cnnvit.analysis.funnel import rounds
from cnnvit.analysis.selection import broken_limits
from cnnvit.records.formats import Cost, Shelf
from cnnvit.study.schema import Selection, Study

# A model is measured in PyTorch, on this machine. Elsewhere it may be this much faster.
ELSEWHERE = 4
# In batched forward passes: a training step, and a pass in fp32.
STEP, EXACT = 3.5, 1.7
SECONDS_A_STEP = 6  # for a notebook's start, its model, and its share of the report
SURVIVORS = 3  # the slowest models usually are the best


def priced(shelf: Shelf, classes: int) -> dict[str, Cost]:
    """With a head for this many classes."""
    return {
        arch: cost.model_copy(update={"params": cost.params + classes * cost.params_a_class})
        for arch, cost in shelf.costs.items()
    }


def ruled_out(study: Study, costs: Mapping[str, Cost]) -> dict[str, str]:
    """The models that are sure to break a limit, and how. The finalists meet the other limits."""
    rule, found = study.selection, {}
    limits = rule.model_dump(include={"max_params", "max_latency_ms", "max_file_mib"})
    for arch, cost in costs.items():
        figures = cost.figures
        figures["file_mib"] /= 4 if rule.runtime == "int8" else 1
        figures["latency_ms"] /= ELSEWHERE if rule.runtime != "eager" or rule.hardware else 1
        if broken := broken_limits(figures, Selection(**limits)):
            found[arch] = "; ".join(broken)
    return found


def run_seconds(study: Study, cost: Cost, counts: Mapping[str, int], frozen: bool) -> float:
    """To train one finalist and score it."""
    held = counts["validation"] + counts["test"]
    passes = EXACT * (held + min(held, 2 * (study.evaluation.noise_images or held)))
    if not frozen:
        passes += study.recipe.epochs * (STEP * counts["train"] + counts["validation"])
    return SECONDS_A_STEP + passes * cost.batched_ms / 1e3


def funnel_seconds(
    study: Study, costs: list[Cost], counts: Mapping[str, int], classes: int
) -> float:
    """For the screen and its finalists' first seed, before it is known who those are."""
    assert study.screen
    slowest = sorted(costs, key=lambda cost: -cost.batched_ms)[:SURVIVORS]
    first, *_, whole = rounds(counts["train"] + counts["validation"], classes) * 2
    screen = first * sum(c.batched_ms for c in costs) + (whole - first) * sum(
        cost.batched_ms for cost in slowest
    )
    typical = slowest[len(slowest) // 2]
    runs = [(1.3, True), (0 if study.screen.quick else (2 + study.screen.finalists) / 3, False)]
    finals = sum(count * run_seconds(study, typical, counts, frozen) for count, frozen in runs)
    return 3 * SECONDS_A_STEP + screen / 1e3 + finals
