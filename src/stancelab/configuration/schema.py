"""The pydantic schema of a complete configuration."""

from typing import Any, Literal

from pydantic import ConfigDict, model_validator

from stancelab.core.registry import MODEL_KINDS, get_settings_class
from stancelab.core.settings import AnyModelSettings, EmbeddingSettings, ModelSettings, TrainingSettings
from stancelab.datasets.settings import DataSettings
from stancelab.datasets.target_splits import Evaluation
from stancelab.errors import StanceError
from stancelab.utils.validation import BaseSettings


class LoggerSettings(BaseSettings):
    """The `logger` config section. With a `_target_`, the other keys are that Lightning logger's arguments."""

    model_config = ConfigDict(extra="allow")

    name: str | None = None

    @property
    def arguments(self) -> dict[str, Any]:
        """All keys other than `name`."""
        return dict(self.model_extra or {})

    @model_validator(mode="before")
    @classmethod
    def _drop_default_logger_keys(cls, values: Any) -> Any:
        """Drop the keys of the default `wandb` choice that the class in a `_target_` override does not accept."""
        if not (isinstance(values, dict) and "_target_" in values and values.get("name") == "wandb"):
            return values
        dropped_keys = {"upload_texts"} if "wandb" in str(values["_target_"]).lower() else WandbSettings.model_fields
        return {key: value for key, value in values.items() if key not in dropped_keys and key != "name"}

    @model_validator(mode="after")
    def _validate_extra_keys(self) -> "LoggerSettings":
        if self.name == "wandb":
            WandbSettings.model_validate(self.arguments)
        elif self.arguments and "_target_" not in self.arguments:
            raise StanceError(f"Unknown key 'logger.{next(iter(self.arguments))}' for logger={self.name}.")
        return self


class WandbSettings(BaseSettings):
    """The keys of `logger=wandb`."""

    mode: Literal["offline", "online", "disabled"]
    project: str | None
    # The W&B user or team that owns the project.
    entity: str | None
    # Whether the posts are logged with the scores.
    upload_texts: bool


class Settings(TrainingSettings):
    """The complete settings of one training job."""

    # The run's name in tables.
    name: str
    # Whether the test set is scored. A hyperparameter search sets it to false.
    score_test: bool
    # The protocol that tests only on held-out targets. None trains one model on all targets.
    evaluation: Evaluation | None
    data: DataSettings
    model: AnyModelSettings
    logger: LoggerSettings

    @model_validator(mode="after")
    def _reject_evaluation_in_search(self) -> "Settings":
        if self.evaluation and not self.score_test:
            raise StanceError(
                f"evaluation={self.evaluation} scores held-out targets, so it cannot be used with score_test=false, "
                "which a search implies: the search would select settings on those targets. Search with "
                "cv.unseen_targets=true and data.train_targets instead. To compare settings, add score_test=true."
            )
        return self


def _list_model_settings_classes() -> list[type[ModelSettings]]:
    return [get_settings_class(kind) for kind in MODEL_KINDS]


def get_path_keys() -> set[str]:
    """Return the last component of each key whose value may be a file or directory."""
    model_keys = {key for settings_class in _list_model_settings_classes() for key in settings_class.path_keys}
    return {*DataSettings.path_keys, *EmbeddingSettings.path_keys, *model_keys}


def get_class_keys() -> set[str]:
    """Return the keys of any model that may name a class as `module.Class`."""
    return {key for settings_class in _list_model_settings_classes() for key in settings_class.class_keys}


def get_model_unquoted_string_keys() -> set[str]:
    """Return the keys of any model that take a path or other string on the command line without quotes."""
    return {
        key
        for settings_class in _list_model_settings_classes()
        for key in (*settings_class.path_keys, *settings_class.unquoted_string_keys)
    }
