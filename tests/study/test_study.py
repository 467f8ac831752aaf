import sys

import pytest
from helpers import command, write_study
from hypothesis import given, strategies as st

from cnnvit.errors import Refusal
from cnnvit.study.datasets import BUILT_IN, name_data
from cnnvit.study.fingerprint import fingerprint
from cnnvit.study.identity import plan_jobs
from cnnvit.study.load import load_study

PAPER_IDS = [
    "87fd1ceebf4e",
    "8ce1fd934c01",
    "66b6a9940d59",
    "0d5df08e464e",
    "217e75d812c1",
    "31bcb4d6fe6f",
]
CLEAN = "extends: paper\nseeds: [11]\nrecipe: {lr: 0.001, epochs: 20}\n"


def ids(study):
    return [job.spec.id for job in plan_jobs(study, [BUILT_IN["cifar100"]])]


def test_the_six_paper_ids_never_change():
    assert ids(load_study("paper")) == PAPER_IDS


def test_paper_is_the_published_protocol():
    study = load_study("paper")
    assert study.seeds == (11, 29, 47)
    assert study.recipe.model_dump(exclude={"mean", "std"}) == {
        **{"epochs": 100, "batch_size": 128, "lr": 3e-4, "weight_decay": 0.05, "clip_norm": 1},
        **{"warmup_fraction": 0.05, "image_size": 32, "crop_padding": 4, "flip": True},
        **{"validation_fraction": 0.1, "split_seed": 4771, "label_smoothing": 0, "patience": None},
        **{"resized_crop": None, "jitter": None, "noise": None},
        **{"tie_break": "earlier", "deterministic": False},
        **{"optimiser": "adamw", "decay": "cosine"},
    }
    assert (study.selection.split, study.selection.max_params) == ("test", 1_100_000)


def test_lightweight_has_27_runs_and_its_reduced_form_keeps_their_roles():
    full, small = load_study("lightweight"), load_study("lightweight-small")
    assert len(full.models) * len(full.data) * len(full.seeds) == 27
    assert sum(bool(entry.weights) for entry in full.models.values()) == 7
    assert len(small.models) == 6
    assert all(bool(e.weights) == bool(full.models[a].weights) for a, e in small.models.items())


def test_a_shortened_study_has_other_ids_and_selects_on_validation_data():
    short = load_study("paper-short")
    assert not set(ids(short)) & set(PAPER_IDS)
    assert (short.selection.split, short.publish_weights) == ("validation", False)


def test_labels_evaluation_and_selection_rename_no_run(tmp_path):
    text = """
extends: paper
models: {cnn: {label: Mine}}
evaluation: {noise_sigma: 0.3}
selection: {max_params: 5}
"""
    assert ids(load_study(write_study(tmp_path, text))) == PAPER_IDS


@pytest.mark.parametrize(
    "change",
    [
        "recipe: {lr: 1e-3}",
        "recipe: {split_seed: 1}",
        "recipe: {flip: false}",
        "seeds: 12",
        "models: {cnn: {args: {depths: [1, 1, 1, 1]}}, vit: null}",
    ],
)
def test_whatever_shapes_the_weights_renames_the_run(tmp_path, change):
    assert not set(ids(load_study(write_study(tmp_path, f"extends: paper\n{change}")))) & {
        *PAPER_IDS
    }


@pytest.mark.parametrize(
    "typed",
    [
        b"\xef\xbb\xbf" + CLEAN.encode(),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("0.001", "1e-3"),
        CLEAN.replace("0.001", "'1e-3'").replace("20", '"20"'),
        CLEAN.replace("20", "2_0"),
        CLEAN.replace("20", "20.0"),
        CLEAN.replace("[11]", "11"),
        CLEAN.replace("[11]", "'[11]'"),
        f"---\n# a comment\n{CLEAN}\n\n",
    ],
)
@pytest.mark.fault
def test_files_as_people_type_them_name_the_same_runs(tmp_path, typed):
    expected = ids(load_study(write_study(tmp_path, CLEAN)))
    assert ids(load_study(write_study(tmp_path, typed))) == expected


@given(st.floats(1e-6, 1), st.sampled_from(["{!r}", "'{!r}'", "{:.17e}"]))
@pytest.mark.fault
def test_any_spelling_of_a_number_is_that_number(tmp_path_factory, lr, spelling):
    text = f"extends: paper\nrecipe: {{lr: {spelling.format(lr)}}}"
    assert load_study(write_study(tmp_path_factory.getbasetemp(), text)).recipe.lr == lr


@pytest.mark.parametrize(
    ("text", "told"),
    [
        ("recipe: {epoch: 3}", "recipe.epoch: unknown key. Did you mean 'epochs'"),
        ("sedes: [1]", "sedes: unknown key. Did you mean 'seeds'"),
        ("models: {cnn: {modle: cnn}}", "models.cnn.modle: unknown key. Did you mean 'model'"),
        ("recipe: {epoch: null}", "recipe.epoch: "),
        ("models: {vitt: null}", "models.vitt: .*'vit'"),
        ("seeds: [1]\nseeds: [2]", 'line 3: found duplicate key "seeds"'),
        ("seeds: [1, 1]", "seeds: 1 is listed twice"),
        ("seeds: []", "seeds: "),
        ("recipe: {epochs: 0}", "recipe.epochs: "),
        ("recipe: {epochs: 1e12}", "recipe.epochs: "),
        ("recipe: {epochs: true}", "recipe.epochs: expected a number"),
        ("models: {vit: {args: {depth: 1e9}}}", "models.vit.args.depth: "),
        ("models: {cnn: {args: {widths: [8, 1_000_000]}}}", "models.cnn.args.widths.1: "),
        ("recipe: {lr: .nan}", "recipe.lr: "),
        ("recipe: {mean: [125, 123, 114]}", "recipe.mean.0: "),
        ("recipe:\n\tepochs: 3", "spaces, not tabs"),
        ("seeds:\xa0[1]\ndata: digits", "no-break spaces"),
        ("models: {cnn: cnn}", "models.cnn: expected keys and values"),
        ("selection: {weights: {clean: -1}}", "selection.weights.clean: "),
    ],
)
@pytest.mark.fault
def test_a_mistake_is_refused_with_the_file_and_the_key(tmp_path, text, told):
    with pytest.raises(Refusal, match=f"mine.yaml.*{told}"):
        load_study(write_study(tmp_path, f"extends: paper\n{text}"))


@pytest.mark.fault
def test_quoted_sizes_are_numbers_and_plain_ones_keep_their_type(tmp_path):
    args = "{width: '64', depth: 2.0, dropout: 0, mlp_width: 1_024}"
    text = (
        f"extends: paper\nmodels: {{vit: {{args: {args}}}}}\nselection: {{max_params: 1_100_000}}"
    )
    study = load_study(write_study(tmp_path, text))
    assert str(study.models["vit"].args) == str(dict(width=64, depth=2, mlp_width=1024, dropout=0))
    assert study.selection.max_params == 1100000


def test_mappings_merge_lists_replace_and_null_removes(tmp_path):
    text = "extends: paper\nseeds: [1]\nmodels: {vit: null}\nselection: {max_params: null}"
    study = load_study(write_study(tmp_path, text))
    assert (study.seeds, list(study.models), study.selection.max_params) == ((1,), ["cnn"], None)
    assert study.selection.weights.clean == 0.45


def test_an_unknown_study_suggests_the_nearest_and_a_circle_is_refused(tmp_path):
    with pytest.raises(Refusal, match="Did you mean 'paper'"):
        load_study("papr")
    write_study(tmp_path, "extends: mine.yaml", "other")
    with pytest.raises(Refusal, match="circle"):
        load_study(write_study(tmp_path, "extends: other.yaml"))


def test_an_own_models_code_names_its_run_but_its_comments_and_place_do_not(tmp_path):
    def run_id(folder, code):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "nets.py").write_text(f"raise SystemExit\n{code}")  # never run
        text = "extends: paper\nmodels: {cnn: {model: 'nets.py:make'}}"
        return ids(load_study(write_study(tmp_path / folder, text)))[0]

    first = run_id("a", "def make(num_classes):\n    return 1\n")
    assert first == run_id("b", 'def make( num_classes ):\n  """Doc."""\n  return (1)  # one\n')
    assert first != run_id("c", "def make(num_classes):\n    return 2\n")


def test_a_fingerprint_is_the_same_on_every_python(tmp_path):
    (file := tmp_path / "a.py").write_text(
        "class A(B):\n    def f(self, *x, y=1.5):\n        return f'{x!r:>{y}} é', b'0', ...\n"
    )
    assert fingerprint([file]) == "6feed3e85f050f15"


def test_other_images_never_carry_a_built_in_name():
    assert name_data("CIFAR-100", "0" * 64, 100).name == "own-CIFAR-100"
    assert name_data("download", BUILT_IN["cifar100"].digest, 100).name == "cifar100"


NESTED = "&a0 [x,x,x,x,x,x,x,x,x]"
for depth in range(1, 10):
    NESTED = f"&a{depth} [{NESTED}" + f",*a{depth - 1}" * 8 + "]"


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap on memory")
@pytest.mark.parametrize(
    ("text", "told"),
    [
        (f"extends: demo\ntitle: {NESTED}", "over 100,000 values"),
        ("title: " + "[" * 5000 + "]" * 5000, "nested over 32 deep"),
        ("extends: demo\nrecipe: &a {jitter: *a}", "the alias *a is inside itself"),
        ("extends: demo\n#" + "x" * 2**18, "at most 256 KiB"),
        ("extends: mine.yaml", "the study names itself"),
    ],
    ids=["aliases", "depth", "circle", "size", "itself"],
)
def test_a_study_past_a_limit_is_refused_within_caps_on_memory_and_time(text, told, tmp_path):
    script = "import resource as r, sys, cnnvit; r.setrlimit(r.RLIMIT_DATA, (2**29, 2**29))\n"
    script += "r.setrlimit(r.RLIMIT_CPU, (20, 20)); cnnvit.load_study(sys.argv[1])"
    output = command(sys.executable, "-c", script, write_study(tmp_path, text))[1]
    assert "Refusal" in output.splitlines()[-1] and told in output


def test_ordinary_aliases_and_a_tagged_name_over_inherited_weights_work(tmp_path):
    text = "extends: photos\nmodels:\n  resnet: &r {model: 'timm:resnet34.a1_in1k'}\n  again: *r"
    models = load_study(write_study(tmp_path, text)).models
    assert {(models[a].model, models[a].weights) for a in ("resnet", "again")} == {
        ("timm:resnet34", "a1_in1k")
    }
