"""`stancelab estimate`: estimate each label's prevalence, with confidence intervals that allow for model bias."""

import argparse
from typing import Any

from stancelab.commands import options
from stancelab.commands.agree import add_design_option


def add_parser(subparsers: Any) -> argparse.ArgumentParser:
    """Add the command's parser to `subparsers`, and return it."""
    parser: argparse.ArgumentParser = subparsers.add_parser(
        "estimate",
        help="estimate each label's share, with valid 95%% intervals",
        description="Estimate each label's share of the posts, from a model corrected by a random coded sample.",
    )
    parser.add_argument("model", metavar="RUN", help="a run directory, a model directory, or zero-shot")
    parser.add_argument("posts", metavar="POSTS", help="the table of all posts, including the coded ones")
    parser.add_argument(
        "--coded", metavar="FILE", nargs="+", action="extend", required=True, help="a random sample, with labels"
    )
    parser.add_argument(
        "--by",
        metavar="COLUMN[:PERIOD]",
        action="append",
        help="group by a column, or by its day, week, month, quarter or year; may be repeated",
    )
    parser.add_argument(
        "--difference", metavar="GROUP", nargs=2, help="estimate the first group's shares minus the second's"
    )
    parser.add_argument(
        "--margin", help="report how many more coded posts are needed for this margin of error, such as 0.03"
    )
    parser.add_argument(
        "--cluster",
        metavar="COLUMN",
        help="cluster-robust intervals by a column such as the thread, or none (default: the model's group column)",
    )
    weighting_group = parser.add_mutually_exclusive_group()
    weighting_group.add_argument("--weight", metavar="COLUMN", help="weight each post, such as by its likes")
    weighting_group.add_argument(
        "--per", metavar="COLUMN", help="count each value of a column once, such as each author"
    )
    parser.add_argument(
        "--dates", choices=("dmy", "mdy", "ymd"), help="the field order of ambiguous dates like 03/04/25"
    )
    parser.add_argument(
        "--predict-all",
        action="store_true",
        help="predict every post; by default a slow model predicts a random subsample, and the intervals allow for it",
    )
    add_design_option(parser)
    parser.add_argument("-o", "--output", metavar="OUT", help="a table, or an .html page (default: CSV on stdout)")
    parser.add_argument(
        "--overwrite", action="store_true", help="replace an output that was edited, or that estimate didn't write"
    )
    options.add_target_option(parser)
    options.add_label_options(parser)
    options.add_model_options(parser)
    options.add_language_option(parser)
    options.add_file_options(parser, ("text", "target", "label", "id", "coder", "context", "parent"))
    return parser


def run_command(arguments: argparse.Namespace) -> None:
    """Estimate the shares, and print them or write the output."""
    from stancelab.api.study import estimate
    from stancelab.study.output_table import to_output_table
    from stancelab.tables.writer import print_table
    from stancelab.utils.console import log

    rows = estimate(
        arguments.model,
        arguments.posts,
        arguments.coded,
        by=arguments.by,
        difference=arguments.difference,
        margin=arguments.margin,
        cluster=arguments.cluster,
        weight=arguments.weight,
        per=arguments.per,
        predict_all=arguments.predict_all,
        design=arguments.design,
        output=arguments.output,
        language=arguments.language,
        overwrite=arguments.overwrite,
        dates=arguments.dates,
        **options.get_read_keywords(arguments),
        **vars(options.get_load_options(arguments)),
    )
    if arguments.output:
        log.info("Wrote %s", arguments.output)
    else:
        print_table(to_output_table(rows))
