"""Under this budget, on these images, which classifier should I use, and how sure can I be?"""

from importlib import import_module
from typing import Any

# Each name is imported on first use, so that `import cnnvit` costs nothing and needs no torch.
_PUBLIC = {
    "Refusal": "cnnvit.errors",
    "build_model": "cnnvit.models.build",
    "check_parameters": "cnnvit.study.arguments",
    "count_macs": "cnnvit.models.cost",
    "difference_interval": "cnnvit.analysis.intervals",
    "load_results": "cnnvit.analysis.results",
    "load_study": "cnnvit.study.load",
    "match_budget": "cnnvit.models.match",
    "fit": "cnnvit.api.fitting",
    "evaluate": "cnnvit.api.fitting",
    "load_data": "cnnvit.data.dataset",
    "load_run": "cnnvit.api.runs",
    "plan_run": "cnnvit.api.studies",
    "evaluate_study": "cnnvit.api.studies",
    "export_study": "cnnvit.api.studies",
    "time_study": "cnnvit.api.studies",
    "show_images": "cnnvit.api.live",
    "live_curves": "cnnvit.api.live",
    "compare": "cnnvit.analysis.frames",
    "load_report": "cnnvit.report.report",
    "run_study": "cnnvit.pipeline.run",
    "check_budget": "cnnvit.api.budget",
    "match_model": "cnnvit.api.budget",
}
__all__ = list(_PUBLIC)


def __getattr__(name: str) -> Any:
    if name not in _PUBLIC:
        raise AttributeError(f"module 'cnnvit' has no attribute {name!r}")
    return getattr(import_module(_PUBLIC[name]), name)


def __dir__() -> list[str]:
    return __all__
