"""`stancelab score`: evaluate a table of predictions with the metrics of the SemEval and NLPCC shared tasks."""

import argparse
import json
from typing import Any

from stancelab.commands import options
from stancelab.utils.console import show_table


def add_parser(subparsers: Any) -> None:
    """Add the command's parser to `subparsers`."""
    parser = subparsers.add_parser("score", help="score predictions against gold labels")
    parser.add_argument("gold", metavar="GOLD", help="a table with gold labels")
    parser.add_argument(
        "guess", metavar="GUESS", help="the predictions: a shared-task submission, or the output of predict"
    )
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument(
        "--metric", default="f_avg", help="the per-target metric: f_avg (default), macro_f1, accuracy or mcc"
    )
    parser.add_argument("--keep-training-rows", action="store_true", help="also score the model's training rows")
    options.add_label_options(parser)
    options.add_file_options(parser, ("text", "target", "label", "id", "coder"))


def run_command(arguments: argparse.Namespace) -> None:
    """Score the predictions against the gold labels, and print tables or JSON."""
    from stancelab.evaluation.metrics import MAX_DISPLAYED_TARGETS, METRIC_TITLES
    from stancelab.evaluation.table_scoring import score_tables

    read_options = options.get_read_options(arguments)
    pooled_scores = score_tables(
        arguments.gold, arguments.guess, read_options, arguments.metric, arguments.keep_training_rows
    )
    if arguments.json:
        print(json.dumps(pooled_scores, indent=2))
        return
    class_rows = [[label, *scores.values()] for label, scores in pooled_scores["by_class"].items()]
    show_table(f"{pooled_scores['rows']:,} rows", ["Label", "Precision", "Recall", "F1"], class_rows)
    confusion_rows = [
        [label, *counts] for label, counts in zip(pooled_scores["labels"], pooled_scores["confusion"], strict=True)
    ]
    show_table("Confusion matrix", ["Gold \\ predicted", *pooled_scores["labels"]], confusion_rows)
    if 1 < len(pooled_scores["by_target"]) <= MAX_DISPLAYED_TARGETS:
        show_table("By target", ["Target", METRIC_TITLES[arguments.metric]], pooled_scores["by_target"].items())
    pooled_row = ["Pooled", *(pooled_scores[name] for name in METRIC_TITLES)]
    target_mean_row = ["Target mean", *(pooled_scores[f"{name}_target_mean"] for name in METRIC_TITLES)]
    show_table("Scores", ["", *METRIC_TITLES.values()], [pooled_row, target_mean_row])
