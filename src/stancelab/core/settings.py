"""Pydantic schemas of the settings that all model kinds share. Fields are config keys, documented in conf/."""

from collections.abc import Callable, Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, ConfigDict, Field, NonNegativeInt, PositiveInt, SerializeAsAny, field_validator

from stancelab.core.registry import get_settings_class
from stancelab.utils.validation import (
    BaseSettings,
    FractionBelowOne,
    NonNegativeFiniteFloat,
    PositiveFiniteFloat,
    UnitIntervalFloat,
)

Metric = Literal["f_avg", "macro_f1", "accuracy", "mcc"]
# A config for `hydra.utils.instantiate`: `_target_` and its arguments.
InstantiateConfig = dict[str, Any]

_PRECISION_BY_ALIAS = {"32": "fp32", "32-true": "fp32", "bf16-mixed": "bf16", "16": "16-mixed", "64": "64-true"}


class ModelSettings(BaseSettings):
    """The base class of the `model` config section."""

    # The model's name in logs and tables.
    name: str
    # The key in `MODEL_KINDS` that selects the settings class, the learner and the predictor.
    kind: str

    # Whether the final model is always a refit, whatever `cv.final` says.
    always_refit: ClassVar[bool] = False
    # Keys whose value may be a file or directory, and keys that may name a class as `module.Class`. The content of
    # those files and modules is part of a run's fingerprint.
    path_keys: ClassVar[tuple[str, ...]] = ()
    class_keys: ClassVar[tuple[str, ...]] = ()
    # Other keys that take any text on the command line without quotes.
    unquoted_string_keys: ClassVar[tuple[str, ...]] = ()

    @classmethod
    def expand_nested_models(cls, values: dict[str, Any], expand: Callable[[Any], Any]) -> dict[str, Any]:
        """Return unvalidated `values` with `expand` applied to each model that they name."""
        return values

    @classmethod
    def list_saved_members(cls, values: Mapping[str, Any]) -> list[Mapping[str, Any]] | None:
        """Return the members in saved settings of any version, or None if this kind has no members."""
        return None

    def get_teacher(self) -> "ModelSettings | None":
        """Return the model that labels unlabelled posts for this one."""
        return None

    def get_fallback_fraction(self) -> float:
        """Return the fraction of posts that a cascade passes on to its fallback members."""
        return 0

    def get_members(self, language: str) -> list["ModelSettings"]:
        """Return the models to train and blend for posts in `language`."""
        return [self]

    def get_fallback_members(self, language: str) -> list["ModelSettings"]:
        """Return the trailing entries of `get_members` that a cascade runs only on uncertain posts."""
        return []


def _validate_by_kind(values: Any) -> Any:
    return get_settings_class(values.get("kind")).model_validate(values) if isinstance(values, dict) else values


# A field type that is validated as the subclass of `ModelSettings` that its `kind` key names.
AnyModelSettings = Annotated[SerializeAsAny[ModelSettings], BeforeValidator(_validate_by_kind)]


class DistillableSettings(ModelSettings):
    """Settings of a model that can be distilled from a teacher's probabilities for the unlabelled posts."""

    # The model whose probabilities are the soft labels of the unlabelled posts. None disables distillation.
    teacher: AnyModelSettings | None = None
    # The maximum number of unlabelled posts that the teacher labels.
    max_taught: PositiveInt | None = None

    @classmethod
    def expand_nested_models(cls, values: dict[str, Any], expand: Callable[[Any], Any]) -> dict[str, Any]:
        """Return `values` with `expand` applied to the teacher."""
        return {**values, "teacher": expand(values["teacher"])} if values.get("teacher") else values

    def get_teacher(self) -> ModelSettings | None:
        """Return `teacher`."""
        return self.teacher


class GradientModelSettings(DistillableSettings):
    """Settings of a model that is trained by gradient descent under Lightning."""

    epochs: PositiveInt
    batch_size: PositiveInt
    # The learning rate.
    lr: PositiveFiniteFloat
    # The time constant of the exponential moving average of the weights, in epochs. 0 disables it.
    averaging: NonNegativeFiniteFloat
    # The exponent of the inverse-frequency class weights.
    balance: UnitIntervalFloat


class CvSettings(BaseSettings):
    """The `cv` config section: cross-validation."""

    # Whether the training rows are split into folds. A dev set is used for validation either way.
    enabled: bool
    # The number of folds.
    folds: Annotated[int, Field(ge=2)]
    # The final model: the average of the fold models, or one model that is refitted on all training rows.
    final: Literal["folds", "refit"]
    # Whether a refit is also trained and scored on the test set.
    compare_refit: bool
    # Whether the validation scores select the checkpoint. Otherwise the last one is used.
    select: bool
    # Whether folds hold out whole targets, so that the model accepts any target.
    unseen_targets: bool
    # Whether near duplicates are assigned to the same fold.
    near_copies: bool


class TrainerSettings(BaseSettings):
    """The `trainer` config section. Any other key is an argument of Lightning's `Trainer`."""

    model_config = ConfigDict(extra="allow")

    accelerator: Literal["cpu", "gpu", "cuda", "mps"]
    precision: Annotated[
        Literal["auto", "fp32", "bf16", "bf16-true", "16-mixed", "16-true", "64-true"],
        BeforeValidator(lambda name: _PRECISION_BY_ALIAS.get(str(name), name)),
    ]
    # None uses `model.epochs`.
    max_epochs: PositiveInt | None
    # The number of processes that train folds in parallel. `auto` is stored as None.
    workers: Annotated[PositiveInt | None, BeforeValidator(lambda count: None if count == "auto" else count)]
    # Whether each batch has posts of similar length, which reduces padding.
    bucket_batches: bool


class EmbeddingSettings(BaseSettings):
    """The base class of the `embeddings` config section."""

    name: str

    # The keys, of any subclass, whose value may be a file or directory.
    path_keys: ClassVar[tuple[str, ...]] = ("path", "encoder")


class RandomEmbeddingSettings(EmbeddingSettings):
    """Settings of randomly initialized embeddings."""

    # The embedding dimension.
    width: PositiveInt
    # The typical magnitude of a vector component.
    scale: PositiveFiniteFloat


class Word2vecEmbeddingSettings(EmbeddingSettings):
    """Settings of word2vec embeddings that are trained on the task's texts."""

    # The embedding dimension.
    width: PositiveInt
    # The typical magnitude of a vector component.
    scale: PositiveFiniteFloat
    # The number of epochs of word2vec training.
    epochs: PositiveInt


class FileEmbeddingSettings(EmbeddingSettings):
    """Settings of pretrained embeddings that are read from a file."""

    # A word2vec, GloVe, fastText or gensim file, or a gensim-data name.
    path: str
    # The maximum number of words to read from the start of the file. None reads all.
    limit: PositiveInt | None
    # The root mean square that the table is scaled to. None keeps the file's values.
    scale: PositiveFiniteFloat | None = None


class DistilledEmbeddingSettings(EmbeddingSettings):
    """Settings of embeddings that are distilled from a pretrained encoder."""

    # An alias that is resolved by language, a Hugging Face name, or a directory.
    encoder: str
    # The number of the encoder's layers to run. 0 uses its input embeddings.
    layers: NonNegativeInt | Literal["auto", "all"] = "auto"
    # The embedding dimension.
    width: PositiveInt
    # The typical magnitude of a vector component.
    scale: PositiveFiniteFloat
    # The fraction of the dimensions that are trained on the task's texts.
    corpus_share: FractionBelowOne
    # The number of epochs of word2vec training.
    epochs: PositiveInt


_EMBEDDING_SETTINGS_BY_NAME = {
    "random": RandomEmbeddingSettings,
    "word2vec": Word2vecEmbeddingSettings,
    "file": FileEmbeddingSettings,
    "distilled": DistilledEmbeddingSettings,
}


class TrainingSettings(BaseSettings):
    """The model-independent settings of training and validation."""

    seed: Annotated[NonNegativeInt, Field(lt=2**32)]
    # The metric that selects checkpoints and ranks runs.
    metric: Metric
    cv: CvSettings
    trainer: TrainerSettings
    embeddings: SerializeAsAny[EmbeddingSettings]
    optimizer: InstantiateConfig | None = None
    scheduler: InstantiateConfig | None = None
    callbacks: dict[str, InstantiateConfig | None] | None = None

    @field_validator("embeddings", mode="before")
    @classmethod
    def _validate_embeddings_by_name(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        if values.get("name") not in _EMBEDDING_SETTINGS_BY_NAME:
            raise ValueError(f"embeddings.name must be one of {', '.join(_EMBEDDING_SETTINGS_BY_NAME)}")
        return _EMBEDDING_SETTINGS_BY_NAME[values["name"]](**values)
