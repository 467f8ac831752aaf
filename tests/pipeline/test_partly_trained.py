"""A long study's finished runs are evaluated and exported while the others are still to come."""

import shutil

import pytest
from pandas.testing import assert_frame_equal

from cnnvit import evaluate_study, export_study, time_study
from cnnvit.errors import Refusal
from cnnvit.records.run import WEIGHTS
from cnnvit.study.stages import all_stages


def test_a_run_scores_alone_as_it_does_beside_the_others(study, store, trained, capsys):
    *others, job = store.jobs(study)
    for other in others:
        shutil.rmtree(store.own(other).folder)
    run = store.own(job)
    for name in ("eval", "exports"):
        shutil.rmtree(run / name)

    evaluate_study(study, runs=store.folder, device="cpu")
    export_study(study, runs=store.folder)

    assert "Not trained yet: cnn seed 11, cnn seed 29, vit seed 11." in capsys.readouterr().out
    assert not run.awaits_export(job)
    weights = run.completion().checksums[WEIGHTS]
    for stage in all_stages(study):
        alone, beside = (each.read_stage(stage, weights)[0] for each in (run, trained.own(job)))
        assert_frame_equal(alone, beside)


@pytest.mark.parametrize(
    ("step", "kept"), [(evaluate_study, 0), (export_study, 0), (time_study, 3)]
)
def test_a_step_without_the_runs_that_it_needs_names_them(study, store, step, kept):
    for job in store.jobs(study)[kept:]:
        shutil.rmtree(store.own(job).folder)
    with pytest.raises(Refusal, match=r"Not trained yet: .*vit seed 29\. `cnnvit run`"):
        step(study, runs=store.folder)
