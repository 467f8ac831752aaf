"""An export in use: statuses, a normal class, `Classifier`, heat maps, --csv and `cnnvit score`."""

import ast
import csv
import io
import json
import re
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import onnx.parser
import pandas as pd
import pytest
import torch
from helpers import ROOT, command, cpu, variant
from inspected_parts import PATCH, SIDE, part, save_parts
from PIL import Image
from sklearn.metrics import balanced_accuracy_score, recall_score

import cnnvit
from cnnvit.analysis.choice import choose
from cnnvit.analysis.collect import collect
from cnnvit.analysis.inspection import inspection, normal_class
from cnnvit.analysis.scoring import against
from cnnvit.analysis.statuses import statuses_of
from cnnvit.api.export import export_one
from cnnvit.cli import main
from cnnvit.data.dataset import open_dataset, resolve_data
from cnnvit.deploy.classifier import open_session
from cnnvit.deploy.familiarity import with_features
from cnnvit.evaluation.evaluate import evaluate
from cnnvit.heatmaps import heatmap
from cnnvit.records.store import Store
from cnnvit.report.answer import recommendation
from cnnvit.report.card import promises
from cnnvit.report.report import Report
from cnnvit.study.schema import Candidate
from cnnvit.study.stages import all_stages
from cnnvit.training.attempt import train_run

STUDY = f"""
seeds: [1]
models: {{vit: null}}
recipe: {{image_size: {SIDE}, epochs: 6, batch_size: 32, crop_padding: 0, validation_fraction: 0.3}}
evaluation: {{corruptions: false, sweep: [], adaptation_images: 0, exports: [], noise_images: 0,
  target_accuracy: null}}
selection: {{normal: good, max_miss: 0.05}}
"""


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """A study of uneven classes, its export, and new photos."""
    folder = tmp_path_factory.mktemp("parts")
    photos = save_parts(folder / "photos", {"good": 500, "rust": 200, "=mould": 200})
    new = save_parts(folder / "new", {"good": 100, "rust": 100, "=mould": 100}, 10_000)
    study = variant(folder, STUDY)
    study = study.on([resolve_data(str(photos), study.recipe, study)])
    store = Store(folder / "runs")
    (job,) = store.jobs(study)
    list(train_run(job, store.own(job), cpu()))
    list(evaluate([(job, store.own(job))], all_stages(study), cpu()))
    told = export_one(study, store, folder / "model", None, None, None, False)
    (runs,) = collect(study, store)
    model = folder / "model"
    return SimpleNamespace(
        photos=photos,
        new=new,
        runs=runs,
        told="\n".join(told),
        model=model,
        classifier=cnnvit.Classifier(model),
    )


def printed(capsys, *words, status=0):
    capsys.readouterr()
    assert main(list(map(str, words))) == status
    return capsys.readouterr().err if status else capsys.readouterr().out


def test_the_export_does_on_the_test_images_what_the_answer_says(made):
    test = open_dataset(made.runs.dataset, made.runs.study.recipe)["test"]
    answers = pd.DataFrame(made.classifier.predict(test.images))
    is_good = np.array(made.classifier.classes)[test.labels] == "good"
    passes = answers["label"] == "good"
    found = inspection(made.runs, "cnn")
    assert (found.passed.share, found.missed.share) == pytest.approx(
        (passes[is_good].mean(), passes[~is_good].mean())
    )
    assert found.offsets[made.classifier.classes.index("good")]  # so it has a threshold
    assert found.missed.share < 0.05 and found.passed.share > 0.1
    assert found.curve[["missed", "passed"]].iloc[[0, -1]].to_numpy().tolist() == [[0, 0], [1, 1]]
    card = (made.model / "README.md").read_text("utf-8")
    for text in (made.told, card):
        assert f"it passes {found.passed}" in text and f"it misses {found.missed}" in text
        assert f"turns away {(answers['status'] == 'unfamiliar').mean():.1%}" in text
        assert "each of 3 classes" in text
    accuracy = (answers["label"] == np.array(made.classifier.classes)[test.labels]).mean()
    assert accuracy != made.runs.scores("cnn").mean()  # which is without the threshold
    assert f"CNN gets {accuracy:.1%} of the" in made.told
    assert re.search(rf"Top-1 +\| +{accuracy:.2%} +\| +{accuracy:.2%}", card)
    unsure = re.search(r"([\d.]+)% are unsure", made.told)[1]
    assert f"marks {float(unsure):.0f}% of the test photos" in str(Report([made.runs]).shipping)


def test_a_label_its_confidence_and_its_status_tell_one_story(made):
    files = sorted(made.new.rglob("*.png"))
    answers = pd.DataFrame(made.classifier.predict(files))
    probabilities = pd.DataFrame(list(answers["probabilities"]))
    assert list(probabilities.idxmax(axis=1)) == list(answers["label"])
    assert list(probabilities.max(axis=1)) == list(answers["confidence"])
    np.testing.assert_allclose(probabilities.sum(axis=1), 1, atol=1e-5)
    by_status = dict(list(answers.groupby("status")["confidence"]))
    assert by_status["unsure"].max() <= by_status["ok"].min()
    assert (answers["status"] == "unfamiliar").mean() < 0.08
    is_wrong = answers["label"] != [file.parent.name for file in files]
    promised = float(re.search(r"Under ([\d.]+)% of the ok answers", made.told)[1]) / 100
    assert is_wrong[answers["status"] == "ok"].mean() < promised


def test_blank_frames_noise_and_other_things_are_unfamiliar(made):
    rng = np.random.default_rng(0)
    blank = [np.full((60, 80, 3), level, np.uint8) for level in (0, 125, 255)]
    noise = [rng.integers(256, size=(side, side, 3), dtype=np.uint8) for side in (SIDE, 400)]
    colours = rng.integers(256, size=(10, 3, 3, 3), dtype=np.uint8)
    statuses = [answer["status"] for answer in made.classifier.predict([*blank, *noise, *colours])]
    assert statuses[:5] == ["unfamiliar"] * 5 and statuses[5:].count("unfamiliar") >= 7


def test_a_target_that_cannot_be_shown_leaves_no_answer_ok(made):
    study = made.runs.study
    evaluation = study.evaluation.model_copy(update={"target_accuracy": 0.999})
    runs = made.runs.changed(study=study.model_copy(update={"evaluation": evaluation}))
    statuses = statuses_of(runs, runs.best_run("cnn"), "onnx")
    assert statuses.min_confidence > 1
    assert "Every answer is marked unsure" in " ".join(promises(statuses, None))


@pytest.fixture
def both(made):
    """One model confuses the defects with each other. The other is more accurate, but takes a
    tenth of them for good."""
    runs, normal = made.runs, made.classifier.classes.index("good")

    def run_with(kind):
        run = runs.best_run("cnn")
        logits, scores = {}, dict(run.scores)
        for split in ("validation", "test"):
            labels = runs.labels[split, "clean"]
            own = 5.0 * np.eye(3)[labels]
            defects = np.flatnonzero(labels != normal)
            if kind == "safe":
                own[defects[::3]] = 5.0 * np.eye(3)[3 - normal - labels[defects[::3]]]
            else:
                own[defects[::10], normal] = 20
            logits["base", split] = own
            key = "base", split, "clean"
            scores[key] = scores[key] | {"correct": own.argmax(axis=1) == labels}
        return replace(run, logits=logits, scores=scores, job=replace(run.job, arch=kind))

    entry = runs.study.models["cnn"]
    models = {kind: entry.model_copy(update={"label": kind}) for kind in ("accurate", "safe")}
    study = runs.study.model_copy(update={"models": models})
    return replace(runs, study=study, records={kind: [run_with(kind)] for kind in models})


def test_models_are_ranked_by_the_normal_images_that_they_pass(both):
    study = both.study
    arch, paragraphs = recommendation(both)
    assert arch == "safe" and "safe has 100.00% and accurate 0.00%" in " ".join(paragraphs)
    assert (
        choose(both.under(study.selection.model_copy(update={"normal": None}))).arch == "accurate"
    )


def test_the_answer_names_the_small_alternative_and_the_teacher(both):
    costs = {"params": 1, "macs": 1, "latency_ms": 1, "fate": "finalist"}
    candidates = [
        Candidate(arch=arch, label=arch, file_mib=file_mib, **costs)
        for arch, file_mib in (("accurate", 9.5), ("safe", 80))
    ]
    safe, accurate = both.study.models["safe"], both.study.models["accurate"]
    models = {
        "accurate": accurate.model_copy(update={"head": "frozen"}),
        "safe": safe.model_copy(update={"teacher": safe.model_copy(update={"label": "Big"})}),
    }
    study = both.study.model_copy(update={"candidates": candidates, "models": models})
    told = " ".join(recommendation(replace(both, study=study))[1])
    assert "under 15 MiB is accurate, at 9.5 MiB against 80.0" in told
    assert 'passes 0.0% of the "good" ones, against 100.0%' in told
    assert 'safe lets under 5% of the images that are not "good" pass' in told
    assert "With --max-file-mib 15," in told and "It was taught by Big" in told
    assert re.search(r"cnnvit export \S*mine\.yaml --arch accurate", told)
    taken = " ".join(recommendation(replace(both, study=study), "accurate")[1])
    assert taken.startswith("This file is accurate,") and "accurate gets" in taken
    assert not any(words in taken for words in ("safe gets", "safe lets", "To take it"))


@pytest.mark.parametrize("head", [("Gemm",), ("MatMul", "Relu"), ("MatMul", "Conv")])
def test_the_features_are_the_input_of_the_last_linear_layer(head):
    shapes = {"Gemm": "Gemm(x, w)", "MatMul": "MatMul(x, w)"}
    ending = {
        "Relu": "logits = Relu(y)",
        "Conv": "z = Unsqueeze(y, two)\n c = Conv(z, kernel)\n logits = Flatten(c)",
    }.get(head[-1], "logits = Identity(y)")
    model = onnx.parser.parse_model(f"""
        <ir_version: 9, opset_import: ["": 18]>
        net (float[N, 2] images) => (float[N, K] logits)
        <float[2, 2] w = {{1, 2, 3, 4}}, float[1, 2, 1] kernel = {{1, 1}}, int64[1] two = {{2}}>
        {{ x = MatMul(images, w)  y = {shapes[head[0]]}  {ending} }}""")
    session = open_session(with_features(model.SerializeToString()))
    _, *features = session.run(None, {"images": np.ones((1, 2), np.float32)})
    assert np.ravel(features).tolist() == ([] if "Conv" in head else [4, 6])


def test_no_module_in_the_script_replaces_a_name_of_another(made):
    tree = ast.parse((made.model / "predict.py").read_bytes())
    names = [node.name for node in tree.body if isinstance(node, ast.FunctionDef | ast.ClassDef)]
    targets = [node.targets[0] for node in tree.body if isinstance(node, ast.Assign)]
    names += [n.id for own in targets for n in ast.walk(own) if isinstance(n, ast.Name)]
    names = [name for name in names if name != "PngImagePlugin"]
    assert len(names) == len(set(names)) > 50


@pytest.mark.parametrize(
    ("flags", "told"),
    [(["--max-miss=0.02"], "with --normal"), (["--max-miss=5"], "photos with these flags")],
)
def test_a_limit_on_misses_that_cannot_apply_is_refused(flags, told, capsys):
    assert told in printed(capsys, "status", "photos", *flags, status=1)


def test_an_unknown_normal_class_is_refused(made):
    with pytest.raises(cnnvit.Refusal, match="Did you mean 'Good'"):
        normal_class(made.runs.study, ["Good", "rust"])


def test_every_form_of_an_image_gets_the_same_answer_in_any_thread(made, tmp_path):
    pixels, exif = part("rust", 1, 50)[0], Image.Exif()
    exif[274] = 6
    file = tmp_path / "turned.png"
    Image.fromarray(pixels).rotate(90).save(file, exif=exif)
    opaque = Image.fromarray(pixels).convert("RGBA")
    forms = [file, str(file), file.read_bytes(), io.BytesIO(file.read_bytes()), Image.open(file)]
    forms += [pixels, pixels / 255, pixels[None], opaque, np.array(opaque), np.array([str(file)])]
    (expected,) = made.classifier.predict([pixels])
    assert [made.classifier.predict(form) for form in forms] == [[expected]] * len(forms)
    assert made.classifier.predict([]) == []

    files = sorted(made.new.rglob("*.png"))
    with ThreadPoolExecutor(8) as pool:
        together = [answer for (answer,) in pool.map(made.classifier.predict, files)]
    assert together == made.classifier.predict(files)


@pytest.mark.parametrize(
    ("image", "error", "told"),
    [
        ("gone.png", FileNotFoundError, "gone.png"),
        (b"no image", ValueError, "cannot be read"),
        (ROOT / "README.md", ValueError, "README.md: empty, damaged"),
        (np.zeros((3, 9, 9), np.uint8), ValueError, r"shape \(3, 9, 9\)"),
        (np.full((9, 9, 3), 200.0), ValueError, "floats from 0 to 1"),
        (None, TypeError, "NoneType"),
    ],
)
def test_bad_input_raises_an_ordinary_exception(made, image, error, told):
    with pytest.raises(error, match=told):
        made.classifier.predict([image])


def test_a_missing_or_damaged_export_raises_an_ordinary_exception(made, tmp_path):
    with pytest.raises(FileNotFoundError, match=r"has no model\.json"):
        cnnvit.Classifier(tmp_path)
    (shutil.copytree(made.model, tmp_path / "model") / "training.npz").write_bytes(b"")
    with pytest.raises(ValueError, match=r"damaged \(training\.npz"):
        cnnvit.Classifier(tmp_path / "model")


def test_the_docs_service_runs_on_the_exports_own_script(made, tmp_path):
    page = (ROOT / "docs/deploying.md").read_text("utf-8")
    (service,) = re.findall(r"```python\n(# service\.py.*?)```", page, re.DOTALL)
    (tmp_path / "service.py").write_text(service)
    shutil.copytree(made.model, tmp_path / "model")
    for name in ("torch", "cnnvit", "pandas", "onnx", "scipy"):
        (tmp_path / f"{name}.py").write_text(f"raise SystemExit('{name} was imported')")
    file = next(made.new.rglob("*.png"))
    client = f"""
import http.client, service, threading
server = service.ThreadingHTTPServer(("127.0.0.1", 0), service.Handler)
threading.Thread(target=server.serve_forever, daemon=True).start()
for body in (open({str(file)!r}, "rb").read(), b"no image"):
    connection = http.client.HTTPConnection(*server.server_address)
    connection.request("POST", "/", body)
    reply = connection.getresponse()
    print(reply.status, reply.read().decode())
"""
    code, told = command(sys.executable, "-c", client, cwd=tmp_path)
    assert code == 0, told
    replies = dict(line.split(" ", 1) for line in told.splitlines() if line[:3] in ("200", "400"))
    assert json.loads(replies["200"]).items() >= made.classifier.predict(file)[0].items()
    assert "cannot be read" in replies["400"]


def is_on_patch(evidence, centre):
    peak = np.unravel_index(evidence.argmax(), evidence.shape)
    return np.abs(np.subtract(peak, centre)).max() <= PATCH / 2 + 1


def test_a_heat_map_lies_on_the_patch_that_decides(made, tmp_path, capsys):
    parts = [part("rust", seed, 50) for seed in range(10)]
    for place, (pixels, _) in enumerate(parts):  # all of one name
        (tmp_path / f"in/{place}").mkdir(parents=True)
        Image.fromarray(pixels).save(tmp_path / f"in/{place}/a.png")
    words = "predict", made.model, tmp_path / "in", "--json", "--heatmaps", tmp_path / "maps"
    rows = json.loads(printed(capsys, *words))
    for row, (pixels, centre) in zip(rows, parts, strict=True):
        tint = np.abs(np.array(Image.open(row["heatmap"]), float) - pixels).sum(axis=2)
        assert row["label"] == "rust" and is_on_patch(tint, centre)


def test_a_transformers_heat_map_lies_on_the_patch_too():
    names = ["good", "rust"] * 150
    parts = [part(name, seed, 60) for seed, name in enumerate(names)]
    images = torch.tensor(np.array([pixels for pixels, _ in parts])).permute(0, 3, 1, 2) / 40 - 3
    torch.manual_seed(0)
    sizes = {"patch": 4, "width": 16, "depth": 1, "heads": 2, "mlp_width": 32, "dropout": 0}
    model = cnnvit.build_model("vit", 2, image_size=SIDE, **sizes)
    optimiser = torch.optim.Adam(model.parameters(), 5e-3)
    for batch in torch.randint(280, (80, 32)):
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(model(images[batch]), batch % 2).backward()
        optimiser.step()
    model.eval().requires_grad_(False)
    for place in range(281, 300, 2):
        evidence = heatmap(lambda x: model(torch.tensor(x)), images[place].numpy(), 1)
        assert is_on_patch(evidence, parts[place][1])


def test_the_table_puts_doubts_first_and_reads_back_as_labels(made, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (inbox := tmp_path / "=néw").mkdir()
    for file in sorted(made.new.rglob("*.png"))[::4]:
        shutil.copy(file, inbox)
    Image.new("RGB", (30, 30)).save(inbox / "blank.png")
    text = printed(capsys, "predict", made.model, inbox.name, "--csv")
    assert text.startswith("\ufeffpath,label,confidence,status")
    rows = list(csv.DictReader(io.StringIO(text[1:])))
    assert not any(cell.startswith("=") for row in rows for cell in row.values())
    order = [(["unfamiliar", "unsure", "ok"].index(r["status"]), r["confidence"]) for r in rows]
    assert order == sorted(order) and {place for place, _ in order} == {0, 1, 2}

    (tmp_path / "labels.csv").write_text(text, "utf-8")
    found = json.loads(printed(capsys, "score", made.model, "labels.csv", "--json"))
    assert (found["images"], found["top1"]) == (76, 1)


def test_score_agrees_with_scikit_learn(made, capsys):
    files = sorted(made.new.rglob("*.png"))
    true = [file.parent.name for file in files]
    answers = pd.DataFrame(made.classifier.predict(files))
    found = json.loads(printed(capsys, "score", made.model, made.new, "--json"))
    right = answers["label"] == true
    assert (found["images"], found["trained_on"]) == (300, 0)
    assert found["top1"] == pytest.approx(right.mean())
    assert found["top1_interval"] == pytest.approx(cnnvit.share_interval(right))
    assert found["balanced_top1"] == pytest.approx(balanced_accuracy_score(true, answers["label"]))
    recalls = [own["share"] for own in found["recall"].values()]
    assert recalls == pytest.approx(recall_score(true, answers["label"], average=None))
    assert found["unfamiliar"] == pytest.approx((answers["status"] == "unfamiliar").mean())
    wrong = {f"{file.parent.name}/{file.name}" for file in np.array(files)[~right]}
    assert {each["path"] for each in found["mistakes"]} == wrong
    assert f"is right on {right.mean():.1%}" in printed(capsys, "score", made.model, made.new)


def test_score_takes_sets_that_could_not_be_trained_on(made, tmp_path, capsys):
    def score(status=0):
        told = printed(capsys, "score", made.model, tmp_path, "--json", status=status)
        return told if status else json.loads(told)

    save_parts(tmp_path / "test", {"rust": 5}, 20_000)
    assert list(score()["recall"]) == ["rust"]
    shutil.copytree(made.new / "good", tmp_path / "test/Good")
    shutil.copytree(made.new / "=mould", tmp_path / "test/dent")
    found = score()
    assert found["images"] == 105 and found["unknown_classes"]["dent"]["images"] == 100
    (tmp_path / "test/rust/cut.png").write_bytes(b"")
    assert "cut.png" in score(status=1)
    for name in ("rust", "Good"):
        (tmp_path / "test" / name).rename(tmp_path / "test" / f"other {name}")
    assert "knows none of them" in score(status=1)


def test_a_comparison_leaves_out_what_either_was_trained_on(made, tmp_path, capsys):
    old = shutil.copytree(made.model, tmp_path / "old")
    about = json.loads((old / "model.json").read_bytes())
    about["offsets"] = [-100 * (name == "rust") for name in about["classes"]]
    del about["training_sha256"]  # so only the other one knows its images
    (old / "model.json").write_text(json.dumps(about))
    pairs = {"better": (made.model, old), "worse": (old, made.model), "tied": (made.model,) * 2}
    for verdict, (one, other) in pairs.items():
        words = "score", one, made.photos, "--against", other
        found = json.loads(printed(capsys, *words, "--json"))
        assert found["images"] == 900 and found["against"]["verdict"] == verdict
        assert found["against"]["images"] == made.runs.data.counts["test"]


def test_equal_models_are_seldom_told_apart_when_images_come_in_groups():
    rng, groups = np.random.default_rng(0), np.arange(200) // 5
    images = pd.DataFrame({"label": groups % 2, "group": groups})
    images = images.assign(is_known=True, is_trained_on=False)

    def model():
        return images.assign(prediction=images["label"] ^ (rng.random(40) < 0.2)[groups])

    verdicts = [against(model(), model())["verdict"] for _ in range(100)]
    assert verdicts.count("tied") >= 90
