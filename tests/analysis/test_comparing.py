"""A study against a publication, against a baseline, and across its own tiers."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from helpers import ROOT, TINY, variant, write_study
from scipy import stats
from test_report import blocks, recast, text, weighted

from cnnvit.analysis.claims import Check, checks
from cnnvit.analysis.collect import collect
from cnnvit.analysis.findings import Findings
from cnnvit.analysis.intervals import Interval, difference_interval, mean_interval, seed_sample
from cnnvit.errors import Refusal
from cnnvit.models.budget import matched_costs
from cnnvit.report.blocks import Plot, Table
from cnnvit.report.report import load_report
from cnnvit.report.sections import answer, overview, published, training
from cnnvit.study.load import load_study
from cnnvit.study.publication import Claim

PAIR = ("cnn", "vit")
PUBLISHED = """
published:
  setting: <a> card
  claims:
    - {measure: clean, models: [cnn, vit], figure: 5, cause: Too good.}
    - {measure: nll, models: [vit, cnn]}
    - {measure: best_epoch, models: cnn, figure: [1, 3], cause: Never shown.}
    - {measure: latency_ratio, models: [vit, cnn], figure: 3}
"""


@pytest.fixture(scope="module")
def evidence(study, trained):
    return weighted(collect(study, trained)[0])


def named(made):
    return {(type(b), b.name): b for b in made if isinstance(b, Plot | Table)}


@pytest.mark.parametrize(
    ("measure", "models", "figure", "low", "high", "verdict"),
    [
        ("clean", PAIR, 5, 4, 6, "holds"),
        ("clean", PAIR, 5, 1, 2, "holds in direction only"),
        ("clean", PAIR, -5, -2, -1, "holds in direction only"),
        ("clean", PAIR, 5, -1, 6, "holds, but is a tie"),
        ("clean", PAIR, 5, -1, 2, "does not hold"),
        ("clean", PAIR, 5, -2, -1, "does not hold"),
        ("nll", PAIR, (), 1, 2, "holds"),
        ("nll", PAIR, (), -1, 2, "does not hold"),
        ("latency_ratio", PAIR, 3, 1.1, 1.2, "holds in direction only"),
        ("latency_ratio", PAIR, 3, 0.8, 0.9, "does not hold"),
        ("best_epoch", "cnn", (76, 100), 70, 80, "holds"),
        ("best_epoch", "cnn", (76, 100), 60, 70, "does not hold"),
    ],
)
def test_verdicts(measure, models, figure, low, high, verdict):
    ours = Interval((low + high) / 2, low, high, 0, True)
    assert Check(Claim(measure=measure, models=models, figure=figure), ours).verdict == verdict


def test_one_models_interval_over_seeds_is_students():
    runs = [62, 55, 74]
    found, expected = mean_interval(seed_sample(runs)), stats.ttest_1samp(runs, 0)
    assert (found.low, found.high) == pytest.approx(expected.confidence_interval())


def test_each_claim_is_measured_on_the_records(evidence):
    findings = Findings(evidence, as_published=True)

    def ours(measure, models=PAIR):
        return checks(Findings(evidence), (Claim(measure=measure, models=models, figure=1),))[
            0
        ].ours

    noisy = (evidence.scores(arch, condition="noise") for arch in PAIR)
    assert ours("noise") == difference_interval(*noisy)
    parts = findings.choice.components.loc["cnn"] - findings.choice.components.loc["vit"]
    assert ours("score").estimate == pytest.approx(parts.sum())
    assert ours("latency_part").estimate == pytest.approx(parts["latency"])
    assert ours("other_parts").estimate == pytest.approx(parts.drop("latency").sum())
    cnn, vit = (stats.gmean(evidence.latency_ms(arch)) for arch in PAIR)
    assert ours("latency_ratio").estimate == pytest.approx(cnn / vit)
    zeros = findings.by_seed("classes_at_zero", "noise")["ViT"].mean()
    assert ours("classes_at_zero", "vit").estimate == pytest.approx(zeros)
    assert ours("clean", ("cnn", "gone")) is None


def test_the_table_names_our_hardware_and_gives_causes_only_where_we_differ(tmp_path, trained):
    (evidence,) = collect(variant(tmp_path, PUBLISHED), trained)
    made = list(published.reproduction([Findings(evidence)]))
    table = named(made)[Table, "reproduction"].data
    assert table["Published"].tolist() == ["500", "higher", "1, 3", "3"]
    assert table["Timed on"].tolist() == ["", "", "", str(evidence.timed["cnn"][0].hardware)]
    assert "Too good." in text(made) and "Never shown." not in text(made)
    untimed = named(published.reproduction([Findings(replace(evidence, timings=[]))]))
    assert untimed[Table, "reproduction"].data["Verdict"].iloc[-1] == "not measured"


@pytest.mark.parametrize(
    ("typed", "told"),
    [
        (PUBLISHED.replace("models: cnn", "models: cn"), "no model 'cn'"),
        (PUBLISHED.replace("figure: 5", "figur: 5"), r"claims.0.figur: unknown key.*figure"),
        (PUBLISHED.replace("[vit, cnn]}", "vit}"), "give a figure"),
        (PUBLISHED.replace("figure: 5", "data: digit"), "no data 'digit'"),
        ("published: demo", "the study demo has no claims to borrow"),
        ("appendix: {question: Why, text: So}", "appendix: expected a list, with a dash"),
        ("note: Mind: it is short", 'line 2: .* has a colon in "quotes"'),
        ("baseline: papr", "baseline: There is no study named 'papr'"),
        ("models: {cnn: {tier: small}}", "models.vit needs a tier"),
    ],
)
def test_mistakes_are_refused_before_training(tmp_path, typed, told):
    with pytest.raises(Refusal, match=told):
        variant(tmp_path, typed)


def test_a_part_of_a_study_is_held_against_its_claims_and_the_rest_are_not_run(evidence):
    """The records of digits stand in for those of `lightweight-cifar100`."""
    part = load_study("lightweight-cifar100")
    own = recast(evidence, {arch: PAIR[arch != "mobilenet-v3"] for arch in part.models})
    study = own.study.model_copy(update={"published": part.published, "data": part.data})
    own = replace(own, study=study, dataset=own.dataset.model_copy(update={"name": "cifar100"}))
    table = named(published.reproduction([Findings(own)]))[Table, "reproduction"].data
    ran = table[table["Verdict"] != "not run"].set_index("Published")
    assert len(table) == len(part.published.claims) and "SqueezeNet 1.1" in table["Figure"][2]
    assert set(ran["Data"]) == {"CIFAR-100"} and sorted(ran.index) == ["9.74", "higher"]
    first, second = ((evidence.scores(arch, "rank") <= 5).mean() for arch in PAIR)
    assert ran.at["9.74", "Ours"] == pytest.approx(100 * (first - second), abs=0.005)


@pytest.mark.parametrize("order", ["higher", "lower"])
def test_against_several_models_a_claim_must_hold_for_the_closest(evidence, order):
    worse, better = sorted(PAIR, key=lambda arch: evidence.scores(arch).mean())
    first = better if order == "higher" else worse
    findings = Findings(recast(evidence, {"A": first, "B": worse, "C": better}))
    (check,) = checks(findings, (Claim(measure="clean", models=tuple("ABC"), order=order),))
    assert check.ours.estimate == 0 and check.verdict == "does not hold"
    gap = Interval(-2, -3, -1, 0, True)
    assert (Check(check.claim, gap).verdict == "holds") == (order == "lower")


def test_claims_and_baselines_are_not_inherited():
    assert load_study("paper").published and load_study("tuned").baseline
    assert not (load_study("paper-short").published or load_study("budgets").baseline)


def test_against_a_baseline_compute_is_drawn_and_a_swap_reverses_the_findings(tmp_path, trained):
    (before,) = collect(variant(tmp_path, PUBLISHED, "before"), trained)
    swapped = recast(before, {"cnn": "vit", "vit": "cnn"})
    swapped = replace(swapped, study=swapped.study.model_copy(update={"path": TINY}))
    paper = (before.study, Findings(before))
    made = named(blocks(swapped, lambda findings: published.against(findings, [paper])))
    flops, seconds = (axis.lines for axis in made[Plot, "compute"].figure.axes)
    runs = before.records["vit"]
    examples = before.data.counts["train"] * np.arange(1, 4)
    np.testing.assert_allclose(flops[0].get_xdata(), 6e-12 * runs[0].completion.macs * examples)
    clock = np.mean([run.history["train_seconds"].sum() for run in runs])
    assert seconds[1].get_xydata()[0] == pytest.approx([clock, 100 * before.scores("vit").mean()])

    same = named(blocks(before, lambda findings: published.survival(findings, *paper)))
    opposite = {"survives": "is reversed", "is reversed": "survives", "is a tie": "is a tie"}
    fates = [tables[Table, "survival"].data["The order"].tolist() for tables in (same, made)]
    assert [opposite[fate] for fate in fates[0]] == fates[1] != fates[0]


def test_a_baselines_own_baseline_is_drawn_too_and_a_circle_ends(tmp_path, trained):
    for name, text_ in (("third", ""), ("second", "baseline: third.yaml")):
        variant(tmp_path, text_, name)
    study = variant(tmp_path, "baseline: second.yaml")
    variant(tmp_path, f"baseline: mine.yaml{PUBLISHED}", "third")
    tables = load_report(study, trained.folder).tables
    assert tables["compute"]["Study"].tolist() == [*["mine"] * 2, *["second"] * 2, *["third"] * 2]
    assert tables["survival"]["In third"].equals(tables["survival"]["In this study"])


def test_an_appendix_is_shown_as_text_checked_and_not_inherited(tmp_path, trained):
    part = "appendix: [{question: Why <b>?, text: So., table: [[Net, Top-1], [<i>, 70.46]%s]}]"
    report = load_report(variant(tmp_path, part % ""), trained.folder)
    assert report.tables["appendix-1"].to_dict("list") == {"Net": ["<i>"], "Top-1": [70.46]}
    page = "".join(block._repr_html_() for block in report.section("appendix").blocks)
    assert "Why &lt;b&gt;?" in page and "<td>&lt;i&gt;</td><td>70.46</td>" in page
    assert not load_study(write_study(tmp_path, "extends: mine.yaml", "child")).appendix
    with pytest.raises(Refusal, match="give every row a value for each"):
        variant(tmp_path, part % ", [short]")


@pytest.mark.parametrize("data", ["", "data: cifar10"])
def test_a_baseline_without_runs_still_lends_its_claims_on_the_same_data(tmp_path, trained, data):
    variant(tmp_path, f"seeds: [5]\n{data}{PUBLISHED}", "other")
    study = variant(tmp_path, "baseline: other.yaml")
    shown = load_report(study, trained.folder).section("baseline").blocks
    made = named(shown)
    assert "The study other has no complete results" in text(shown)
    assert made[Table, "compute"].data["Study"].tolist() == [study.name] * 2
    if data:
        assert (Table, "survival") not in made
    else:
        columns = made[Table, "survival"].data.columns.tolist()
        assert columns == ["Figure", "Published", "In this study", "Low", "High", "The order"]


def test_each_tier_has_its_own_budget(tmp_path):
    assert matched_costs(load_study("budgets"), 100)["params_gap"].max() < 0.01
    mixed = tmp_path / "mixed.yaml"
    mixed.write_text("extends: budgets\nmodels: {vit-60k: {tier: 250k}}")
    with pytest.raises(Refusal, match="cnn-250k has 245,632 parameters"):
        matched_costs(load_study(mixed), 100)


def in_two_tiers(evidence):
    four = recast(evidence, {"a": "cnn", "b": "vit", "c": "cnn", "d": "cnn"})
    entries = zip(four.study.models.items(), ("low", "low", "high", "high"), strict=True)
    models = {arch: entry.model_copy(update={"tier": tier}) for (arch, entry), tier in entries}
    return replace(four, study=four.study.model_copy(update={"models": models}))


def test_each_tier_has_its_own_answer_and_the_figure_its_intervals(evidence):
    four = in_two_tiers(evidence)
    made = blocks(four, answer.answer, overview.sizes, training.budgets)
    assert "Within high: It is a tie between c and d." in text(made)
    found = named(made)
    assert found[Table, "budgets"].data["Over the fewest (%)"].tolist()[2:] == [0, 0]
    assert {frozenset(pair) for pair in found[Table, "tiers"].data[["Leader", "Rival"]].values} == {
        frozenset("ab"),
        frozenset("cd"),
    }
    scores = evidence.scores("vit", condition="noise")
    own = difference_interval(scores, np.zeros_like(scores))
    params = evidence.records["vit"][0].completion.params
    axis = found[Plot, "sizes"].figure.axes[1]
    corners = np.vstack([path.vertices for band in axis.collections for path in band.get_paths()])
    low, high = np.clip([100 * own.low, 100 * own.high], 0, 100)
    np.testing.assert_allclose(np.unique(corners[corners[:, 0] == params, 1]), [low, high])
    points = np.vstack([line.get_xydata() for line in axis.lines])
    assert points[points[:, 0] == params, 1] == pytest.approx([100 * scores.mean()])


def test_a_models_own_interval_ends_where_the_possible_values_do(evidence, monkeypatch):
    wide = seed_sample([0.1, 0.9])
    monkeypatch.setattr(Findings, "sample", lambda *_: wide)
    table = named(blocks(in_two_tiers(evidence), overview.sizes))[Table, "sizes"].data
    accuracies = table[table["Measure"].str.contains("top-1")]
    assert accuracies[["Low", "Mean", "High"]].values.tolist() == [[0, 50, 100]] * 8

    runs = [
        replace(run, completion=run.completion.model_copy(update={"best_epoch": epoch}))
        for run, epoch in zip(evidence.records["cnn"], (2, 3), strict=True)
    ]
    claim = Claim(measure="best_epoch", models="cnn", figure=50)
    (check,) = checks(Findings(replace(evidence, records={"cnn": runs})), (claim,))
    assert (check.ours.low, check.ours.estimate, check.ours.high) == (1, 2.5, 3)


def test_calibration_is_judged_after_scaling_except_by_a_published_score(trained):
    for name, variant_ in (("tuned", "temperature"), ("paper", "base")):
        (evidence,) = collect(load_study(name), trained)
        findings, split = Findings(evidence), evidence.study.selection.split
        rows = pd.read_csv(ROOT / "reports" / name / "results.csv").query(
            f"metric == 'ece' and condition == 'clean' and variant == '{variant_}'"
        )
        ece = rows.groupby(["split", "arch"])["value"].mean()
        assert findings.choice.utilities.at["cnn", "calibration"] == pytest.approx(
            1 - ece[split, "cnn"]
        )
        assert f"{ece['test', 'vit']:.4f}" in text(answer.answer(findings))
        assert findings.verdict.arch == "cnn"


def test_across_tiers_accuracy_chooses_among_the_tiers_choices(trained):
    findings = Findings(*collect(load_study("budgets"), trained))
    picks = [tier.verdict.arch for tier in findings.tiers.values()]
    assert picks == ["vit-60k", "cnn-250k", "cnn-1m"]  # the first is its tier's less accurate
    assert (findings.verdict.arch, findings.verdict.certainty) == ("cnn-1m", "clear")
    assert [c.rival for c in findings.verdict.comparisons] == ["cnn-250k", "vit-60k"]
    assert "Across the tiers: Choose CNN 1M." in text(answer.answer(findings))
    small = findings.what_if(
        findings.evidence.study.selection.model_copy(update={"max_params": 1e5})
    )
    assert (small.verdict.arch, small.verdict.tied) == ("vit-60k", ["vit-60k", "cnn-60k"])


def test_a_studys_caution_comes_before_its_answer(tmp_path, trained):
    study = variant(tmp_path, 'note: "Shortened,\\nsadly.\\n\\nHere is how."')
    first, second, *_, last = str(load_report(study, trained.folder).answer).splitlines()
    assert (first, last) == ("Shortened, sadly.", "Here is how.")
    assert second.startswith(("Choose", "It is a tie"))


def test_the_answer_gives_the_choices_own_figure_and_no_weak_models_calibration(tmp_path):
    report = load_report("transfer-small", tmp_path)
    rows = report.results.query("arch == 'cnn' and split == 'test' and variant == 'base'")
    noisy = rows.query("condition == 'noise' and metric == 'top1'")["value"].mean()
    assert f"against EfficientNet-B0's {noisy:.2%}" in str(report.answer)
    assert "does better under noise" in str(report.answer)
    assert "scratch does better in calibration" not in str(report.answer)
