"""The registry of model kinds. Classes are imported lazily, so that prediction imports no training library."""

from importlib import import_module
from types import ModuleType
from typing import Any, NamedTuple

from stancelab.errors import StanceError


class ModelKind(NamedTuple):
    """The names of the classes in the modules `settings`, `learner` and `predictor` of `models/KIND/`."""

    settings_class_name: str
    # A kind that only combines other models has neither of these.
    learner_class_name: str = ""
    predictor_class_name: str = ""


MODEL_KINDS = {
    "ensemble": ModelKind("EnsembleSettings"),
    "entailment": ModelKind("EntailmentSettings", "EntailmentLearner", "EntailmentPredictor"),
    "finetuned": ModelKind("FinetunedSettings", "FinetunedLearner", "FinetunedPredictor"),
    "frozen": ModelKind("FrozenSettings", "FrozenLearner", "FrozenPredictor"),
    "llm": ModelKind("LlmSettings", "LlmLearner", "LlmPredictor"),
    "majority": ModelKind("MajoritySettings", "MajorityLearner", "MajorityPredictor"),
    "svm": ModelKind("SvmSettings", "SvmLearner", "SvmPredictor"),
    "word_net": ModelKind("WordNetSettings", "WordNetLearner", "WordNetPredictor"),
}
# The kind whose predictor class has `create_zero_shot`.
ZERO_SHOT_KIND = "entailment"
# The choice in conf/model/ that every run is compared with.
BASELINE_MODEL_NAME = "majority"


def _get_model_kind(kind: object) -> ModelKind:
    if not isinstance(kind, str) or kind not in MODEL_KINDS:
        raise StanceError(f"Unknown kind of model {kind!r}. Choices: {', '.join(MODEL_KINDS)}.")
    return MODEL_KINDS[kind]


def _import_class(kind: object, module_name: str, class_name: str) -> Any:
    return getattr(import_module(f"stancelab.models.{kind}.{module_name}"), class_name)


def get_settings_class(kind: object) -> Any:
    """Return the settings class of `kind`."""
    return _import_class(kind, "settings", _get_model_kind(kind).settings_class_name)


def get_learner_class(kind: str) -> Any:
    """Return the learner class of `kind`."""
    return _import_class(kind, "learner", _get_model_kind(kind).learner_class_name)


def get_predictor_class(kind: str) -> Any:
    """Return the predictor class of `kind`."""
    return _import_class(kind, "predictor", _get_model_kind(kind).predictor_class_name)


def get_model_package(kind: object) -> ModuleType | None:
    """Return the package that describes `kind` to reports, or None for a kind that is not registered."""
    return import_module(f"stancelab.models.{kind}") if kind in MODEL_KINDS else None
