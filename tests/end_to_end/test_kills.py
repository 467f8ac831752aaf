"""Kills, full disks and second drivers, on the real command."""

import os
import shutil
import signal
import subprocess
from contextlib import suppress
from itertools import count, product
from random import Random

import psutil
import pytest
from blows import MOMENTS, STEPS_AN_EPOCH, Target, struck_study
from helpers import command, train

from cnnvit.cli import main
from cnnvit.records import run as files
from cnnvit.records.store import Store
from cnnvit.training.device import choose_machine

pytestmark = [pytest.mark.fault, pytest.mark.skipif(os.name != "posix", reason="needs signals")]
VICTIMS, SIGNALS = ("driver", "kernel"), ("SIGKILL", "SIGTERM", "SIGINT")
QUICK = "evaluation: {corruptions: false, exports: []}"


def pytest_generate_tests(metafunc):
    if "round_" in metafunc.fixturenames:
        metafunc.parametrize("round_", range(10 if metafunc.config.option.all_faults else 1))


@pytest.fixture
def disk(tmp_path):
    """A small file system of its own, or None where none may be mounted."""
    (folder := tmp_path / "disk").mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=48m", "tmpfs", folder]
    if not shutil.which("mount") or command(*mount)[0]:
        yield None
        return
    yield folder
    command("umount", "--lazy", folder)


def targets(tmp_path, disk, options):
    """Empty runs folders for one study, and the weights that it has when left alone."""
    study = struck_study(tmp_path, "" if options.all_faults else QUICK)
    (job,) = Store(tmp_path).jobs(study)
    weights = train(job, Store(tmp_path / "whole"), choose_machine()).checked(files.WEIGHTS)
    for number in count():
        (folder := tmp_path / str(number)).mkdir()
        yield Target(job, Store((disk or tmp_path) / str(number) / "runs"), folder), weights


def strike(target, moment, victim, blow, random):
    """Returns what the command said, or None if it finished all the same."""
    taken, saved, finished = target.steps_taken(), target.steps_saved(), target.finished_files()
    with target.start() as driver:
        if process := target.wait_until(driver, moment, victim, random):
            finished = target.finished_files()
            with suppress(psutil.NoSuchProcess, ProcessLookupError):
                blow(process)
        driver.wait(400)
    told = driver.said()
    target.wait_for_quiet()
    assert 0 <= (target.steps_taken() - taken) - (target.steps_saved() - saved) <= STEPS_AN_EPOCH
    assert target.steps_saved() >= saved and finished.items() <= target.finished_files().items()
    assert "Traceback" not in told and (process or driver.returncode == 0), told
    return told if driver.returncode else None


def check_the_end(target, weights):
    assert target.run.checked(files.WEIGHTS) == weights
    assert target.run.history()["epoch"].tolist() == list(range(1, 41))
    assert (target.report / "report.html").is_file()


def kill(name, victim):
    if (name, victim) == ("SIGINT", "driver"):  # Ctrl-C goes to the terminal's whole group
        return lambda process: os.killpg(process.pid, signal.SIGINT)
    return lambda process: process.send_signal(getattr(signal, name))


def fill(disk):
    with suppress(OSError), (disk / "filler").open("wb", buffering=0) as filler:
        while filler.write(bytes(2**16)):
            pass


def fill_and_free(target, moment, disk, random):
    told = strike(target, moment, "driver", lambda _: fill(disk), random)
    (disk / "filler").unlink(missing_ok=True)
    assert told is None or (f"Cannot write {disk}" in told and "Make room" in told), told
    return told


def test_kills_lose_nothing(tmp_path, disk, request, round_):
    options = request.config.option
    random = Random(f"{options.fault_seed} {round_}")
    if options.all_faults:
        blows = random.sample(list(product(VICTIMS, SIGNALS)) * 2, 10)
        moments = sorted([*MOMENTS, "training", "saving"], key=list(MOMENTS).index)
    else:
        blows = list(zip((*VICTIMS, "driver"), random.sample(SIGNALS, 3), strict=True))
        moments = ["training", "saving", "training"]
    fresh = targets(tmp_path, disk, options)
    target, weights = next(fresh)
    if disk and not options.all_faults:
        assert fill_and_free(target, "training", disk, random)
    for moment, (victim, name) in zip(moments, blows, strict=True):
        # A signal may come too late, and an idle kernel ignores Ctrl-C. Neither counts.
        for _ in range(5):
            if strike(target, moment, victim, kill(name, victim), random) is not None:
                break
            check_the_end(target, weights)
            print(f"missed: {name} to the {victim} while {moment}")
            target, name = next(fresh)[0], "SIGKILL" if victim == "kernel" else name
        else:
            pytest.fail(f"{name} never stopped the {victim}")
        cut = (target.run / "local/.checkpoint.pt.partial").exists()
        print(f"killed: {name} to the {victim} while {moment}{', in mid-file' * cut}")

    with target.start() as first, target.start() as second:
        ends = [(driver.wait(), driver.said()) for driver in (first, second)]
    (refused,) = (told for code, told in ends if code)
    assert "Another `cnnvit run` is working on mine. Wait for it" in refused, ends
    target.wait_for_quiet()
    check_the_end(target, weights)


def test_a_disk_that_fills_at_any_stage(tmp_path, disk, request):
    options = request.config.option
    if not (disk and options.all_faults):
        pytest.skip("needs --all-faults, and the right to mount a tmpfs")
    random, fresh = Random(options.fault_seed), targets(tmp_path, disk, options)
    target, weights = next(fresh)
    for moment in MOMENTS:
        print(f"full while {moment}: {fill_and_free(target, moment, disk, random)}")
    with target.start() as driver:
        assert driver.wait() == 0, driver.said()
    check_the_end(target, weights)


def test_a_read_only_folder_is_named_and_can_still_be_read(study, trained, disk, capsys):
    if not disk:
        pytest.skip("needs the right to mount a tmpfs")
    runs = shutil.copytree(trained.folder, disk / "runs")
    subprocess.run(["mount", "-o", "remount,ro", disk], check=True)
    for words in (["run"], ["report"], ["export", "--out", str(disk / "model")]):
        assert main([*words, str(study.path), "--runs", str(runs)]) == 1
        told = capsys.readouterr().err
        assert f"Cannot write {disk}" in told and "another folder" in told, told
    assert main(["status", str(study.path), "--runs", str(runs)]) == 0
    assert "4 done" in capsys.readouterr().out
