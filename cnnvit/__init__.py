"""Under this budget, on these images, which classifier should I use, and how sure can I be?"""

import os
from importlib import import_module
from typing import TYPE_CHECKING

from cnnvit.interrupts import whole_imports

# ONNX Runtime sends usage data to Microsoft unless this is set before it is first imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

# Each name is imported on first use, so that `import cnnvit` costs nothing and needs no torch.
_PUBLIC = {
    "cnnvit.analysis.compare": ["compare"],
    "cnnvit.analysis.intervals": ["difference_interval", "share_interval"],
    "cnnvit.analysis.results": ["load_results"],
    "cnnvit.analysis.selection": ["pareto", "utilities"],
    "cnnvit.api.audit": ["audit_data"],
    "cnnvit.api.budget": ["check_budget", "match_model"],
    "cnnvit.api.fitting": ["evaluate", "fit"],
    "cnnvit.api.live": ["live_curves", "show_images"],
    "cnnvit.api.runs": ["load_run"],
    "cnnvit.api.screen": ["measure_shelf", "screen_study"],
    "cnnvit.api.studies": ["evaluate_study", "export_study", "plan_run", "time_study"],
    "cnnvit.data.dataset": ["load_data"],
    "cnnvit.deploy.classifier": ["Classifier"],
    "cnnvit.errors": ["Refusal"],
    "cnnvit.models.build": ["build_model"],
    "cnnvit.models.cost": ["count_macs", "count_params"],
    "cnnvit.models.match": ["match_budget"],
    "cnnvit.pipeline.run": ["run_study"],
    "cnnvit.report.report": ["load_report"],
    "cnnvit.study.arguments": ["check_parameters"],
    "cnnvit.study.load": ["load_study"],
}
_MODULES = {"calibration": "cnnvit.analysis.calibration", "plot": "cnnvit.report.plot"}

if TYPE_CHECKING:  # the same, as editors read it
    from cnnvit.analysis import calibration as calibration
    from cnnvit.analysis.compare import compare as compare
    from cnnvit.analysis.intervals import (
        difference_interval as difference_interval,
        share_interval as share_interval,
    )
    from cnnvit.analysis.results import load_results as load_results
    from cnnvit.analysis.selection import pareto as pareto, utilities as utilities
    from cnnvit.api.audit import audit_data as audit_data
    from cnnvit.api.budget import check_budget as check_budget, match_model as match_model
    from cnnvit.api.fitting import evaluate as evaluate, fit as fit
    from cnnvit.api.live import live_curves as live_curves, show_images as show_images
    from cnnvit.api.runs import load_run as load_run
    from cnnvit.api.screen import measure_shelf as measure_shelf, screen_study as screen_study
    from cnnvit.api.studies import (
        evaluate_study as evaluate_study,
        export_study as export_study,
        plan_run as plan_run,
        time_study as time_study,
    )
    from cnnvit.data.dataset import load_data as load_data
    from cnnvit.deploy.classifier import Classifier as Classifier
    from cnnvit.errors import Refusal as Refusal
    from cnnvit.models.build import build_model as build_model
    from cnnvit.models.cost import count_macs as count_macs, count_params as count_params
    from cnnvit.models.match import match_budget as match_budget
    from cnnvit.pipeline.run import run_study as run_study
    from cnnvit.report import plot as plot
    from cnnvit.report.report import load_report as load_report
    from cnnvit.study.arguments import check_parameters as check_parameters
    from cnnvit.study.load import load_study as load_study
else:
    __all__ = sorted([*_MODULES, *(name for names in _PUBLIC.values() for name in names)])

    def __getattr__(name: str) -> object:
        with whole_imports():
            if name in _MODULES:
                return import_module(_MODULES[name])
            for module, names in _PUBLIC.items():
                if name in names:
                    return getattr(import_module(module), name)
        from difflib import get_close_matches

        (close,) = get_close_matches(name, __all__, n=1, cutoff=0)
        raise AttributeError(f"module 'cnnvit' has no attribute {name!r}. Did you mean {close!r}?")

    def __dir__() -> list[str]:
        return __all__
