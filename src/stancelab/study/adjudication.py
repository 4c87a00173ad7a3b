"""Coders' labels side by side: their agreement, and the merged file in which disagreements are decided."""

from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np

from stancelab.core.labels import UNLABELLED, LabelSet
from stancelab.errors import StanceError, format_list
from stancelab.study.agreement import measure_agreement
from stancelab.study.design import ALL_CODERS, RECORD_SEPARATOR, format_record
from stancelab.study.legacy_records import format_legacy_record
from stancelab.study.record_linkage import AnnotatedPost, AnnotationSet
from stancelab.study.workbooks import ANNOTATION_PREFIX, PREDICTION_PREFIX, Row, write_workbook
from stancelab.tables.overwrite import OutputFile
from stancelab.tables.read_options import CONTEXT_COLUMN
from stancelab.tables.writer import OutputTable

# The values of the `agreement` column, in the order in which they need attention.
AGREEMENT_STATUSES = ("tie", "majority", "model differs", "decided", "agreed", "one coder", "not coded")


def get_agreement_status(post: AnnotatedPost) -> str:
    """Return the one of AGREEMENT_STATUSES that describes the post's labels."""
    if post.adjudicated_label != UNLABELLED:
        return "decided"
    if len(set(post.annotations.values())) > 1:
        return "tie" if post.label == UNLABELLED else "majority"
    if not post.annotations:
        return "not coded"
    if set(post.predictions.values()) - {post.label}:
        return "model differs"
    return "agreed" if len(post.annotations) > 1 else "one coder"


def summarize_agreement(annotation_set: AnnotationSet, include_models: bool = True) -> dict[str, Any]:
    """Return the figures of `agree --json`.

    Raises:
        StanceError: No post has labels by two coders.
    """
    coders = annotation_set.coders + (annotation_set.models if include_models else [])
    if len(coders) < 2:
        raise StanceError(f"Agreement needs two coders' labels. Found labels by {format_list(coders) or 'nobody'}.")
    index_by_coder = {coder: index for index, coder in enumerate(coders)}
    annotations = np.full((len(annotation_set.posts), len(coders)), UNLABELLED, np.int16)
    for post_index, post in enumerate(annotation_set.posts):
        label_index_by_coder = post.annotations | post.predictions if include_models else post.annotations
        for coder, label_index in label_index_by_coder.items():
            annotations[post_index, index_by_coder[coder]] = label_index
    is_coded = annotations != UNLABELLED
    if not np.any(is_coded.sum(1) > 1):
        raise StanceError(
            "No post has labels by two coders, so there is no agreement to measure. Posts are matched by their text "
            "or ID, and their target. To use these files all the same, give them all to train or to estimate."
        )
    status_counts = Counter(map(get_agreement_status, annotation_set.posts))
    return {
        **measure_agreement(annotations, coders, annotation_set.labels.names),
        "labels": list(annotation_set.labels.names),
        "coders": dict(zip(coders, is_coded.sum(0).tolist(), strict=True)),
        "posts": len(annotation_set.posts),
        "outcomes": {status: status_counts[status] for status in AGREEMENT_STATUSES},
    }


def _format_records(post: AnnotatedPost) -> str:
    texts = [format_record(replace(record, coder_number=ALL_CODERS)) for record in post.records]
    return RECORD_SEPARATOR.join([*texts, *map(format_legacy_record, post.legacy_records)])


def build_merged_rows(annotation_set: AnnotationSet) -> list[Row]:
    """Return a row for each post, with the disagreements first. A tie's stance is blank."""
    # UNLABELLED is -1, and so indexes the last name.
    label_names = [*annotation_set.labels.names, ""]
    coders = annotation_set.coders
    models = annotation_set.models
    shown_columns = list(dict.fromkeys(name for post in annotation_set.posts for name in post.shown_cells))

    def build_row(post: AnnotatedPost) -> Row:
        return {
            "id": post.id,
            "target": post.target,
            CONTEXT_COLUMN: post.context or "",
            "text": post.text,
            **{name: post.shown_cells.get(name, "") for name in shown_columns},
            "stance": label_names[post.label],
            "agreement": get_agreement_status(post),
            **{ANNOTATION_PREFIX + coder: label_names[post.annotations.get(coder, UNLABELLED)] for coder in coders},
            **{PREDICTION_PREFIX + model: label_names[post.predictions.get(model, UNLABELLED)] for model in models},
            "notes": " | ".join(post.notes),
            "draw": post.sampling_method,
            "copies": post.duplicate_count,
            "record": _format_records(post),
        }

    rows = sorted(map(build_row, annotation_set.posts), key=lambda row: AGREEMENT_STATUSES.index(row["agreement"]))
    empty_columns = {name for name in ("id", "target", "text", "draw", "record") if not any(row[name] for row in rows)}
    if all(post.context is None for post in annotation_set.posts):
        empty_columns.add(CONTEXT_COLUMN)
    if "draw" in empty_columns:
        empty_columns.add("copies")
    return [{name: cell for name, cell in row.items() if name not in empty_columns} for row in rows]


def write_merged_file(output_file: OutputFile, rows: list[Row], labels: LabelSet) -> None:
    """Write a workbook with a drop-down of `labels`, or a plain table for any other suffix."""
    if output_file.path.suffix.lower() == ".xlsx":
        with output_file.replace_atomically() as temporary_path:
            write_workbook(temporary_path, rows, labels)
    else:
        header = list(rows[0])
        text_index = header.index("text") if "text" in header else None
        output_file.write_table(
            OutputTable(header, [list(row.values()) for row in rows], text_index, numeric_columns=["copies"])
        )
