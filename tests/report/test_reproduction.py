"""A study against a publication, against a baseline, and across its own tiers."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from helpers import ROOT, variant, write_study
from report_inputs import (
    recast,
    run_notebook,
    said,
    staged,
    weighted,
    with_study,
    wrong,
)
from scipy import stats

from cnnvit import difference_interval, load_report
from cnnvit.analysis.collect import collect
from cnnvit.analysis.intervals import Interval, mean_interval, seed_sample
from cnnvit.errors import Refusal
from cnnvit.models.budget import matched_costs
from cnnvit.report.report import Report
from cnnvit.study.load import load_study
from cnnvit.study.publication import Claim, Publication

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
def real(study, trained):
    return weighted(collect(study, trained)[0])


@pytest.fixture(scope="module")
def cells(real):
    return run_notebook("reproduction", Report([real]))[0]


def checked(runs, **claim):
    published = Publication(setting="x", claims=[Claim(**claim)])
    return Report([with_study(runs, published=published)]).tables["reproduction"].iloc[0]


@pytest.mark.parametrize(
    ("measure", "models", "figure", "low", "high", "verdict"),
    [
        ("clean", PAIR, 5, 4, 6, "reproduced"),
        ("clean", PAIR, 5, 1, 2, "same order, other size"),
        ("clean", PAIR, -5, -2, -1, "same order, other size"),
        ("clean", PAIR, 5, -1, 6, "reproduced, but a tie"),
        ("clean", PAIR, 5, -1, 2, "not reproduced"),
        ("clean", PAIR, 5, -2, -1, "not reproduced"),
        ("nll", PAIR, (), 1, 2, "reproduced"),
        ("nll", PAIR, (), -1, 2, "tied"),
        ("latency_ratio", PAIR, 3, 1.1, 1.2, "same order, other size"),
        ("latency_ratio", PAIR, 3, 0.8, 0.9, "not reproduced"),
        ("best_epoch", "cnn", (76, 100), 70, 80, "reproduced"),
        ("best_epoch", "cnn", (76, 100), 60, 70, "not reproduced"),
    ],
)
def test_verdicts(cells, measure, models, figure, low, high, verdict):
    ours = Interval((low + high) / 2, low, high, 0, True)
    claim = Claim(measure=measure, models=models, figure=figure)
    assert cells["verdict"](claim, ours, cells["direction"](claim, ours)) == verdict


def test_one_models_interval_over_seeds_is_students():
    runs = [62, 55, 74]
    found, expected = mean_interval(seed_sample(runs)), stats.ttest_1samp(runs, 0)
    assert (found.low, found.high) == pytest.approx(expected.confidence_interval())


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


def test_claims_and_baselines_are_not_inherited():
    assert load_study("paper").published and load_study("tuned").baseline
    assert not (load_study("paper-short").published or load_study("budgets").baseline)


def test_a_baselines_own_baseline_is_drawn_too_and_a_circle_ends(tmp_path, trained):
    for name, text_ in (("third", ""), ("second", "baseline: third.yaml")):
        variant(tmp_path, text_, name)
    study = variant(tmp_path, "baseline: second.yaml")
    variant(tmp_path, f"baseline: mine.yaml{PUBLISHED}", "third")
    tables = load_report(study, trained.folder).tables
    assert tables["compute"]["Study"].tolist() == [*["mine"] * 2, *["second"] * 2, *["third"] * 2]
    assert tables["survival"]["In third"].equals(tables["survival"]["In this study"])


def test_each_tier_has_its_own_budget(tmp_path):
    assert matched_costs(load_study("budgets"), 100)["params_gap"].max() < 0.01
    mixed = tmp_path / "mixed.yaml"
    mixed.write_text("extends: budgets\nmodels: {vit-60k: {tier: 250k}}")
    with pytest.raises(Refusal, match="cnn-250k has 245,632 parameters"):
        matched_costs(load_study(mixed), 100)


def test_a_studys_caution_comes_before_its_answer(tmp_path, trained):
    study = variant(tmp_path, 'note: "Shortened,\\nsadly.\\n\\nHere is how."')
    first, second, *_ = str(load_report(study, trained.folder).answer).splitlines()
    assert first == "Shortened, sadly."
    assert second.startswith(("Choose", "It is a tie"))


def test_each_measure_is_taken_from_the_records(real):
    report = Report([real])

    def ours(measure):
        return report.interval(measure, *PAIR).estimate

    noisy = (real.scores(arch, condition="noise") for arch in PAIR)
    assert report.interval("noise", *PAIR) == difference_interval(*noisy)
    gaps = report.choices[0].parts.loc["cnn"] - report.choices[0].parts.loc["vit"]
    assert ours("score") == pytest.approx(gaps.sum())
    assert ours("latency_part") == pytest.approx(gaps["latency"])
    assert ours("other_parts") == pytest.approx(gaps.drop("latency").sum())
    cnn, vit = (stats.gmean(real.latency_ms(arch)) for arch in PAIR)
    assert ours("latency_ratio") == pytest.approx(cnn / vit)
    zeros = report.tables["classes-at-zero"].filter(like="noisy").mean(axis=1)
    assert ours("classes_at_zero") == pytest.approx(zeros[0] - zeros[1])
    epoch = report.interval("best_epoch", "cnn")
    assert 1 <= epoch.low <= epoch.high <= 3


def test_the_table_names_our_hardware_and_gives_causes_only_where_we_differ(tmp_path, trained):
    (runs,) = collect(variant(tmp_path, PUBLISHED), trained)
    table, told = Report([runs]).tables["reproduction"], said("reproduction", Report([runs]))
    assert table["Published"].tolist() == ["500", "higher", "1, 3", "3"]
    assert table["Timed on"].tolist() == ["", "", "", str(runs.timed["cnn"][0].hardware)]
    assert "Too good." in told and "Never shown." not in told
    untimed = Report([replace(runs, timings=[])]).tables["reproduction"]
    assert untimed["Verdict"].iloc[-1] == "not measured"


def test_a_part_of_a_study_is_held_against_its_claims_and_says_how_many_it_skips():
    report = load_report("lightweight-cifar100")
    table = report.tables["reproduction"]
    ran = table[table["Verdict"] != "not run"].set_index("Published")
    assert len(table) == len(report.study.published.claims)
    assert set(ran["Data"]) == {"CIFAR-100"} and sorted(ran.index) == ["9.74", "higher"]
    top5 = report.tables["accuracy"]["Clean top-5 (%)"]
    assert ran.at["9.74", "Ours"] == pytest.approx(top5[0] - top5[1], abs=0.005)
    assert f"{len(table) - 2} of its {len(table)} findings" in said("reproduction", report)


@pytest.mark.parametrize(("order", "count"), [("higher", 20), ("lower", 80)])
def test_against_several_models_a_claim_must_hold_for_the_closest(real, order, count):
    runs = staged(real, {"A": (1, wrong(count)), "B": (1, wrong(20)), "C": (1, wrong(80))})
    row = checked(runs, measure="clean", models=tuple("ABC"), order=order)
    assert (row["Ours"], row["Verdict"]) == (0, "tied")
    clear = ("A", "C" if order == "higher" else "B")
    assert checked(runs, measure="clean", models=clear, order=order)["Verdict"] == "reproduced"


def test_a_gap_has_one_verdict_on_a_page(real):
    report = load_report("lightweight-small").on("cifar10-subset")
    gaps = report.differences.query("measure == 'clean'").set_index(["Leader", "Rival"])
    gap = gaps.loc["EfficientNet-B0", "ResNet18"]
    claim = report.tables["reproduction"].iloc[-1]
    assert gap["Low"] > 0 and claim["Ours"] == pytest.approx(gap["Gap"])
    assert (gap["Verdict"], claim["Verdict"]) == ("tie", "tied")

    noisy = staged(real, {"a": (1, wrong(9)), "b": (1, wrong(9))}, ms={"a": 9}, busy=1)
    assert (
        checked(noisy, measure="latency_ratio", models=("a", "b"), figure=9)["Verdict"]
        == "too noisy"
    )


def test_against_a_baseline_compute_is_drawn_and_a_swap_reverses_the_findings(tmp_path, trained):
    variant(tmp_path, PUBLISHED, "before")
    (same,) = collect(variant(tmp_path, "baseline: before.yaml"), trained)
    swapped = Report([recast(same, {"cnn": "vit", "vit": "cnn"})])
    flops, seconds = (ax.lines[0] for ax in swapped.figure("compute").axes)
    runs = same.records["vit"]
    examples = same.data.counts["train"] * np.arange(1, 4)
    np.testing.assert_allclose(flops.get_xdata(), 6e-12 * runs[0].completion.macs * examples)
    clock = np.mean([run.history["train_seconds"].sum() for run in runs])
    assert seconds.get_xdata()[-1] == pytest.approx(clock)

    opposite = {"survives": "is reversed", "is reversed": "survives"}
    fates = [
        report.tables["survival"]["The order"].tolist() for report in (Report([same]), swapped)
    ]
    assert [opposite.get(fate, fate) for fate in fates[0]] == fates[1]
    assert load_report("tuned").tables["survival"]["The order"][0] == "survives"


def test_an_appendix_is_shown_as_text_checked_and_not_inherited(tmp_path, trained):
    part = "appendix: [{question: Why <b>?, text: So., table: [[Net, Top-1], [<i>, 70.46]%s]}]"
    report = load_report(variant(tmp_path, part % ""), trained.folder)
    assert report.tables["appendix-1"].to_dict("list") == {"Net": ["<i>"], "Top-1": [70.46]}
    page = "".join(each._repr_html_() for each in run_notebook("reproduction", report)[1])
    assert "Why &lt;b&gt;?" in page and "&lt;i&gt;</td><td>70.46</td>" in page
    assert not load_study(write_study(tmp_path, "extends: mine.yaml", "child")).appendix
    with pytest.raises(Refusal, match="give every row a value for each"):
        variant(tmp_path, part % ", [short]")


@pytest.mark.parametrize("data", ["", "data: cifar10"])
def test_a_baseline_without_runs_still_lends_its_claims_on_the_same_data(tmp_path, trained, data):
    variant(tmp_path, f"seeds: [5]\n{data}{PUBLISHED}", "other")
    report = load_report(variant(tmp_path, "baseline: other.yaml"), trained.folder)
    assert "The study other has no complete results" in said("reproduction", report)
    assert report.tables["compute"]["Study"].tolist() == ["mine"] * 2
    if data:
        assert "survival" not in report.tables
    else:
        columns = report.tables["survival"].columns.tolist()
        assert columns == ["Figure", "Published", "In this study", "Low", "High", "The order"]


def test_across_tiers_accuracy_chooses_among_the_tiers_choices():
    report = load_report("budgets")
    picks = [tier.choice for tier in report.tiers.values()]
    assert picks == ["vit-60k", "cnn-250k", "cnn-1m"]  # the first is its tier's less accurate
    assert [report.tables[f"score-tier{n}"]["Model"][0] for n in (1, 2, 3)] == [
        report.study.labels[arch] for arch in picks
    ]
    assert report.standings["gap"].dropna().index.tolist() == ["vit-60k", "cnn-250k"]
    assert "Across the size tiers: Choose CNN 1M." in str(report.answer)
    assert report.select(max_params=100_000).summary == "ViT 60k, in a tie with CNN 60k"

    tiers, sizes = report.tables["tiers"], report.tables["sizes"]
    assert len(tiers) == 9 and (tiers["Leader"].str[4:] == tiers["Rival"].str[4:]).all()
    cnns = sizes[sizes["Model"].str.startswith("CNN") & (sizes["Measure"] == "Noisy top-1 (%)")]
    np.testing.assert_allclose(
        report.figure("sizes").axes[1].lines[0].get_xydata(), cnns[["Parameters", "Mean"]]
    )


def test_calibration_is_judged_after_scaling_except_by_a_published_score():
    for name, judged in (("tuned", "temperature"), ("paper", "base")):
        report = load_report(name)
        rows = pd.read_csv(ROOT / "reports" / name / "results.csv").query(
            f"metric == 'ece' and condition == 'clean' and variant == '{judged}'"
        )
        ece = rows.groupby(["split", "arch"])["value"].mean()[report.study.selection.split]
        assert report.criteria["ece"].to_dict() == pytest.approx(ece.to_dict())


def test_twins_are_compared_and_no_weak_model_is_praised_for_its_calibration():
    report = load_report("transfer-small")
    top1 = report.tables["accuracy"].set_index("Model")["Clean top-1 (%)"]
    gains = report.tables["pretraining"].query("Measure == 'Top-1'").set_index("Model")["Gain"]
    assert gains.to_dict() == pytest.approx(
        {m: top1[m] - top1[f"{m} scratch"] for m in top1.index[:2]}
    )
    assert "does better under noise" in str(report.answer)
    assert "scratch does better in calibration" not in str(report.answer)
