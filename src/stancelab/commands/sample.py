"""`stancelab sample`: draw posts for annotation, and write a workbook for each coder."""

import argparse
from collections import Counter
from pathlib import Path
from typing import Any

from stancelab.commands import options


def add_parser(subparsers: Any) -> argparse.ArgumentParser:
    """Add the command's parser to `subparsers`, and return it."""
    parser: argparse.ArgumentParser = subparsers.add_parser(
        "sample",
        help="draw posts to code, into a workbook for each coder",
        description="Draw posts to code at random, each duplicate once, and write a workbook for each coder.",
    )
    parser.add_argument("posts", metavar="POSTS", help="a table of posts, or - for standard input")
    parser.add_argument("-n", type=int, default=300, help="the number of distinct posts (default: 300)")
    parser.add_argument(
        "-o", "--output", metavar="DIRECTORY", required=True, help="the output directory for the workbooks"
    )
    parser.add_argument("--coders", type=int, default=1, metavar="N", help="the number of coders (default: 1)")
    parser.add_argument(
        "--overlap", type=int, metavar="N", help="the number of posts that all coders get (default: 100)"
    )
    parser.add_argument(
        "--stratify", metavar="COLUMN[:PERIOD]", help="draw the same number of posts from each group of a column"
    )
    parser.add_argument(
        "--dates", choices=("dmy", "mdy", "ymd"), help="the field order of ambiguous dates like 03/04/25"
    )
    parser.add_argument(
        "--show", metavar="COLUMN", action="append", help="an extra column to show to coders; may be repeated"
    )
    parser.add_argument("--seed", type=int, default=0, help="the random seed (default: 0)")
    options.add_target_option(parser)
    options.add_label_options(parser)
    group = parser.add_argument_group("uncertainty sampling (for training data, not for estimating shares)")
    group.add_argument("--model", metavar="RUN", help="select the most uncertain posts of this run, or of zero-shot")
    group.add_argument(
        "--coded", metavar="FILE", nargs="+", action="extend", help="coded files whose posts are excluded"
    )
    options.add_model_options(parser)
    options.add_language_option(parser)
    options.add_file_options(parser, ("text", "target", "id", "context", "parent"))
    return parser


def run_command(arguments: argparse.Namespace) -> None:
    """Draw the sample, and write its workbooks."""
    from stancelab.api.study import sample
    from stancelab.utils.console import log

    rows = sample(
        arguments.posts,
        arguments.n,
        coders=arguments.coders,
        overlap=arguments.overlap,
        stratify=arguments.stratify,
        show=arguments.show,
        dates=arguments.dates,
        model=arguments.model,
        coded=arguments.coded,
        seed=arguments.seed,
        output=arguments.output,
        language=arguments.language,
        **options.get_read_keywords(arguments),
        **vars(options.get_load_options(arguments)),
    )
    for coder, count in Counter(row["coder"] for row in rows).items():
        log.info("Wrote %s: %s posts", Path(arguments.output, f"{coder}.xlsx"), f"{count:,}")
