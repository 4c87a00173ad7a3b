"""`stancelab predict`: stream a table through a model, and append the predictions."""

import argparse
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

from stancelab.commands import options
from stancelab.errors import StanceError
from stancelab.tables.overwrite import prepare_output
from stancelab.tables.read_options import ReadOptions
from stancelab.tables.table import NumberedRow, serialize_cell
from stancelab.tables.writer import check_output_format, print_table
from stancelab.utils.console import log
from stancelab.utils.filesystem import expand_user_path

_UNUSED_CODEBOOK_MESSAGE = (
    "A trained model uses its saved codebook. --describe is for zero-shot, and so is --codebook, "
    "unless it lists the targets for a model of several targets and a file that names none."
)


def add_parser(subparsers: Any) -> None:
    """Add the command's parser to `subparsers`."""
    parser = subparsers.add_parser("predict", help="predict the label of each post in a file")
    parser.add_argument("run", metavar="RUN", help="a run directory, a model directory, or zero-shot")
    parser.add_argument("file", metavar="FILE", nargs="?", default="-", help="the posts (default: standard input)")
    parser.add_argument(
        "-o", "--output", help=".csv, .tsv, .xlsx, .jsonl or .parquet (default: CSV on standard output)"
    )
    parser.add_argument(
        "--overwrite", action="store_true", help="replace an edited file, or one that predict didn't write"
    )
    options.add_target_option(parser)
    parser.add_argument("--describe", metavar="SENTENCE", help="for zero-shot: a description of --target")
    options.add_label_options(parser)
    parser.add_argument("--confidence", action="store_true", help="add the label's probability")
    parser.add_argument(
        "--explain",
        action="store_true",
        help="add the words for and against the label, and the deciding passage of a long post (slow)",
    )
    options.add_language_option(parser)
    options.add_model_options(parser)
    slurm_group = parser.add_argument_group("Slurm options")
    slurm_group.add_argument(
        "--slurm", metavar="TASKS", type=int, help="split the posts across a job array of TASKS tasks"
    )
    slurm_group.add_argument(
        "--slurm-option",
        metavar="KEY=VALUE",
        action="append",
        default=[],
        help="a submitit parameter, such as slurm_partition=short",
    )
    options.add_file_options(parser, ("text", "target", "id", "context", "parent"))


def run_command(arguments: argparse.Namespace) -> None:
    """Predict the label of each row, and print the table or write it to `--output`."""
    read_options = options.get_read_options(arguments)
    output_file = None
    if arguments.output not in (None, "-"):
        output_path = expand_user_path(arguments.output)
        check_output_format(output_path)
        output_file = prepare_output(output_path, "predict", inputs=[arguments.file], overwrite=arguments.overwrite)
    if arguments.slurm is not None and arguments.slurm < 1:
        raise StanceError(f"--slurm must be at least 1, got {arguments.slurm}.")
    if arguments.slurm and arguments.explain:
        raise StanceError("--explain cannot be combined with --slurm. Remove one of them.")
    slurm_resources = _parse_slurm_options(arguments.slurm_option)
    from stancelab.inference.batch_prediction import is_zero_shot, open_prediction_job
    from stancelab.inference.output_table import PredictionTable
    from stancelab.inference.slurm import predict_on_job_array
    from stancelab.tables.excel_writer import check_excel_limits, count_utf16_units

    def check_excel_cell_lengths(rows: list[NumberedRow]) -> None:
        max_cell_length = max(count_utf16_units(serialize_cell(cell)) for _, cells in rows for cell in cells)
        check_excel_limits(0, 0, max_cell_length)

    labels = read_options.labels
    if isinstance(labels, dict):
        raise StanceError(
            f"--labels must be a list like FAVOR,AGAINST, since predict reads no labels, got the mapping {labels}."
        )
    codebook = _get_codebook(arguments.describe, read_options)
    has_second_codebook = codebook and not is_zero_shot(arguments.run)
    if has_second_codebook and read_options.explicit_targets:
        raise StanceError(_UNUSED_CODEBOOK_MESSAGE)
    is_excel_output = output_file and output_file.path.suffix.lower() == ".xlsx"
    load_options = options.get_load_options(arguments)
    validate_rows = check_excel_cell_lengths if is_excel_output else None
    read_options = replace(read_options, codebook=codebook)
    with open_prediction_job(
        arguments.run, arguments.file, read_options, load_options, validate_rows, arguments.language
    ) as job:
        if has_second_codebook:
            if not job.columns.read_options.explicit_targets:
                raise StanceError(_UNUSED_CODEBOOK_MESSAGE)
            log.info("--codebook gives only the targets' names. The model keeps its own labels and descriptions.")
        if labels:
            job.model.restrict_labels(labels)
        output_builder = PredictionTable(job, arguments.confidence, arguments.explain)
        if is_excel_output:
            check_excel_limits(job.row_count + 1, len(job.columns.table.header) + len(output_builder.added_columns), 0)
        if arguments.slurm or job.model.uses_server:
            # The header depends on whether any post fails, so all posts are predicted before any is written.
            if arguments.slurm:
                predictions = predict_on_job_array(job, arguments.file, arguments.slurm, slurm_resources)
            else:
                predictions = job.predict_all()
            if job.model.uses_server and predictions.failures:
                output_builder.add_error_column()
            chunks = job.iterate_precomputed_chunks(predictions, output_builder.max_chunk_rows)
        else:
            chunks = job.predict_chunks(output_builder.max_chunk_rows)
        if output_file:
            output_file.write_table(output_builder.build_output(chunks))
        else:
            print_table(output_builder.build_output(chunks))
    _log_summary(output_builder.label_counts, len(job.training_row_indices), output_file.path if output_file else None)


def _get_codebook(description: str | None, read_options: ReadOptions) -> Any:
    if not description:
        return read_options.codebook
    if read_options.codebook or not read_options.target:
        raise StanceError(
            "--describe requires one --target, and cannot be combined with --codebook. "
            "In a codebook, describe each target under `targets:`."
        )
    return {"labels": read_options.labels, "targets": {read_options.target: description}}


def _parse_slurm_options(arguments: list[str]) -> dict[str, Any]:
    resources: dict[str, Any] = {}
    for argument in arguments:
        key, _, value = argument.partition("=")
        if key in resources:
            raise StanceError(f"--slurm-option {key} may be given only once, got {resources[key]} and {value}.")
        resources[key] = int(value) if value.isdecimal() else value
    return resources


def _log_summary(label_counts: Counter[str], training_row_count: int, output_path: Path | None) -> None:
    row_count = label_counts.total()
    message = "1 row" if row_count == 1 else f"{row_count:,} rows"
    if empty_row_count := label_counts[""]:
        message += f", {empty_row_count:,} empty"
    if output_path:
        message += f". Wrote {output_path}"
    log.info("%s", message)
    if training_row_count:
        log.info("The model was trained on %s of them, marked under in_training.", f"{training_row_count:,}")
    if row_count > 1:
        log.info("Counting these labels gives biased shares. For shares with intervals, use stancelab estimate.")
