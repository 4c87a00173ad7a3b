"""The Python API for training and scoring, on in-memory tables or files."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from stancelab.inference.stance_model import StanceModel

LabelsArgument = str | Sequence[str] | Mapping[Any, str] | None


def train(
    data: Any,
    test: Any = None,
    unlabelled: Any = None,
    *,
    dev: Any = None,
    corrections: Any = None,
    model: str | type | None = None,
    embeddings: str | None = None,
    experiment: str | None = None,
    target: str | Sequence[str] | None = None,
    labels: LabelsArgument = None,
    codebook: Any = None,
    columns: Mapping[str, str] | None = None,
    seed: int = 0,
    settings: Mapping[str, Any] | None = None,
) -> "StanceModel":
    """Train and cross-validate a model. No experiment logger runs, and no run directory is created.

    Each table is a pandas, polars, Arrow or Hugging Face table, a dict of columns, or a file's path.

    Args:
        data: The labelled training table, or the name of a built-in data set, such as "semeval", which brings its own
            test set and metric. It may be None for a model that predicts zero-shot.
        test: A table to score the final model on. It never affects training.
        unlabelled: A table of unlabelled posts, for training embeddings or for distillation.
        dev: A fixed validation table, which replaces cross-validation.
        corrections: A table whose labels replace those of the same posts in `data`.
        model: A choice of the config group `model`, such as "svm" or "frozen". The default is "tan". A subclass of
            `stancelab.nets.WordNet` is trained with the settings of "tan".
        embeddings: A choice of the config group `embeddings`, such as "word2vec". The default is "distilled".
        experiment: A preset of the config group `experiment`, such as "best" or "fast".
        target: The target of rows that name none, or the list of targets of a table with a label column for each.
        labels: The possible labels, as a list or as "a,b,c", or a mapping from cell values to labels.
        codebook: A YAML file's path, or a dict, that defines the labels.
        columns: Column names by role: "text", "target", "label", "id", "group" and "coder".
        seed: The seed of the folds and of training.
        settings: Any other config groups and keys of the command line, such as `{"cv.folds": 3}`.

    Returns:
        The trained model. `model.metrics["cv"]` has the validation scores, and `model.metrics["test"]` the test scores.

    Raises:
        StanceError: A setting is invalid, or a table cannot be read or trained on.

    Example:
        ```python
        model = stancelab.train("posts.csv", model="svm", settings={"cv.folds": 3})
        model.predict(["No commute, and more time with my children"], target="Remote work")
        stancelab.train("semeval", model="svm").metrics["test"]["f_avg"]
        ```
    """
    from stancelab.api.train_arguments import (
        get_dataset_name,
        reject_sklearn_style_arguments,
        replace_net_class_with_name,
    )
    from stancelab.configuration.compose import compose_settings
    from stancelab.datasets.loading import load_corpus
    from stancelab.experiment.pipeline import train_and_evaluate
    from stancelab.tables.read_options import validate_target_list
    from stancelab.tables.table import is_nested

    reject_sklearn_style_arguments(data, test)
    dataset_name = get_dataset_name(data)
    groups = {"data": dataset_name or "custom", "model": model, "embeddings": embeddings, "experiment": experiment}
    overrides = replace_net_class_with_name({**groups, "seed": seed, **(settings or {})})
    data_overrides: dict[str, Any] = {"columns": columns, "labels": labels}
    if is_nested(target):
        data_overrides["targets"] = list(validate_target_list(target, "target"))
    else:
        data_overrides["target"] = target
    run_settings = compose_settings(overrides, data_overrides)
    tables = {
        "train": None if dataset_name else data,
        "dev": dev,
        "test": test,
        "unlabelled": unlabelled,
        "codebook": codebook,
        "corrections": corrections,
    }
    corpus = load_corpus(run_settings.data, tables, run_settings.seed, run_settings.cv)
    result = train_and_evaluate(run_settings, corpus)
    result.model.metrics["test"] = result.metrics.test
    return result.model


def score(
    gold: Any,
    guess: Any,
    *,
    labels: LabelsArgument = None,
    codebook: Any = None,
    columns: Mapping[str, str] | None = None,
    metric: str = "f_avg",
    keep_training_rows: bool = False,
) -> dict[str, Any]:
    """Score predictions against gold labels. Gold rows without a label or a text are skipped.

    Args:
        gold: A table with gold labels, or a file's path.
        guess: The predictions, in the order of the gold rows: a table, a file's path, or a list of labels.
        labels: The possible labels, as a list or as "a,b,c", or a mapping from cell values to labels.
        codebook: A YAML file's path, or a dict, that defines the labels.
        columns: Column names by role: "text", "target", "label", "id" and "coder".
        metric: The metric of the `by_target` scores: "f_avg", "macro_f1", "accuracy" or "mcc".
        keep_training_rows: Also score the rows that `guess` marks as `in_training`.

    Returns:
        The keys of `stancelab score --json`: each metric, pooled and as `METRIC_target_mean`; `by_class`; `by_target`;
        `confusion`, with gold labels as rows, in the order of `labels`; and the row counts `rows`, `skipped` and
        `training_rows`.

    Raises:
        StanceError: An option or a table is invalid, the rows of `gold` and `guess` differ, or no row can be scored.

    Example:
        ```python
        stancelab.score("gold.csv", "predictions.csv")["macro_f1"]
        ```
    """
    from stancelab.evaluation.table_scoring import score_tables
    from stancelab.tables.read_options import ReadOptions

    read_options = ReadOptions.from_arguments(columns=columns, labels=labels, codebook=codebook)
    return score_tables(gold, guess, read_options, metric, keep_training_rows)
