"""A scikit-learn estimator, for `Pipeline`, `cross_val_score` and `GridSearchCV`."""

from collections.abc import Mapping
from numbers import Integral
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, column_or_1d

from stancelab.api.training import LabelsArgument, train
from stancelab.core.labels import UNLABELLED
from stancelab.datasets.annotations import MissingTargetError
from stancelab.datasets.codebook import create_label_reader
from stancelab.errors import StanceError, format_list
from stancelab.tables.dataframes import convert_column_to_list, convert_in_memory_table, is_table
from stancelab.tables.table import get_cell_text

__all__ = ["StanceClassifier"]

# The column that holds `y` in the training table. Its name is unlikely to occur in `X`.
_LABEL_COLUMN = "__y__"
_ARRAY_COLUMN_NAMES = ("text", "target")


def _convert_to_columns(X: Any) -> dict[str, list[Any]]:
    """Return the samples `X` as a dict of columns."""
    if is_table(X):
        table = convert_in_memory_table(X, "X")
        rows = [cells for _, cells in table.iterate_rows()]
        # The only column is the text, whatever its name.
        names = table.header if len(table.header) > 1 else _ARRAY_COLUMN_NAMES[:1]
        return {name: [cells[index] for cells in rows] for index, name in enumerate(names)}
    array = np.array(convert_column_to_list(X), object)
    if array.ndim == 1:
        array = array[:, None]
    is_numeric = array.size > 0 and not any(isinstance(value, str | None) for value in array[:, 0].ravel())
    if array.ndim > 2 or array.shape[1] > len(_ARRAY_COLUMN_NAMES) or is_numeric:
        raise StanceError(
            "X must be raw texts, (text, target) pairs or a table with a text column. "
            "StanceClassifier computes its own features, so no vectorizer may precede it."
        )
    return dict(zip(_ARRAY_COLUMN_NAMES, array.T.tolist(), strict=False))


def _validate_labels(y: Any) -> np.ndarray:
    """Return `y` as a one-dimensional array of class labels, none of which is missing."""
    labels: np.ndarray = column_or_1d(y, warn=True)
    for index, label in enumerate(labels.tolist()):
        if not get_cell_text(label).strip():
            raise StanceError(
                f'y has no label at index {index}. pandas reads "None" as missing, unless given keep_default_na=False.'
            )
    check_classification_targets(labels)
    return labels


def _find_label_indices(classes: np.ndarray, labels: LabelsArgument, codebook: Any) -> list[int]:
    """Return the index of each of `classes` among the model's labels."""
    label_reader = create_label_reader(labels, codebook)
    class_by_label_index: dict[int, str] = {}
    for class_name in map(str, classes):
        label_index = label_reader(class_name)
        if label_index is None or label_index == UNLABELLED:
            raise StanceError(
                f"y has the value {class_name!r}, which is none of the labels {format_list(label_reader.labels.names)}."
            )
        if class_by_label_index.setdefault(label_index, class_name) != class_name:
            raise StanceError(
                f"y has both {class_by_label_index[label_index]!r} and {class_name!r} for the label "
                f"{label_reader.labels.names[label_index]!r}. Use one value for each label."
            )
    return list(class_by_label_index)


class StanceClassifier(ClassifierMixin, BaseEstimator):
    """A scikit-learn classifier of raw texts, for any of stancelab's models.

    `X` is a list, array or column of texts, an array of (text, target) pairs, or a table with a text column and
    optionally a target column. `set_params` also takes any key of `settings`, with `__` for the dot, so a search can
    vary `model__lr`.

    Args:
        model: A choice of the config group `model`, such as "svm" or "frozen", or a `WordNet` subclass. The default is
            "tan".
        target: The target of all texts, if `X` names none.
        embeddings: A choice of the config group `embeddings`, such as "word2vec". The default is "distilled".
        experiment: A preset of the config group `experiment`, such as "best".
        labels: What the values of `y` mean, such as `{1: "FAVOR", 0: "AGAINST"}`. Only a model that starts from
            zero-shot predictions needs this, and only if the values are not names of stances, such as "pro".
        codebook: A YAML file's path, or a dict, that defines the labels.
        columns: For a table, the column names by role, such as `{"text": "body"}`.
        cv: The number of folds of an inner cross-validation, which selects the epoch, calibrates the probabilities and
            weights an ensemble's members. None trains a single fit, unless `settings` has "cv.folds".
        random_state: The seed of training. None or a `RandomState` draws one.
        settings: Any other config groups and keys of the command line, such as `{"model.epochs": 5}`.

    Attributes:
        classes_: The distinct values of `y`, sorted, in the order of the columns of `predict_proba`.
        class_prior_: The fraction of `y` that each of `classes_` has.
        model_: The fitted `StanceModel`, which can be saved and can explain its predictions.

    Example:
        ```python
        cross_val_score(StanceClassifier(model="svm", target="Remote work"), texts, labels)
        ```
    """

    def __init__(
        self,
        model: Any = None,
        *,
        target: str | None = None,
        embeddings: str | None = None,
        experiment: str | None = None,
        labels: LabelsArgument = None,
        codebook: Any = None,
        columns: Mapping[str, str] | None = None,
        cv: int | None = None,
        random_state: Any = 0,
        settings: Mapping[str, Any] | None = None,
    ) -> None:
        self.model = model
        self.target = target
        self.embeddings = embeddings
        self.experiment = experiment
        self.labels = labels
        self.codebook = codebook
        self.columns = columns
        self.cv = cv
        self.random_state = random_state
        self.settings = settings

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.string = True
        tags.input_tags.one_d_array = True
        return tags

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return the constructor's arguments and, if `deep`, each dotted key of `settings`, with `__` for the dot."""
        parameters: dict[str, Any] = super().get_params(deep=False)
        if deep and isinstance(self.settings, Mapping):
            parameters |= {key.replace(".", "__"): value for key, value in self.settings.items() if "." in key}
        return parameters

    def set_params(self, **parameters: Any) -> Self:
        """Set the constructor's arguments. A name such as `model__lr` sets the key "model.lr" of `settings`."""
        super().set_params(**{name: value for name, value in parameters.items() if "__" not in name})
        nested_values = {name.replace("__", "."): value for name, value in parameters.items() if "__" in name}
        if nested_values:
            self.settings = {**(self.settings or {}), **nested_values}
        return self

    def _build_settings(self) -> dict[str, Any]:
        settings = dict(self.settings or {})
        if self.cv is not None:
            if not isinstance(self.cv, Integral):
                raise StanceError(f"cv must be a number of inner folds or None, got {self.cv!r}.")
            settings["cv.folds"] = self.cv
        return {"cv.enabled": "cv.folds" in settings, **settings}

    def _get_seed(self) -> int:
        if isinstance(self.random_state, Integral):
            return int(self.random_state)
        return int(check_random_state(self.random_state).randint(2**31 - 1))

    def fit(self, X: Any, y: Any) -> Self:
        """Train the model.

        Args:
            X: The training posts, of length post_count.
            y: The label of each post, as strings, integers or booleans.

        Returns:
            This classifier.

        Raises:
            StanceError: If a setting is invalid, there is no target, `X` is not text, `X` and `y` differ in length,
                or `y` has fewer than two classes.
        """
        columns = _convert_to_columns(X)
        y = _validate_labels(y)
        post_count = len(next(iter(columns.values())))
        if post_count != len(y):
            raise StanceError(f"X and y must have the same length, got {post_count} posts and {len(y)} labels.")
        classes, class_counts = np.unique(y, return_counts=True)
        if len(classes) < 2:
            raise StanceError(f"y must have at least two classes, got {format_list(classes) or 'none'}.")
        labels = self.labels if self.labels is not None or self.codebook else list(map(str, classes))
        label_indices = _find_label_indices(classes, labels, self.codebook)
        column_names = dict(self.columns or {}) if is_table(X) and len(columns) > 1 else {}
        try:
            self.model_ = train(
                columns | {_LABEL_COLUMN: list(map(str, y))},
                model=self.model,
                embeddings=self.embeddings,
                experiment=self.experiment,
                target=self.target,
                labels=labels,
                codebook=self.codebook,
                columns=column_names | {"label": _LABEL_COLUMN},
                seed=self._get_seed(),
                settings=self._build_settings(),
            )
        except MissingTargetError as error:
            raise StanceError('X has no targets. Pass target="NAME", or give X a target column.') from error
        self.classes_ = classes
        self.class_prior_ = class_counts / len(y)
        self._label_indices = label_indices
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return the probability of each class for each post.

        Args:
            X: The posts, in any form that `fit` accepts.

        Returns:
            An array of shape (post_count, len(classes_)). A post that the model cannot predict, because it is empty or
            in another language, gets `class_prior_`.

        Raises:
            StanceError: If a target is unknown, or the model cannot read most of the posts.
        """
        check_is_fitted(self)
        probabilities = self.model_.predict_proba(_convert_to_columns(X), self.target)[:, self._label_indices]
        probabilities[np.isnan(probabilities[:, 0])] = self.class_prior_
        # A zero-shot model also gives some probability to any label that `y` lacks.
        normalized_probabilities: np.ndarray = probabilities / probabilities.sum(1, keepdims=True)
        return normalized_probabilities

    def predict(self, X: Any) -> np.ndarray:
        """Return the most probable class of each post.

        Args:
            X: The posts, in any form that `fit` accepts.

        Returns:
            An array of shape (post_count,), whose values are spelled and typed as in `y`.

        Raises:
            StanceError: In the same cases as `predict_proba`.
        """
        class_indices = self.predict_proba(X).argmax(1)
        predicted_classes: np.ndarray = self.classes_[class_indices]
        return predicted_classes
