"""Synthetic posts, whose `truth` column is the true label and whose `side` is a region, and simulated coders."""

import datetime
from functools import cache

import numpy as np
import openpyxl

import stancelab
from tests.helpers import REPOSITORY_ROOT

TUTORIAL_DIRECTORY = REPOSITORY_ROOT / "src" / "stancelab" / "data" / "tutorial"
CUE_WORD_BY_STANCE = {"FAVOR": "love", "AGAINST": "hate", "NONE": "saw"}
VIRAL_TEXT = "hate how the whole town was dug up for a tram line that nobody asked for"


@cache
def _generate_posts(post_count, seed):
    rng = np.random.default_rng(seed)
    rows = []
    for index in range(post_count):
        region = ["north", "south"][index % 2]
        stance = str(rng.choice(list(CUE_WORD_BY_STANCE), p=[0.6, 0.2, 0.2] if region == "north" else [0.2, 0.6, 0.2]))
        cue_word = CUE_WORD_BY_STANCE[stance] if rng.random() < 0.9 else "hmm"
        words = map("".join, rng.choice(list("bcdfgklmnprstaeiou"), (4, 5)))
        day = datetime.date(2024, 1, 1) + datetime.timedelta(index % 90)
        text = " ".join([cue_word, *words])
        rows.append({"id": f"p{index}", "date": day, "side": region, "target": "Trams", "text": text, "truth": stance})
    return rows


def make_posts(post_count=1200, seed=0, **overrides):
    """Return posts of which 90% have a cue word for their label. North is mostly FAVOR, and south AGAINST."""
    return [{**row, **overrides} for row in _generate_posts(post_count, seed)]


def make_retweets(post_count, **overrides):
    row = {**make_posts(1)[0], "truth": "AGAINST", **overrides}
    return [{**row, "id": f"v{index}", "text": f"RT @u{index}: {VIRAL_TEXT}"} for index in range(post_count)]


def to_coded_rows(posts):
    """Return the rows of a coded file without a design."""
    return [{"id": row["id"], "target": row["target"], "text": row["text"], "stance": row["truth"]} for row in posts]


def choose_random_posts(posts, post_count, seed=0):
    return [posts[index] for index in np.random.default_rng(seed).permutation(len(posts))[:post_count]]


def fill_labels(drawn_rows, posts):
    truth_by_id = {row["id"]: row["truth"] for row in posts}
    return [{**row, "stance": truth_by_id[row["id"]]} for row in drawn_rows]


def draw_coded_sample(posts, sample_size, **options):
    return fill_labels(stancelab.sample(posts, sample_size, **options), posts)


def drop_columns(rows, *names):
    return [{name: cell for name, cell in row.items() if name not in names} for row in rows]


def get_true_share(posts, stance="FAVOR", weights=None):
    return np.average([row["truth"] == stance for row in posts], weights=weights)


def assert_intervals_cover(result_rows, posts, weights=None):
    for row in result_rows:
        assert row["low"] <= get_true_share(posts, row["stance"], weights) <= row["high"], row


def get_interval_width(row):
    return row["high"] - row["low"]


def _get_sheet_rows(workbook):
    header, *rows = workbook.worksheets[0].values
    return [dict(zip(header, row, strict=True)) for row in rows]


def read_sheet(path):
    return _get_sheet_rows(openpyxl.load_workbook(path))


def fill_workbook(path, get_label, sort=False):
    workbook = openpyxl.load_workbook(path)
    rows = _get_sheet_rows(workbook)
    for row_number, row in enumerate(sorted(rows, key=lambda row: row["text"]) if sort else rows, 2):
        for column_number, cell in enumerate({**row, "stance": get_label(row)}.values(), 1):
            workbook.worksheets[0].cell(row_number, column_number).value = cell
    workbook.save(path)


def train_svm(rows, **options):
    return stancelab.train(rows, model="svm", settings={"trainer.workers": 1}, **options)
