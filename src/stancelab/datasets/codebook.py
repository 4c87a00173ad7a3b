"""Reads a codebook: the labels with their definitions, and optionally a description of each target."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from stancelab.core.labels import STANCES, LabelReader, LabelSet, normalize_labels_option
from stancelab.errors import StanceError, format_list, get_first_line
from stancelab.tables.encoding import detect_encoding, read_lines
from stancelab.tables.read_options import ReadOptions
from stancelab.tables.reader import is_path
from stancelab.utils.filesystem import expand_user_path

_FORMAT_ADVICE = "Write a line `NAME: definition` for each label, alone or indented under `labels:`."


def _load_yaml(path: Path) -> Any:
    import yaml  # Most commands have no codebook.

    if not path.is_file():
        raise StanceError(f"The codebook {path} does not exist.")
    text = "".join(read_lines(path, detect_encoding(path, str(path), ReadOptions()), str(path)))
    try:
        # BaseLoader parses every scalar as a string, including labels such as yes, no and null.
        return yaml.load(text, yaml.BaseLoader)
    except yaml.YAMLError as error:
        location = f"{path}, line {error.problem_mark.line + 1}" if hasattr(error, "problem_mark") else str(path)
        raise StanceError(
            f"{location}: {get_first_line(error)}. {_FORMAT_ADVICE} Quote a definition that contains a colon."
        ) from error


def _parse_section(section: Any, source: str) -> dict[str, str]:
    """Return a list of names, or a mapping from names to texts, as a mapping with single spaces in every string."""
    if isinstance(section, list) and all(isinstance(name, str) for name in section):
        section = dict.fromkeys(section, "")
    if not isinstance(section, Mapping) or not all(isinstance(text, str) for text in section.values()):
        raise StanceError(f"{source} is not a valid codebook. {_FORMAT_ADVICE}")
    return {" ".join(str(name).split()): " ".join(text.split()) for name, text in section.items()}


def read_codebook(codebook: Any) -> LabelSet:
    """Return the label set of `codebook`: the path of a YAML or JSON file, or its content as a dict."""
    source = str(codebook) if is_path(codebook) else "The codebook"
    content = _load_yaml(expand_user_path(codebook)) if is_path(codebook) else codebook
    has_sections = isinstance(content, Mapping) and content and content.keys() <= {"labels", "targets"}
    if not has_sections:
        content = {"labels": content}
    definitions = _parse_section(content.get("labels") or list(STANCES.names), source)
    non_empty_definitions = {name: definition for name, definition in definitions.items() if definition}
    target_descriptions = _parse_section(content.get("targets", {}), source)
    return LabelSet(tuple(definitions), non_empty_definitions, target_descriptions)


def create_label_reader(labels: Any, codebook: Any = None) -> LabelReader:
    """Return the parser of label cells for the `labels` and `codebook` options.

    If `labels` is a mapping, its values are labels of `codebook`, or the default stances without a codebook.
    """
    labels = normalize_labels_option(labels)
    label_set = read_codebook(codebook) if codebook else STANCES
    if labels is None or isinstance(labels, Mapping):
        return LabelReader(label_set, labels)
    if codebook and set(labels) != set(label_set.names):
        raise StanceError(
            f"labels ({format_list(labels)}) differs from the codebook's labels ({format_list(label_set.names)}). "
            "Give only one of the two."
        )
    return LabelReader(label_set if codebook else LabelSet.from_names(labels))
