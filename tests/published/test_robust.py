"""What params/robust.yaml and its search rest on."""

import json
import runpy

import pandas as pd
import pytest
import torch
from helpers import ROOT
from sklearn.datasets import load_sample_image

import cnnvit
from cnnvit.data.distort import add_random_noise
from cnnvit.models.budget import build_arch
from cnnvit.study.recipe import Noise
from cnnvit.study.values import FAMILIES

STUDY = cnnvit.load_study("robust")
TRIALS = pd.read_csv(ROOT / "examples/robust/trials.csv", index_col="trial").sort_index()
SEARCH = runpy.run_path(str(ROOT / "examples/robust/search.py"))


def mean_top1(study):
    results = pd.read_csv(ROOT / f"reports/{study}/results.csv")
    results = results.query("metric == 'top1' and variant == 'base' and split == 'test'")
    return 100 * results.pivot_table("value", "condition", "arch")


def test_both_are_matched_within_the_budget():
    costs = cnnvit.check_budget(STUDY)
    assert (costs[["params", "macs"]] <= [1_100_000, 70_000_000]).all(axis=None)
    assert (costs[["params_gap", "macs_gap"]] < 0.01).all(axis=None)


def test_the_search_and_the_choice_meet_no_held_out_family():
    held_out = STUDY.evaluation.held_out
    assert sorted([*held_out, *SEARCH["CORRUPTIONS"]]) == sorted(FAMILIES)
    assert (STUDY.selection.split, STUDY.selection.weights.corruption) == ("validation", 0)


@pytest.mark.parametrize("arch", ["cnn", "vit"])
def test_the_study_trains_each_familys_best_trial(arch):
    _, settings = SEARCH["best_trial"](ROOT / "examples/robust/trials.csv", arch)
    args = {key: settings.pop(key) for key in SEARCH["ARGS"]}
    assert SEARCH["ARGS"] | STUDY.models[arch].args == args
    assert STUDY.recipe_of(arch, {}) == cnnvit.load_study("tuned", recipe=settings).recipe


def test_the_families_had_the_same_trials_and_the_gains_are_theirs():
    cnn, vit = (own for _, own in TRIALS.groupby("arch"))
    assert cnn["change"].tolist() == vit["change"].tolist()
    assert cnn["epochs"].tolist() == vit["epochs"].tolist() == [4] * 4 + [10] * 4
    tflops = [(6 * own["macs"] * own["epochs"] * 45_000 / 1e12).sum() for own in (cnn, vit)]
    told = " ".join(STUDY.appendix[0].text.split())
    assert "{:,.0f} TFLOPs for the CNN and {:,.0f} for".format(*tflops) in told
    for number, _, *gains in STUDY.appendix[0].table[1:]:
        trials, columns = TRIALS.loc[[f"cnn{number}", f"vit{number}"]], ["clean", "noise", "score"]
        found = trials[columns].to_numpy() - TRIALS.loc[trials["from"], columns].to_numpy()
        assert gains == pytest.approx(100 * found.ravel(), abs=0.051)


def test_the_note_says_what_the_published_runs_show(tmp_path):
    report = cnnvit.load_report("robust", tmp_path)
    gaps = report.differences.set_index("measure").loc[["clean", "noise"]]
    assert gaps[["Leader", "Verdict"]].to_numpy().tolist() == [["CNN", "holds"], ["CNN", "tie"]]
    gains = mean_top1("robust") - mean_top1("frontier")
    assert gains.loc["clean"].between(-3, -2).all() and (gains.loc["noise"] > 50).all()
    assert "It is a tie between CNN and ViT." in str(report.select(runtime="eager").verdict)


def test_the_held_out_families_are_as_the_results_have_them(tmp_path):
    def by_family(study):
        top1 = mean_top1(study)
        return top1.groupby(top1.index.str.split(":").str[0]).mean().loc[held_out]

    held_out = list(STUDY.evaluation.held_out)
    ours, paper = by_family("robust"), by_family("paper")
    table = cnnvit.load_report("robust", tmp_path).tables["held-out"]
    expected = pd.concat([ours, paper], axis=1)
    assert table.set_index("Family").drop("mean").to_numpy() == pytest.approx(expected.to_numpy())
    assert list(ours.index[ours.min(axis=1) < paper.max(axis=1)]) == ["glass_blur"]
    assert paper.at["glass_blur", "vit"] == expected.loc["glass_blur"].max()
    assert ours["cnn"].mean() > ours["vit"].mean()


def test_the_docs_study_file_keeps_each_models_recipe(tmp_path):
    section = (ROOT / "docs/models.md").read_text("utf-8").split("## Our networks on your")[1]
    (tmp_path / "mine.yaml").write_text(section.split("```")[1].removeprefix("yaml"))
    mine = cnnvit.load_study(tmp_path / "mine.yaml")
    assert len(cnnvit.check_budget(mine, runs=tmp_path)) == 2
    assert [mine.recipe_of(arch, {}).weight_decay for arch in mine.models] == [0.25, 0.12]


def test_a_misspelt_held_out_family_is_refused():
    with pytest.raises(cnnvit.Refusal, match="Did you mean 'fog'"):
        cnnvit.load_study("robust", evaluation={"held_out": ["fogg"]})


def test_the_first_steps_remove_noise_and_undo_a_loss_of_contrast():
    denoise, even_contrast, _ = build_arch(STUDY, "cnn", 100)
    photo = torch.tensor(load_sample_image("flower.jpg")).permute(2, 0, 1)[None] / 255
    clean = torch.nn.functional.adaptive_avg_pool2d(photo, 32)
    noisy = clean + 0.15 * torch.randn(clean.shape, generator=torch.Generator().manual_seed(0))
    assert (denoise(clean) - clean).std() < 0.01
    assert (denoise(noisy) - clean).std() < 0.15 / 2
    faded = torch.lerp(clean.mean(dim=(2, 3), keepdim=True), clean, 0.4)
    torch.testing.assert_close(
        even_contrast(4 * faded), even_contrast(4 * clean), atol=0.03, rtol=0
    )


def test_noise_has_its_share_and_its_range():
    torch.manual_seed(0)
    noisy = add_random_noise(
        torch.full((1000, 16, 16, 3), 0.5), Noise(share=0.3, sigma=(0.05, 0.1))
    )
    sigmas = noisy.std(dim=(1, 2, 3))
    assert (sigmas > 0).float().mean() == pytest.approx(0.3, abs=0.04)
    quartiles = sigmas[sigmas > 0].quantile(torch.tensor([0.25, 0.5, 0.75]))
    assert quartiles.tolist() == pytest.approx([0.0625, 0.075, 0.0875], abs=0.004)


def test_a_stopped_search_goes_on_and_keeps_only_what_gains(tmp_path, monkeypatch):
    search, table, asked = SEARCH["search"], tmp_path / "trials.csv", []

    def trial(study, arch, settings, data):
        asked.append(arch)
        if len(asked) == 6:
            raise KeyboardInterrupt
        gains = settings["denoise"] == (arch == "cnn")
        return {"score": gains + settings["floor"] - settings["epochs"]}

    monkeypatch.setitem(search.__globals__, "run_trial", trial)
    with pytest.raises(KeyboardInterrupt):
        search(STUDY, list(STUDY.models), None, table)
    search(STUDY, list(STUDY.models), None, table)
    trials = pd.read_csv(table, index_col="trial")
    assert len(asked) - 1 == len(trials) == 2 * len(SEARCH["CHANGES"])
    for arch in ("cnn", "vit"):
        last = json.loads(trials.at[f"{arch}8", "settings"])
        assert (last["denoise"], last["floor"], last["epochs"]) == (arch == "cnn", 0.075, 10)
