"""Command-line options that several commands share."""

import argparse
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from stancelab.tables.read_options import ReadOptions

if TYPE_CHECKING:
    from stancelab.core.predictor import LoadOptions


def add_file_options(parser: argparse.ArgumentParser, roles: Sequence[str]) -> None:
    """Add `--encoding`, `--sheet`, and a `--ROLE-column` option for each of `roles`."""
    group = parser.add_argument_group("input file options")
    for role in roles:
        group.add_argument(f"--{role}-column", metavar="NAME", help=f"the column that holds the {role}")
    group.add_argument("--encoding", metavar="NAME", help="the text encoding, such as big5")
    group.add_argument("--sheet", metavar="NAME", help="the sheet of a workbook, or the file in a zip archive")


def get_read_keywords(arguments: argparse.Namespace) -> dict[str, Any]:
    """Return the label and file options as the keywords of `ReadOptions.from_arguments` and the Python functions."""
    values = vars(arguments)
    columns = {key.removesuffix("_column"): name for key, name in values.items() if key.endswith("_column") and name}
    keywords = {key: values.get(key) for key in ("labels", "codebook", "target", "encoding", "sheet")}
    if isinstance(keywords["target"], list) and len(keywords["target"]) == 1:
        (keywords["target"],) = keywords["target"]
    return {"columns": columns, **keywords}


def get_read_options(arguments: argparse.Namespace) -> ReadOptions:
    """Return the validated label and file options."""
    return ReadOptions.from_arguments(**get_read_keywords(arguments))


def add_target_option(parser: argparse.ArgumentParser) -> None:
    """Add `--target`, which may be repeated."""
    parser.add_argument(
        "--target",
        metavar="NAME",
        action="append",
        help="the target of rows that name none; repeat it for a row for each post and target",
    )


def add_model_options(parser: argparse.ArgumentParser) -> None:
    """Add `--device`, `--trust` and `--url`."""
    group = parser.add_argument_group("model options")
    group.add_argument(
        "--device", choices=("cpu", "gpu"), default="cpu", help="gpu is CUDA or Apple MPS (default: cpu)"
    )
    group.add_argument(
        "--trust", metavar="MODULE", action="append", default=[], help="allow importing this module of a custom network"
    )
    group.add_argument("--url", help="the URL of the LLM server that posts are sent to")


def add_language_option(parser: argparse.ArgumentParser) -> None:
    """Add `--language`, which overrides language identification."""
    parser.add_argument(
        "--language", metavar="CODE", help="the posts' language, like en or other (default: identified)"
    )


def get_load_options(arguments: argparse.Namespace) -> "LoadOptions":
    """Return the values of the options that `add_model_options` adds."""
    from stancelab.core.predictor import LoadOptions

    return LoadOptions(arguments.device, arguments.trust, arguments.url)


def add_label_options(parser: argparse.ArgumentParser) -> None:
    """Add `--labels` and `--codebook`."""
    parser.add_argument("--labels", help="the possible labels, like a,b,c; or a mapping, like 1:FAVOR,-1:AGAINST")
    parser.add_argument(
        "--codebook", metavar="FILE", help="a YAML file that defines each label, and may list the targets"
    )
