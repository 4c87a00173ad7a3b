"""The fields of a model, which `StanceModel` predicts with and `serialization` saves."""

from dataclasses import dataclass, field
from typing import Any, Self

from stancelab.core.labels import LabelSet
from stancelab.core.predictions import Cascade
from stancelab.core.predictor import BasePredictor
from stancelab.inference.language_routing import RoutedModels
from stancelab.inference.manifest import Provenance
from stancelab.inference.training_rows import TrainingRows
from stancelab.tables.read_options import ColumnHints
from stancelab.text.language_profile import LanguageProfile


@dataclass(eq=False, repr=False, kw_only=True)
class ModelState:
    """The state of a model that is saved and loaded."""

    predictors: list[BasePredictor]
    # The ensemble weight of each predictor.
    weights: list[float]
    # The labels that the model can predict: for most models, those that occur in the training data.
    stances: list[str]
    # The targets that the model accepts, or None if it accepts any.
    targets: list[str] | None
    # The targets that the model was trained on, even if it accepts others too.
    trained_targets: list[str]
    training_rows: TrainingRows
    cascade: Cascade | None = None
    # Maps an alternative name to one of `trained_targets`.
    target_aliases: dict[str, str] = field(default_factory=dict)
    # The cross-validated scores, and the test scores if `stancelab.train` was given a test set.
    metrics: dict[str, Any] = field(default_factory=dict)
    column_hints: ColumnHints = field(default_factory=ColumnHints)
    # The readable languages, by target or under JOINT_MODEL_KEY. Empty if the model reads any language.
    language_profiles: dict[str, LanguageProfile] = field(default_factory=dict)
    provenance: Provenance = field(default_factory=Provenance)
    # Identifies a saved model, for caching its predictions.
    checksum: str | None = None
    # For zero-shot prediction in mixed languages: the models that predict in place of `predictors`. Never saved.
    routed_models: RoutedModels[Self] | None = None

    @property
    def label_set(self) -> LabelSet:
        """Return the labels with their definitions."""
        return self.predictors[0].labels

    @property
    def labels(self) -> tuple[str, ...]:
        """Return the names of all labels, in the order of the probability columns."""
        return self.label_set.names
