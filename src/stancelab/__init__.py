"""Stance detection: classify a post as for, against or neutral towards a target.

`train` returns a `StanceModel`, and `score` evaluates predictions against gold labels. `sample`, `agree` and `estimate`
draw posts for annotation, measure inter-coder agreement, and estimate each label's prevalence. `report` writes
the page and the tables on finished runs.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from stancelab.errors import StanceError

if TYPE_CHECKING:
    from stancelab.api.study import agree, estimate, sample
    from stancelab.api.training import score, train
    from stancelab.inference.stance_model import StanceModel
    from stancelab.report.api import report

__version__ = "0.4.0"
__all__ = ["StanceError", "StanceModel", "agree", "estimate", "report", "sample", "score", "train"]

# These are imported on first access, so that the command line starts without importing torch.
_MODULE_BY_LAZY_NAME = {
    "StanceModel": "stancelab.inference.stance_model",
    "agree": "stancelab.api.study",
    "estimate": "stancelab.api.study",
    "sample": "stancelab.api.study",
    "score": "stancelab.api.training",
    "train": "stancelab.api.training",
}


def __getattr__(name: str) -> Any:
    if name == "report":
        return import_module("stancelab.report")  # The package is callable.
    if name in _MODULE_BY_LAZY_NAME:
        return getattr(import_module(_MODULE_BY_LAZY_NAME[name]), name)
    raise AttributeError(f"module 'stancelab' has no attribute {name!r}")


def __dir__() -> list[str]:
    dunder_names = [name for name in globals() if name.startswith("__")]
    return [*__all__, *dunder_names]
