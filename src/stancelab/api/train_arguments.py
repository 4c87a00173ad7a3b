"""Interprets the arguments of `stancelab.train` that have several forms: its data, and its model."""

import os
import re
from collections.abc import Iterable
from typing import Any

from stancelab.datasets.loading import DATASET_NAMES
from stancelab.errors import StanceError
from stancelab.tables.dataframes import is_table
from stancelab.tables.reader import is_path

# A glob pattern, or a name with an extension.
_FILE_NAME_PATTERN = re.compile(r"\S*\*\S*|.*[/\\]\*+|.*\S\.[A-Za-z]\w{1,7}")


def _is_file_name(value: Any) -> bool:
    """Return whether `value` names a file, which may be missing, as opposed to being a text or a label."""
    if not isinstance(value, str):
        return is_path(value)
    return bool(_FILE_NAME_PATTERN.fullmatch(value)) or os.path.exists(os.path.expanduser(value))


def _is_text_or_label_sequence(value: Any) -> bool:
    """Return whether `value` is a sequence of texts or labels, as opposed to a table, a path or a list of paths."""
    if is_path(value) or is_table(value) or not isinstance(value, Iterable):
        return False
    return not all(map(_is_file_name, value))


def reject_sklearn_style_arguments(data: Any, test: Any) -> None:
    """Raise `StanceError` for a call in scikit-learn's style, `train(texts, labels)`."""
    if _is_text_or_label_sequence(data) or _is_text_or_label_sequence(test):
        raise StanceError(
            "stancelab.train takes a table of texts and their labels, and its second argument is a test table. "
            'For (texts, labels), call stancelab.train({"text": texts, "label": labels}, target="NAME"), '
            'or stancelab.sklearn.StanceClassifier(target="NAME").fit(texts, labels).'
        )


def get_dataset_name(data: Any) -> str | None:
    """Return `data` if it names a built-in data set and no file, and otherwise None."""
    if not isinstance(data, str) or os.path.isfile(data):
        return None
    names = [name for name in DATASET_NAMES if name != "custom"]
    if data.lower() in names:
        return data.lower()
    if data.isidentifier() and not os.path.exists(data):
        raise StanceError(f"{data!r} is neither a file nor a built-in data set. Choices: {', '.join(names)}.")
    return None


def replace_net_class_with_name(overrides: dict[str, Any]) -> dict[str, Any]:
    """Return `overrides` with the name of any net that they give as a class, in `model` or in `model.net`."""
    model = overrides["model"]
    has_model_name = model is None or isinstance(model, str)
    if has_model_name and isinstance(overrides.get("model.net", ""), str):
        return overrides

    from stancelab.nets.registry import get_builtin_nets, get_importable_net_name

    if has_model_name:
        return overrides | {"model.net": get_importable_net_name(overrides["model.net"])}
    net_name = get_importable_net_name(model)
    if net_name in get_builtin_nets():
        return overrides | {"model": net_name}
    return {"name": model.__name__, **overrides, "model": "tan", "model.net": net_name}
