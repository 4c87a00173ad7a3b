"""Whatever happens to the workbooks, `estimate` gives the intact result, a valid one from fewer rows, or a refusal."""

import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import assume, event, given, settings
from hypothesis import strategies as st

import stancelab
from stancelab import StanceError
from tests.helpers import write_rows
from tests.study.study_helpers import draw_coded_sample, drop_columns, make_posts, make_retweets

COLUMNS = ("id", "target", "text", "stance", "notes", "draw", "copies", "record")
# The stances drift with the ID and the row, so that a selection by either gives a wrong share.
POSTS = [
    {**row, "id": f"{index:04}", "text": f"{row['text']} 🚋"}
    for index, row in enumerate(sorted(make_posts(700), key=lambda row: row["truth"]) + make_retweets(150))
]


def choose_column(rows, rng):
    return str(rng.choice(list(rows[0])))


def choose_row_mask(rows, rng):
    """Return a mask of rows: by label, by ID, at random, or the last ones."""
    fraction = rng.choice([0.03, 0.2, 0.5, 0.9])
    is_randomly_selected = rng.random(len(rows)) < fraction
    ids = np.array([str(row.get("id")) for row in rows])
    has_label = np.array([row.get("stance") for row in rows]) == rng.choice(["FAVOR", "AGAINST", "NONE"])
    masks = [
        has_label,
        has_label & is_randomly_selected,
        ids < np.sort(ids)[int(fraction * len(ids))],
        is_randomly_selected,
    ]
    masks.append(np.arange(len(rows)) >= (1 - fraction) * len(rows))
    return masks[rng.integers(len(masks))]


def edit_cells(rows, rng, column, edit_cell):
    is_selected = choose_row_mask(rows, rng) & (column in rows[0])
    return [
        {**row, column: edit_cell(row[column])} if is_row_selected else row
        for row, is_row_selected in zip(rows, is_selected, strict=True)
    ]


def sort_rows(rows, rng):
    column = choose_column(rows, rng)
    return sorted(rows, key=lambda row: str(row[column]))


def sort_one_column(rows, rng):
    """Not the labels: if those are sorted alone and then mostly deleted, the rest cannot be told from real ones."""
    column = str(rng.choice([name for name in rows[0] if name != "stance"] or ["stance"]))
    return [{**row, column: cell} for row, cell in zip(rows, sorted(str(row[column]) for row in rows), strict=True)]


def delete_rows(rows, rng):
    return [row for row, is_row_selected in zip(rows, choose_row_mask(rows, rng), strict=True) if not is_row_selected]


def delete_columns(rows, rng):
    return drop_columns(rows, *rng.choice(COLUMNS, rng.integers(1, 4)))


def repeat_rows(rows, rng):
    return rows + [
        row for row, is_row_selected in zip(rows, choose_row_mask(rows, rng), strict=True) if is_row_selected
    ]


def erase_labels(rows, rng):
    return edit_cells(rows, rng, "stance", lambda cell: str(rng.choice(["", "NA"])))


def edit_texts(rows, rng):
    edits = [str.upper, lambda text: text.replace("🚋", "?"), lambda text: text[:12], lambda text: "see notes"]
    return edit_cells(rows, rng, "text", edits[rng.integers(len(edits))])


def edit_ids(rows, rng):
    return edit_cells(rows, rng, "id", lambda cell: cell.lstrip("0") + ".0")


def edit_records(rows, rng):
    edits = [lambda cell: "", lambda cell: cell[:-1], lambda cell: rows[0]["record"]]
    return edit_cells(rows, rng, "record", edits[rng.integers(len(edits))])


HARMLESS_CORRUPTIONS = (sort_rows, repeat_rows, edit_texts, edit_ids)
HARMFUL_CORRUPTIONS = (sort_one_column, delete_rows, delete_columns, erase_labels, edit_records)


@pytest.fixture(scope="module", params=[None, "side"])
def coded_study(request, tmp_path_factory, constant_model):
    """The directory of a sample, its two coded workbooks, and their result."""
    directory = tmp_path_factory.mktemp("sample")
    rows = draw_coded_sample(POSTS, 300, coders=2, overlap=40, stratify=request.param, output=directory)
    workbooks = [
        drop_columns([row for row in rows if row["coder"] == name], "coder") for name in ("coder-1", "coder-2")
    ]
    return directory, workbooks, stancelab.estimate(constant_model, POSTS, workbooks)


def estimate_after_corruption(model, coded_study, corruptions, seed, file_indices=(0, 1)):
    sample_directory, workbooks, _ = coded_study
    rng = np.random.default_rng(seed)
    workbooks = list(workbooks)
    for corrupt_rows, workbook_indices in corruptions:
        for index in workbook_indices:
            if workbooks[index] and workbooks[index][0]:
                workbooks[index] = corrupt_rows(workbooks[index], rng)
    with tempfile.TemporaryDirectory() as directory:
        shutil.copy(sample_directory / "design.json", directory)
        paths = [Path(directory, f"file-{number}.csv") for number in range(len(file_indices))]
        for path, index in zip(paths, file_indices, strict=True):
            write_rows(path, workbooks[index] or [dict.fromkeys(COLUMNS)])
        return stancelab.estimate(model, POSTS, paths)


def build_corruption_strategy(corruption_functions):
    return st.lists(
        st.tuples(st.sampled_from(corruption_functions), st.sampled_from([(0,), (1,), (0, 1)])), min_size=1, max_size=4
    )


@settings(max_examples=10)
@given(corruptions=build_corruption_strategy(HARMLESS_CORRUPTIONS), seed=st.integers(0, 10**6))
def test_estimate_is_unchanged_by_harmless_corruption(constant_model, coded_study, corruptions, seed):
    assert estimate_after_corruption(constant_model, coded_study, corruptions, seed) == coded_study[2]


@pytest.mark.slow
@given(
    corruptions=build_corruption_strategy(HARMFUL_CORRUPTIONS + HARMLESS_CORRUPTIONS),
    seed=st.integers(0, 10**6),
    file_indices=st.sampled_from([(0, 1), (1, 0), (0,), (1,), (0, 1, 0)]),
)
def test_estimate_is_valid_or_raises_after_any_corruption(constant_model, coded_study, corruptions, seed, file_indices):
    # Once a column is sorted alone and all that could contradict it are deleted, the labels have simply been changed.
    assume(not {sort_one_column, delete_columns} <= {corrupt_rows for corrupt_rows, _ in corruptions})
    intact_rows = coded_study[2]
    try:
        rows = estimate_after_corruption(constant_model, coded_study, corruptions, seed, file_indices)
    except StanceError:
        event("refused")
        return
    event("intact" if rows == intact_rows else "fewer rows")
    assert rows == intact_rows or rows[0]["coded"] < intact_rows[0]["coded"]
    # The intact share is what the missing labels would have given. A 95% interval may narrowly miss it.
    for row, intact_row in zip(rows, intact_rows, strict=True):
        tolerance = (row["high"] - row["low"]) / 8
        assert row["low"] - tolerance <= intact_row["share"] <= row["high"] + tolerance
