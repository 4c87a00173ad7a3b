"""The Python API for annotation studies: `sample`, `agree` and `estimate`, which the same-named commands call."""

import os
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from stancelab.core.labels import LabelReader, LabelSet, LabelsOption
from stancelab.core.posts import Posts
from stancelab.core.predictor import LoadOptions
from stancelab.core.text_repair import repair_text
from stancelab.datasets.codebook import create_label_reader, read_codebook
from stancelab.errors import StanceError, format_list
from stancelab.inference.batch_prediction import (
    PredictionJob,
    concatenate_predictions,
    is_zero_shot,
    open_prediction_job,
)
from stancelab.study import adjudication, output_table, workbooks
from stancelab.study.analysis_options import AnalysisOptions
from stancelab.study.annotation_reader import get_sources_by_name, read_annotations
from stancelab.study.design import Assignment
from stancelab.study.design_file import describe_design
from stancelab.study.estimation import Comparison, EstimationPlan
from stancelab.study.grouping import GroupCollector, create_by_collectors
from stancelab.study.post_index import PostIndex, build_post_index
from stancelab.study.random_sampling import RandomSample, draw_random_sample
from stancelab.study.record_linkage import AnnotationSet
from stancelab.study.uncertainty_sampling import find_coded_row_indices, select_uncertain_posts
from stancelab.tables.columns import Column, Columns
from stancelab.tables.overwrite import prepare_output
from stancelab.tables.read_options import ReadOptions
from stancelab.tables.reader import is_path, open_table
from stancelab.tables.table import FormattedCell, serialize_cell
from stancelab.tables.target_expansion import repeat_rows_for_targets
from stancelab.tables.writer import get_table_writer
from stancelab.utils.console import log
from stancelab.utils.filesystem import expand_user_path

PathLike = str | os.PathLike[str]

# The column roles that apply to coded files, and not to the table of posts.
_ANNOTATION_COLUMN_ROLES = ("label", "coder")
_HTML_SUFFIXES = (".html", ".htm")


def _to_list(value: Any) -> list[Any]:
    """Return the values of an option that takes a string or a path, or several of them."""
    if value is None:
        return []
    return [value] if is_path(value) else list(value)


def _get_post_options(read_options: ReadOptions) -> ReadOptions:
    """Return the options for reading the table of posts."""
    columns = {role: name for role, name in read_options.columns.items() if role not in _ANNOTATION_COLUMN_ROLES}
    return replace(read_options, columns=columns)


def _open_posts_job(
    model: Any,
    posts: Any,
    read_options: ReadOptions,
    load_options: LoadOptions,
    language: str | None,
    scan_rows: bool = True,
) -> AbstractContextManager[PredictionJob]:
    """Load the model, and check the table of posts against it."""
    post_options = _get_post_options(read_options)
    return open_prediction_job(model, posts, post_options, load_options, language=language, scan_rows=scan_rows)


def _create_model_label_reader(model: Any, job: PredictionJob, read_options: ReadOptions) -> LabelReader:
    """Return a `LabelReader` for the model's labels, and check that any labels that the user lists match them."""
    model_labels = job.model.label_set
    mapping = read_options.labels if isinstance(read_options.labels, Mapping) else None
    if not is_zero_shot(model) and (read_options.codebook or (read_options.labels and not mapping)):
        names = create_label_reader(read_options.labels, read_options.codebook).labels.names
        if set(map(LabelReader(model_labels), names)) != set(range(len(model_labels))):
            raise StanceError(
                f"The model's labels are {format_list(model_labels.names)}, "
                f"but labels or codebook lists {format_list(names)}."
            )
    return LabelReader(model_labels, mapping)


def _read_coded_files(
    sources: Any, job: PredictionJob, read_options: ReadOptions, labels: LabelReader, designs: Sequence[PathLike] = ()
) -> AnnotationSet:
    """Read coded files, which inherit the column names of the table of posts where they have them."""
    columns = {role: name for role, name in read_options.columns.items() if role in _ANNOTATION_COLUMN_ROLES}
    coded_options = replace(
        read_options, columns=columns, inherited_columns=job.columns.get_names_by_role(), is_subsequent_file=True
    )
    return read_annotations(sources, coded_options, labels, designs, default_targets=job.columns.expanded_targets)


@dataclass(frozen=True)
class _SelectedPosts:
    """The selected posts, with the extra columns and duplicate counts that their workbooks show."""

    posts: Posts
    shown_cells: list[dict[str, str]]
    duplicate_counts: list[int]

    @classmethod
    def from_row_indices(
        cls, post_index: PostIndex, row_indices: np.ndarray, shown_columns: Sequence[Column]
    ) -> "_SelectedPosts":
        """Read the selected `row_indices` from the table that `post_index` covers."""

        def format_cell(cell: Any) -> str:
            return repair_text(serialize_cell(cell.value if isinstance(cell, FormattedCell) else cell))

        row_cells = post_index.read_cells(row_indices)
        column_by_name = {workbooks.get_shown_column_name(column.name): column for column in shown_columns}
        shown_cells = []
        for cells in row_cells:
            shown_cells.append({name: format_cell(column.get_value(cells)) for name, column in column_by_name.items()})
        if not post_index.has_unique_ids:
            log.info("The posts have no unique IDs, so they are identified by row number.")
        duplicate_counts = (
            post_index.distinct_posts.copy_counts[post_index.distinct_posts.post_indices[row_indices]] - 1
        )
        return cls(post_index.to_posts(row_indices, row_cells), shown_cells, duplicate_counts.tolist())


def _log_random_sample(random_sample: RandomSample, selected_posts: _SelectedPosts, row_count: int) -> None:
    message = f"Drew {len(selected_posts.posts):,} of {row_count:,} posts at random"
    if stratify := random_sample.design.stratify:
        stratum_count = len({record.stratum for record in random_sample.records})
        message += f", evenly from the {stratum_count:,} groups of {stratify!r} as far as their sizes allow"
    if duplicate_count := sum(selected_posts.duplicate_counts):
        message += f". Their labels also count for {duplicate_count:,} exact duplicates and retweets"
    log.info("%s.", message)


def sample(
    posts: Any,
    n: int = 300,
    *,
    coders: int = 1,
    overlap: int | None = None,
    stratify: str | None = None,
    show: str | Sequence[str] | None = None,
    dates: str | None = None,
    model: Any = None,
    coded: Any = None,
    seed: int = 0,
    output: PathLike | None = None,
    labels: LabelsOption = None,
    codebook: Any = None,
    target: str | Sequence[str] | None = None,
    columns: Mapping[str, str] | None = None,
    encoding: str | None = None,
    sheet: str | None = None,
    device: str = "cpu",
    trust: str | Sequence[str] = (),
    url: str | None = None,
    language: str | None = None,
) -> list[dict[str, Any]]:
    """Draw distinct posts for people to code, at random or by a model's uncertainty.

    Args:
        posts: A table, or a file's path.
        n: The number of distinct posts, over all targets.
        coders: The number of people who share the work.
        overlap: The number of posts that all coders get. The default is 100, or `n` if that is smaller.
        stratify: A column, or `COLUMN:PERIOD` for dates. Each of its groups gets the same number of posts.
        show: Extra columns to show to the coders.
        dates: "dmy", "mdy" or "ymd", if `stratify` names ambiguous dates.
        model: A `StanceModel`, a run's directory or "zero-shot". The posts are then those with the smallest
            top-two margin, excluding its training rows. They are for training, and are not a sample for `estimate`.
        coded: With `model`, coded files whose posts are left out.
        seed: The random seed. Different seeds give independent samples.
        output: A directory, which gets a workbook for each coder and design.json.
        labels: The labels to choose from, as a list or as "a,b,c".
        codebook: A YAML file's path, or a dict, that defines the labels, and may list the targets.
        target: The target of rows that name none, or a list of targets, each of which applies to every post.
        columns: Column names by role: "text", "target", "id", and for replies "context" or "parent".
        encoding: The file's text encoding.
        sheet: A workbook's sheet.
        device: "cpu" or "gpu", for `model`.
        trust: The modules of custom networks that may be imported, for `model`.
        url: The server of a language model.
        language: The posts' language, such as "en", which overrides language identification.

    Returns:
        A row for each coder and post, with the workbook's columns, the `coder`'s name and a blank `stance`.

    Raises:
        StanceError: An option is out of range, the table cannot be read, or `output` already holds a sample.

    Example:
        ```python
        stancelab.sample("posts.csv", 300, coders=2, output="coding")
        ```
    """
    read_options = ReadOptions.from_arguments(
        columns=columns, encoding=encoding, sheet=sheet, target=target, labels=labels, codebook=codebook
    )
    assignment = Assignment.from_arguments(n, coders, overlap)
    if seed < 0:
        raise StanceError(f"seed must be 0 or more, got {seed}.")
    if coded is not None and model is None:
        raise StanceError(
            "coded requires model, since a sample that excludes coded posts is not random. "
            "For more random posts, use another --seed."
        )
    if stratify and model is not None:
        raise StanceError(f"stratify={stratify!r} is for a random sample, and cannot be combined with a model.")
    if output is not None:
        workbooks.require_new_directory(expand_user_path(output))

    label_set: LabelSet
    if model is None:
        post_options = _get_post_options(read_options)
        label_set = create_label_reader(read_options.labels, codebook).labels
        with open_table(posts, read_options, "the table of posts") as table:
            post_columns = Columns(table, post_options)
            repeat_rows_for_targets(post_columns, list(label_set.descriptions))
            shown_columns = list(map(post_columns.get_column, _to_list(show)))
            collector = GroupCollector.from_argument(post_columns, stratify, dates) if stratify else None
            post_index = build_post_index(post_columns, [collector] if collector else [])
            log.info("%s", post_columns.describe_roles())
            strata = collector.build_grouping() if collector else None
            random_sample = draw_random_sample(post_index, assignment, seed, strata)
            selected_posts = _SelectedPosts.from_row_indices(post_index, random_sample.row_indices, shown_columns)
        _log_random_sample(random_sample, selected_posts, len(post_index.post_row_indices))
        records = random_sample.records
        design = describe_design(random_sample, selected_posts.posts, int(seed))
    else:
        with _open_posts_job(model, posts, read_options, LoadOptions(device, trust, url), language) as job:
            label_reader = _create_model_label_reader(model, job, read_options)
            label_set = read_codebook(codebook) if codebook else label_reader.labels
            shown_columns = list(map(job.columns.get_column, _to_list(show)))
            post_index = build_post_index(job.columns, match_target=job.model.match_target)
            coded_posts = [] if coded is None else _read_coded_files(coded, job, read_options, label_reader).posts
            excluded_row_indices = [*job.training_row_indices, *find_coded_row_indices(post_index, coded_posts)]
            prediction_chunks = (chunk for _, chunk in job.predict_chunks())
            probabilities = concatenate_predictions(prediction_chunks, len(label_reader.labels)).probabilities
            row_indices = select_uncertain_posts(post_index, probabilities, excluded_row_indices, n, seed)
            selected_posts = _SelectedPosts.from_row_indices(post_index, row_indices, shown_columns)
        formatted_counts = (f"{len(row_indices):,}", f"{len(post_index.post_row_indices):,}")
        log.info(
            "Selected %s of %s posts by uncertainty sampling. They are for training, and not a random sample.",
            *formatted_counts,
        )
        records = None
        design = None

    if len(selected_posts.posts) < n:
        log.warning(
            "There are only %s posts to code, fewer than n=%s, since duplicates are shown once.",
            f"{len(selected_posts.posts):,}",
            n,
        )
    assignment = assignment.resize(len(selected_posts.posts))
    rows_by_coder = workbooks.build_coder_rows(
        selected_posts.posts,
        selected_posts.shown_cells,
        assignment,
        records,
        selected_posts.duplicate_counts,
        post_index.uses_context,
    )
    if output is not None:
        workbooks.write_sample_directory(expand_user_path(output), rows_by_coder, label_set, design)
    output_rows: list[dict[str, Any]] = []
    for coder, coder_rows in rows_by_coder.items():
        output_rows += [{"coder": coder, **row} for row in coder_rows]
    return output_rows


def agree(
    *files: Any,
    design: PathLike | Sequence[PathLike] | None = None,
    output: PathLike | None = None,
    overwrite: bool = False,
    labels: LabelsOption = None,
    codebook: Any = None,
    target: str | Sequence[str] | None = None,
    columns: Mapping[str, str] | None = None,
    encoding: str | None = None,
    sheet: str | None = None,
) -> dict[str, Any]:
    """Measure the agreement between coders, and merge their labels.

    Args:
        files: A table or file for each coder, a dict of them by name, or one table with a `coder` column.
            The output of `predict` counts as one more coder, and never decides a label.
        design: The design.json of the sample, if the files have lost their `record` column.
        output: A file for the merged rows.
        overwrite: Replace `output` even if it was edited.
        labels: The possible labels, or a mapping from cell values to labels. By default they are inferred.
        codebook: A YAML file's path, or a dict, that defines the labels, and may list the targets.
        target: The target of rows that name none, or a list of targets, each of which applies to every post.
        columns: Column names by role: "text", "target", "id", "context", "label" and "coder".
        encoding: The files' text encoding.
        sheet: A workbook's sheet.

    Returns:
        `kappa`, `alpha` and the other keys of `stancelab agree --json`, and under `merged` a row for each post.

    Raises:
        StanceError: A file is damaged or is a copy of another, or no post has labels by two coders.

    Example:
        ```python
        stancelab.agree("coding/coder-1.xlsx", "coding/coder-2.xlsx", output="coded.xlsx")["kappa"]
        ```
    """
    read_options = ReadOptions.from_arguments(
        columns=columns, encoding=encoding, sheet=sheet, target=target, labels=labels, codebook=codebook
    )
    sources = files[0] if len(files) == 1 else list(files)
    output_file = None
    if output is not None:
        get_table_writer(expand_user_path(output))
        output_file = prepare_output(
            expand_user_path(output), "agree", inputs=get_sources_by_name(sources).values(), overwrite=overwrite
        )
    label_reader = create_label_reader(read_options.labels, codebook) if read_options.labels or codebook else None
    annotation_set = read_annotations(sources, read_options, label_reader, _to_list(design), accept_predictions=True)
    statistics = adjudication.summarize_agreement(annotation_set)
    merged_rows = adjudication.build_merged_rows(annotation_set)
    if output_file:
        adjudication.write_merged_file(output_file, merged_rows, annotation_set.labels)
    return {**statistics, "merged": merged_rows}


def estimate(
    model: Any,
    posts: Any,
    coded: Any,
    *,
    by: str | Sequence[str] | None = None,
    difference: Sequence[str] | None = None,
    margin: float | str | None = None,
    cluster: str | None = None,
    weight: str | None = None,
    per: str | None = None,
    dates: str | None = None,
    predict_all: bool = False,
    design: PathLike | Sequence[PathLike] | None = None,
    output: PathLike | None = None,
    overwrite: bool = False,
    labels: LabelsOption = None,
    codebook: Any = None,
    target: str | Sequence[str] | None = None,
    columns: Mapping[str, str] | None = None,
    encoding: str | None = None,
    sheet: str | None = None,
    device: str = "cpu",
    trust: str | Sequence[str] = (),
    url: str | None = None,
    language: str | None = None,
) -> list[dict[str, Any]]:
    """Estimate each label's share of the posts, with a 95% interval that is valid even if the model is biased.

    Args:
        model: A `StanceModel`, a run's directory or "zero-shot".
        posts: A table, or a file's path, that holds the coded posts among the others.
        coded: A random sample of `posts` with labels: one or several tables or files, as `agree` takes them.
        by: Columns to break the shares down by, such as "party" or "date:month".
        difference: Two groups of a `by` column. The rows then hold the first's shares less the second's.
        margin: A half-width such as 0.03. Adds `more_coded`, the number of further coded posts that it needs.
        cluster: A column such as the thread, that defines clusters of correlated posts. The default is the model's
            `data.columns.group`, if `posts` has it. "none" turns that off.
        weight: A column of non-negative weights, such as likes.
        per: A column such as the author, each of whose values counts once. It cannot be combined with `weight`.
        dates: "dmy", "mdy" or "ymd", for ambiguous dates.
        predict_all: Predict every post. By default, an encoder or a language model predicts the coded posts and a
            seeded random subsample of the others, which is sized to widen the intervals by at most 3%.
        design: The design.json of the sample, if `coded` has lost its `record` column.
        output: The path of a table, or of an HTML page.
        overwrite: Replace `output` even if it was edited.
        labels: A mapping from cell values to labels, or for "zero-shot" the possible labels.
        codebook: A YAML file's path, or a dict, that defines the labels, and may list the targets.
        target: The target of rows that name none, or a list of targets, each of which applies to every post.
        columns: Column names by role: "text", "target", "id", "context" and "parent" in `posts`, and "label" and
            "coder" in `coded`.
        encoding: The files' text encoding.
        sheet: A workbook's sheet.
        device: "cpu" or "gpu".
        trust: The modules of custom networks that may be imported.
        url: The server of a language model.
        language: The posts' language, such as "en", which overrides language identification.

    Returns:
        A row for each target, group and label, with the fractions `share`, `low` and `high`, and the counts `posts` and
        `coded`. A group without a coded post has the share None.

    Raises:
        StanceError: An option or a file is invalid, or the coded posts are not a random sample of `posts`.

    Example:
        ```python
        stancelab.estimate("my-run", "posts.csv", "coded.xlsx", by="date:month")
        ```
    """
    read_options = ReadOptions.from_arguments(
        columns=columns, encoding=encoding, sheet=sheet, target=target, labels=labels, codebook=codebook
    )
    half_width = None if margin is None else output_table.parse_margin(margin)
    output_file = None
    is_html_output = output is not None and expand_user_path(output).suffix.lower() in _HTML_SUFFIXES
    if output is not None:
        if not is_html_output:
            get_table_writer(expand_user_path(output))
        inputs = [posts, *get_sources_by_name(coded).values()]
        output_file = prepare_output(expand_user_path(output), "estimate", inputs=inputs, overwrite=overwrite)

    with _open_posts_job(model, posts, read_options, LoadOptions(device, trust, url), language, scan_rows=False) as job:
        by_collectors = create_by_collectors(job.columns, _to_list(by), dates)
        job.columns.find_column("id")
        label_reader = _create_model_label_reader(model, job, read_options)
        annotation_set = _read_coded_files(coded, job, read_options, label_reader, _to_list(design))
        options = AnalysisOptions.from_arguments(job.columns, cluster, weight, per)
        plan = EstimationPlan.from_table(job.model, annotation_set, job.columns, by_collectors, options, dates)
        comparison = None if difference is None else Comparison.from_argument(difference, plan.groupings)
        share_estimate = plan.build_estimate(job.predict_rows, predict_all or not job.model.is_slow)

    if not plan.sample.is_recorded:
        log.info("The coded posts have no sampling record, so they are assumed to be a simple random sample.")
    for note, count in share_estimate.notes.items():
        log.warning("  %s %s", f"{count:,}", note)
    for line in output_table.summarize_estimate(share_estimate, half_width):
        log.info("%s", line)
    if comparison:
        rows = list(output_table.build_difference_rows(share_estimate, comparison))
    else:
        rows = list(output_table.build_share_rows(share_estimate, half_width))
    if not rows:
        raise StanceError(f"No target has posts in both of the groups {format_list(difference or ())}.")
    if output_file and is_html_output:
        # Imported here, since only HTML output needs matplotlib.
        from stancelab.report.shares.page import write_page

        write_page(output_file, share_estimate, comparison, half_width)
    elif output_file:
        output_file.write_table(output_table.to_output_table(rows))
    return rows
