"""`stancelab agree`: measure inter-coder agreement, and merge the coders' files."""

import argparse
import json
from typing import Any

from stancelab.commands import options

_MAX_PAIRS_SHOWN = 45
_INTERVAL_HEADER = "95% interval"


def add_design_option(parser: argparse.ArgumentParser) -> None:
    """Add --design, which `estimate` has too."""
    parser.add_argument(
        "--design",
        metavar="FILE",
        action="append",
        help="a sample's design.json, for coded files without the record column; may be repeated",
    )


def add_parser(subparsers: Any) -> argparse.ArgumentParser:
    """Add the command's parser to `subparsers`, and return it."""
    parser: argparse.ArgumentParser = subparsers.add_parser(
        "agree",
        help="measure inter-coder agreement, and merge the coders' files",
        description="Match coders' files by ID or text, measure their agreement, and merge them for adjudication.",
    )
    parser.add_argument("files", metavar="FILE", nargs="+", help="each coder's file, or a model's predictions")
    parser.add_argument("-o", "--output", metavar="FILE", help="the merged file to write, such as merged.xlsx")
    parser.add_argument("--overwrite", action="store_true", help="replace the output file even if it was edited")
    parser.add_argument("--json", action="store_true", help="print the statistics as JSON")
    options.add_target_option(parser)
    add_design_option(parser)
    options.add_label_options(parser)
    options.add_file_options(parser, ("text", "target", "label", "id", "coder", "context"))
    return parser


def _format_coefficient(statistics: dict[str, Any], name: str) -> list[Any]:
    """Return the cells of a coefficient and of its interval."""
    interval = statistics[f"{name}_interval"]
    return [statistics[name], interval and "{:.2f} to {:.2f}".format(*interval)]


def _format_agreement(statistics: dict[str, Any]) -> str | None:
    return None if statistics["agreement"] is None else f"{statistics['agreement']:.0%}"


def _print_agreement(statistics: dict[str, Any]) -> None:
    from stancelab.utils.console import show_table

    pairs = statistics["pairs"]
    kappa_name = "Cohen's kappa, mean of pairs" if len(pairs) > 1 else "Cohen's kappa"
    show_table(
        f"{statistics['shared']:,} posts have several labels, which agree {_format_agreement(statistics)} of the time",
        ["Measure", "Value", _INTERVAL_HEADER],
        [
            [kappa_name, *_format_coefficient(statistics, "kappa")],
            ["Krippendorff's alpha", *_format_coefficient(statistics, "alpha")],
        ],
    )
    label_rows = []
    for label, label_statistics in statistics["by_label"].items():
        alpha_cells = _format_coefficient(label_statistics, "alpha")
        label_rows.append([label, label_statistics["votes"], _format_agreement(label_statistics), *alpha_cells])
    show_table("By label", ["Label", "Used", "Agreement", "Alpha", _INTERVAL_HEADER], label_rows)
    if len(pairs) == 1:
        rows = [[label, *counts] for label, counts in zip(statistics["labels"], pairs[0]["confusion"], strict=True)]
        show_table("Confusion matrix", [" \\ ".join(pairs[0]["coders"]), *statistics["labels"]], rows)
    elif len(pairs) <= _MAX_PAIRS_SHOWN:
        rows = [
            [*pair["coders"], pair["posts"], _format_agreement(pair), *_format_coefficient(pair, "kappa")]
            for pair in pairs
        ]
        show_table(
            "By pair", ["Coder", "Coder", "Posts", "Agreement", "Kappa", _INTERVAL_HEADER], rows, text_column_count=2
        )


def run_command(arguments: argparse.Namespace) -> None:
    """Print the agreement statistics, and write the merged file."""
    from stancelab.api.study import agree
    from stancelab.utils.console import log

    statistics = agree(
        arguments.files,
        design=arguments.design,
        output=arguments.output,
        overwrite=arguments.overwrite,
        **options.get_read_keywords(arguments),
    )
    del statistics["merged"]
    if arguments.json:
        print(json.dumps(statistics, indent=2))
    else:
        _print_agreement(statistics)
    if arguments.output:
        status_summary = ", ".join(f"{name} {count:,}" for name, count in statistics["outcomes"].items() if count)
        log.info("Wrote %s: %s posts (%s)", arguments.output, f"{statistics['posts']:,}", status_summary)
        if statistics["outcomes"]["tie"]:
            log.info("Tied posts are listed first. Adjudicate each by filling in its stance.")
