"""Reads the MT-CSD benchmark, whose labels and texts are in separate files."""

from pathlib import Path

import numpy as np

from stancelab.core.labels import LabelReader
from stancelab.core.posts import Posts, build_thread_context, clean_text
from stancelab.datasets.annotations import LabelCellParser
from stancelab.tables.columns import Columns
from stancelab.tables.read_options import ReadOptions
from stancelab.tables.reader import open_table
from stancelab.utils.filesystem import read_json


def _read_texts(path: Path) -> dict[str, str]:
    read_options = ReadOptions(encoding="utf-8")
    with open_table(path, read_options) as table:
        columns = Columns(table, read_options)
        id_column = columns.get_column("id")
        text_column = columns.get_column("text")
        return {id_column.get_value(cells): text_column.get_value(cells) for _, cells in table.iterate_rows()}


def read_conversations(labels_path: Path, texts_path: Path, target: str, label_reader: LabelReader) -> Posts:
    """Return the labelled posts of one target and split, each with its context and with its thread as its group.

    In `labels_path`, each entry's `index` lists the IDs from the root of a thread to the labelled post.
    """
    text_by_id = _read_texts(texts_path)
    entries = read_json(labels_path)
    id_paths = [entry["index"] for entry in entries]
    cell_parser = LabelCellParser(label_reader)

    def build_context(id_path: list[str]) -> str:
        parent_text = clean_text(text_by_id[id_path[-2]]) if len(id_path) > 1 else ""
        root_text = clean_text(text_by_id[id_path[0]]) if len(id_path) > 2 else ""
        return parent_text and build_thread_context(root_text, parent_text)

    return Posts(
        ids=[id_path[-1] for id_path in id_paths],
        targets=[target] * len(entries),
        texts=[text_by_id[id_path[-1]] for id_path in id_paths],
        labels=np.array([cell_parser.require_label(entry["stance"], str(labels_path), ".") for entry in entries], int),
        groups=[f"{target} {id_path[0]}" for id_path in id_paths],
        contexts=list(map(build_context, id_paths)),
    )
