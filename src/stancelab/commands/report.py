"""`stancelab report`: write one HTML report on any number of runs."""

import argparse
from typing import Any

from stancelab.report.api import report


def add_parser(subparsers: Any) -> None:
    """Add the command's parser to `subparsers`."""
    parser = subparsers.add_parser("report", help="write an HTML report on runs and sweeps")
    parser.add_argument(
        "directories", metavar="DIR", nargs="+", help="a run directory, or a directory that contains runs"
    )
    parser.add_argument(
        "-o", "--output", metavar="PAGE", default="report.html", help="the HTML file to write (default: report.html)"
    )
    parser.add_argument(
        "--overwrite", action="store_true", help="replace edited files, or ones that report didn't write"
    )
    parser.add_argument(
        "--trust",
        metavar="MODULE",
        action="append",
        default=[],
        help="allow importing this module of a custom network, for attention heat maps",
    )


def run_command(arguments: argparse.Namespace) -> None:
    """Find the runs, and write the report with its tables and charts."""
    report(arguments.directories, arguments.output, overwrite=arguments.overwrite, trust=arguments.trust)
