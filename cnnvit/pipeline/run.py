"""`cnnvit run` on this machine: does what a study lacks, in order."""

import time
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace

from cnnvit.errors import Refusal
from cnnvit.lock import locked
from cnnvit.pipeline import view
from cnnvit.pipeline.execute import Execution
from cnnvit.pipeline.plan import Plan
from cnnvit.pipeline.sharing import Slot, find_devices, share
from cnnvit.records.status import standings
from cnnvit.study.identity import Job

POLL_SECONDS = 0.5
VIEW_SHARE = 0.005  # of a core, which the view takes from the runs by reading their folders
LONGEST_PAUSE_SECONDS = 10


def driving(plan: Plan) -> AbstractContextManager[None]:
    busy = f"Another `cnnvit run` is working on {plan.study.name}."
    return locked(plan.store.study_folder(plan.study) / "lock", busy)


def run_study(plan: Plan, at_once: int | None) -> None:
    """Everything but the report."""
    with driving(plan):
        plan.check()
        view.console.print(plan.describe())
        with plan.checking_models():
            devices = find_devices() if plan.to_train() else {}
        if plan.searching:
            _train(plan, share(len(plan.local), devices, at_once))
            (plan := replace(plan)).check()
            view.console.print(plan.describe())
        if plan.to_train():
            _train(plan, share(len(plan.local), devices, at_once))
        plan.evaluate()
        plan.time()


def _train(plan: Plan, slots: list[Slot]) -> None:
    """A failed run does not stop the others."""
    waiting, failures = plan.to_train(), []
    running: dict[int, tuple[Job, Execution]] = {}
    next_view = 0.0
    with ExitStack() as stack:
        show = stack.enter_context(view.watching(len(slots)))
        while waiting or running:
            for place, slot in enumerate(slots):
                if waiting and place not in running:
                    job = waiting.pop(0)
                    running[place] = job, stack.enter_context(plan.training(job, slot))
            time.sleep(POLL_SECONDS)
            for place, (job, execution) in list(running.items()):
                if execution.process.poll() is not None:
                    del running[place]
                    next_view = 0
                    if failure := plan.failure(job, execution):
                        failures.append(failure)
                        view.console.print(failure)
            if time.monotonic() >= next_view:
                started = time.process_time()
                show(standings(plan.store, plan.jobs, use_published=not plan.retrain))
                pause = (time.process_time() - started) / VIEW_SHARE
                next_view = time.monotonic() + min(pause, LONGEST_PAUSE_SECONDS)
    if failures:
        kept = "The other runs are kept, and the same command goes on from here."
        raise Refusal("\n".join([*failures, kept]))
