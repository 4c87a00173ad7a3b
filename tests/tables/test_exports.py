"""Other tools' exports give each post's full text and its valid labels, or an error."""

import datetime
import json
from pathlib import Path

import datasets
import pandas as pd
import pyarrow.parquet
import pyreadstat
import pytest

from stancelab import StanceError
from stancelab.datasets.loading import load_corpus
from stancelab.datasets.settings import DataSettings
from stancelab.tables.columns import Columns
from stancelab.tables.excel_writer import MAX_CELL_CHARACTERS, truncate_cell
from stancelab.tables.read_options import ReadOptions
from stancelab.tables.reader import open_table
from tests.helpers import read_rows, write_rows

FULL_TEXT = "I have followed this saga since last autumn & kept quiet, but now I say: rip the lanes out"
TRUNCATED_TEXT = FULL_TEXT[:50].replace("&", "&amp;")
LONG_TEXT = "A long post about the lanes. " * 12
TEXT_FRAGMENTS = ["Bike ", {"type": "bold", "text": "lanes"}, " are great"]


def write_json_lines(path, records):
    Path(path).write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def read_texts(source, **columns):
    read_options = ReadOptions.from_arguments(columns=columns)
    with open_table(source, read_options) as table:
        column = Columns(table, read_options).require_column("text")
        return [column.get_value(cells) for _, cells in table.iterate_rows()]


def load_training_labels(source, **settings):
    corpus = load_corpus(DataSettings(target="Lanes", **settings), {"train": source})
    return {
        text: corpus.labels.names[label] for text, label in zip(corpus.train.texts, corpus.train.labels, strict=True)
    }


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"text": f"RT @ann: {TRUNCATED_TEXT}…", "retweeted_status": {"full_text": FULL_TEXT}}, FULL_TEXT),
        ({"text": f"{TRUNCATED_TEXT}… https://t.example/a", "extended_tweet": {"full_text": FULL_TEXT}}, FULL_TEXT),
        (
            {
                "text": f"RT @ann: {TRUNCATED_TEXT}…",
                "referenced_tweets": [{"text": f"{TRUNCATED_TEXT}…"}, {"text": FULL_TEXT}],
            },
            FULL_TEXT,
        ),
        ({"text": f"{TRUNCATED_TEXT}... See more", "retweet_text": FULL_TEXT}, FULL_TEXT),
        ({"text": f"@bo {LONG_TEXT[:270]} https://t.example/a", "note_tweet": {"text": LONG_TEXT}}, LONG_TEXT),
        ({"text": "", "reblog": {"text": FULL_TEXT}}, FULL_TEXT),
        ({"text": None, "copy_history": [{"text": FULL_TEXT}]}, FULL_TEXT),
        ({"text": "", "reblog.text": FULL_TEXT}, FULL_TEXT),
        ({"text": f"RT @ann: {TRUNCATED_TEXT}<U+2026>", "retweet_text": FULL_TEXT}, FULL_TEXT),
        ({"text": f"RT @ann: {TRUNCATED_TEXT}â€¦", "retweet_text": FULL_TEXT}, FULL_TEXT),
        ({"text": f"<p>{TRUNCATED_TEXT} [&hellip;]</p>", "full": FULL_TEXT}, FULL_TEXT),
        ({"text": f'{TRUNCATED_TEXT}...<a href="/1">全文</a>', "longText": {"content": FULL_TEXT}}, FULL_TEXT),
        ({"text": LONG_TEXT[:140], "extended_tweet": {"full_text": LONG_TEXT}}, LONG_TEXT),
        ({"text": "", "reblog": repr({"text": FULL_TEXT})}, FULL_TEXT),
        ({"text": repr(TEXT_FRAGMENTS)}, "Bike lanes are great"),
        ({"text": TEXT_FRAGMENTS}, "Bike lanes are great"),
        ({"text": json.dumps(TEXT_FRAGMENTS)}, "Bike lanes are great"),
    ],
)
def test_text_column_gives_the_full_text(record, expected):
    # The record comes after the rows from which nested fields are discovered.
    path = write_json_lines("posts.jsonl", [{"text": "first"}] * 250 + [record])
    assert read_texts(path)[-1] == expected


@pytest.mark.parametrize(
    "record",
    [
        {"text": "Well...", "parent": "Well, the lanes are fine"},
        {
            "text": f"{TRUNCATED_TEXT}...",
            "quoted_status": {"text": "Quite another post, which is longer than the stub. " * 2},
        },
        {"text": f"{TRUNCATED_TEXT}...", "with_replies": f"{TRUNCATED_TEXT}... I disagree with all of that"},
        {"text": FULL_TEXT[:50], "with_replies": FULL_TEXT},
        {"text": "", "quoted_status": {"text": FULL_TEXT}},
        {"text": "[sic] it stays"},
        {"text": "['tis the season] for lanes"},
    ],
)
def test_text_column_ignores_other_posts_in_the_record(record):
    assert read_texts(write_json_lines("posts.jsonl", [record, record])) == [record["text"]] * 2


@pytest.fixture
def retweet_and_original_rows(run_predict):
    records = [{"text": f"RT @ann: {TRUNCATED_TEXT}…", "retweeted_status": {"text": FULL_TEXT}}, {"text": FULL_TEXT}]
    return run_predict(write_json_lines("in.jsonl", records), "--target", "Remote work").parse_rows()


def test_predict_labels_the_full_text_of_a_truncated_post(retweet_and_original_rows):
    retweet_row, original_row = retweet_and_original_rows
    assert retweet_row["p_favor"] == original_row["p_favor"]


def test_predict_keeps_the_truncated_cell_in_its_output(retweet_and_original_rows):
    retweet_row, _ = retweet_and_original_rows
    assert retweet_row["text"] == f"RT @ann: {TRUNCATED_TEXT}…"


def test_retweet_in_an_api_page_is_read_from_its_includes():
    posts = [
        {"text": f"RT @ann: {TRUNCATED_TEXT}…", "referenced_tweets": [{"type": "retweeted", "id": "7"}]},
        {"text": "I disagree", "referenced_tweets": [{"type": "replied_to", "id": "7"}]},
    ]
    page = {"data": posts, "includes": {"tweets": [{"id": "7", "text": FULL_TEXT}]}}
    assert read_texts(write_json_lines("pages.jsonl", [page])) == [FULL_TEXT, "I disagree"]


def test_x_archive_is_read_as_json():
    records = [{"tweet": {"id": str(index), "full_text": text}} for index, text in enumerate(["one", "two"])]
    Path("tweets.js").write_text(f"window.YTD.tweets.part0 = {json.dumps(records, indent=2)};")
    assert read_texts("tweets.js") == ["one", "two"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("page.html", "Saved posts\n<p>hello</p>\n"),
        ("page.txt", "<!DOCTYPE html>\n<html>\n<p>hello</p>\n"),
        ("page.csv", "<html><body><table><tr><td>text</td></tr></table></body></html>\n"),
        ("feed.txt", "<posts>\n<post>one</post>\n<post>two</post>\n</posts>\n"),
        ("letter.txt", "{\\rtf1\\ansi\nhello\\par\n}\n"),
        ("script.txt", "function load(id) {\n  send(id);\n}\n"),
        ("app.js", "'use strict'\nconst [id, text, label] = row\n"),
        ("settings", "data:\n  labels: null  # or a list\n  shots: 30\n"),
        ("style", "p { color: red; }\na { margin: 0 }\nh1 { display: none }\n"),
        ("analysis", "import pandas as pd\nposts = pd.read_csv('a.csv')\nprint(posts)\n"),
        ("jsonp.txt", 'callback([{"text": "one"}, {"text": "two"}]);'),
        ("list.txt", "[{'text': 'one'}, {'text': 'two'}]"),
        ("subtitles.txt", "1\n00:00:01,000 --> 00:00:02,500\nhello there\n"),
        ("records.txt", "{'text': 'one'}\n{'text': 'two'}\n{'text': 'three'}\n"),
    ],
)
def test_markup_or_code_is_rejected(name, content):
    Path(name).write_text(content)
    with pytest.raises(StanceError, match="is markup or code"):
        read_texts(name)


def test_plain_posts_that_resemble_code_are_read():
    lines = ["<p>Bikes are great</p>", "bikes = freedom", "import taxes are theft", "Great (not);", "不要[怒]", ":)"]
    Path("posts.txt").write_text("\n".join(lines), encoding="utf-8")
    assert read_texts("posts.txt") == lines


@pytest.mark.parametrize(
    "content",
    [
        '"Text"\t"Stance"\n"1"\t"a \\"big\\" yes"\t"FAVOR"\n"2"\t"no, never"\t"AGAINST"\n',
        '"Text","Stance"\n"1","a ""big"" yes","FAVOR"\n"2.1","no, never","AGAINST"\n',
        '"Text" "Stance"\n"1" "a \\"big\\" yes" "FAVOR"\n"2" "no, never" "AGAINST"\n',
        '"Text" "Stance"\n"a \\"big\\" yes" "FAVOR"\n"no, never" "AGAINST"\n',
        'A title\nText\tStance\t\n1\ta "big" yes\tFAVOR\t\n2\tno, never\tAGAINST\t\n',
        'Text\tStance\n1\ta "big" yes\tFAVOR\n2\tno, never\tAGAINST\n',
    ],
)
def test_r_write_table_is_read(content):
    Path("posts.txt").write_text(content)
    assert load_training_labels("posts.txt") == {'a "big" yes': "FAVOR", "no, never": "AGAINST"}


def test_extra_cell_after_an_id_column_is_not_parsed_as_row_names():
    Path("posts.tsv").write_text("ID\tText\n1\tno way\tnote\n2\tyes please\tnote\n")
    with pytest.raises(StanceError, match="3 cells, but the header has 2"):
        read_texts("posts.tsv")


@pytest.fixture
def class_label_file():
    features = {"text": datasets.Value("string"), "label": datasets.ClassLabel(names=["none", "against", "favor"])}
    columns = {"text": ["yes", "no", "unlabelled"], "label": [2, 1, -1]}
    datasets.Dataset.from_dict(columns, datasets.Features(features)).to_parquet("posts.parquet")
    return "posts.parquet"


@pytest.mark.parametrize("open_source", [str, pyarrow.parquet.read_table])
def test_class_names_in_arrow_metadata_are_the_labels(class_label_file, open_source):
    assert load_training_labels(open_source(class_label_file)) == {"yes": "FAVOR", "no": "AGAINST"}


def test_numeric_mapping_overrides_class_names(class_label_file):
    labels = "2:NONE,1:FAVOR,-1:UNKNOWN"
    assert load_training_labels(class_label_file, labels=labels) == {"yes": "NONE", "no": "FAVOR"}


def test_predict_keeps_class_indices(run_predict, class_label_file):
    run_predict(class_label_file, "--target", "Remote work", "-o", "out.parquet")
    assert pyarrow.parquet.read_table("out.parquet")["label"].to_pylist() == [2, 1, -1]


@pytest.mark.parametrize(
    ("accepted_fields", "rejected_fields"),
    [
        ({"answer": "accept"}, {"answer": "reject"}),
        ({"answer": "accept"}, {"answer": "ignore"}),
        ({"AssignmentStatus": "Approved"}, {"AssignmentStatus": "Rejected"}),
        ({"label_status": ""}, {"label_status": "Withdrawn"}),
        ({"annotation.status": "done"}, {"annotation.status": "rejected"}),
        ({"response_status": "submitted"}, {"response_status": "discarded"}),
        ({"label_rejected": 0}, {"label_rejected": 1}),
        ({"withdrawn": False, "coder": "ann"}, {"withdrawn": True, "coder": "ann"}),
        ({"was_cancelled": False}, {"was_cancelled": True}),
        ({"status": "done", "coder": "ann"}, {"status": "discarded", "coder": "ann"}),
    ],
)
def test_rejected_label_is_not_trained_on(accepted_fields, rejected_fields):
    records = [
        {"text": "yes", "label": "FAVOR", **accepted_fields},
        {"text": "no", "label": "FAVOR", **rejected_fields},
    ]
    assert load_training_labels(write_json_lines("posts.jsonl", records)) == {"yes": "FAVOR"}


def test_discarded_responses_have_no_vote():
    responses = {"r": ["FAVOR", "AGAINST", "AGAINST"], "r.status": ["submitted", "discarded", "draft"]}
    path = write_json_lines("posts.jsonl", [{"text": text, **responses} for text in ("yes", "sure")])
    assert load_training_labels(path, columns={"label": "r"}) == {"yes": "FAVOR", "sure": "FAVOR"}


def test_label_studio_annotation_rejected_in_review_has_no_vote():
    def build_annotation(label, last_action):
        return {"last_action": last_action, "result": [{"from_name": "label", "value": {"choices": [label]}}]}

    task = {
        "data": {"text": "yes"},
        "annotations": [build_annotation("AGAINST", "rejected"), build_annotation("FAVOR", "accepted")],
    }
    assert load_training_labels(write_json_lines("tasks.json", [task])) == {"yes": "FAVOR"}


def test_status_that_may_describe_the_post_is_rejected():
    with pytest.raises(StanceError, match="rename the column to label_status"):
        load_training_labels([{"text": "yes", "label": "FAVOR", "status": "withdrawn"}])


@pytest.mark.parametrize("convert_rows", [list, pd.json_normalize])
def test_status_beside_a_nested_label_rejects_it(convert_rows):
    status_by_text = {"yes": "submitted", "no": "rejected"}
    rows = [{"text": text, "response": {"value": "FAVOR", "status": status}} for text, status in status_by_text.items()]
    assert load_training_labels(convert_rows(rows), columns={"label": "response.value"}) == {"yes": "FAVOR"}


def test_status_of_another_nested_object_rejects_nothing():
    rows = [{"text": "yes", "label": "FAVOR", "petition": {"status": "withdrawn"}}]
    assert load_training_labels(rows) == {"yes": "FAVOR"}


def test_flag_that_may_describe_the_post_is_rejected():
    with pytest.raises(StanceError, match="rename the column to label_rejected"):
        load_training_labels([{"text": "yes", "label": "FAVOR", "is_rejected": True}])


def test_answer_column_of_free_text_rejects_nothing():
    rows = [{"text": "yes", "label": "FAVOR", "answer": "reject"}, {"text": "no", "label": "NONE", "answer": "maybe"}]
    assert len(load_training_labels(rows)) == 2


@pytest.mark.parametrize(
    ("display_format", "value", "expected"),
    [
        ("%tdnn/dd/CCYY", 23802, datetime.date(2025, 3, 2)),
        ("%-tcDDmonCCYY_HH", 23802 * 86_400_000 + 3_600_000, datetime.datetime(2025, 3, 2, 1)),
        ("%tw", 65 * 52 + 1, datetime.date(2025, 1, 8)),
        ("%tm", 65 * 12 + 2, datetime.date(2025, 3, 1)),
        ("%tq", 65 * 4 + 1, datetime.date(2025, 4, 1)),
        ("%th", 65 * 2 + 1, datetime.date(2025, 7, 1)),
        ("%9.0g", 7, 7),
    ],
)
def test_stata_dates_are_converted(display_format, value, expected):
    frame = pd.DataFrame({"text": ["a", "b"], "posted": [value, None]})
    pyreadstat.write_dta(frame, "posts.dta", variable_format={"posted": display_format})
    with open_table("posts.dta", ReadOptions()) as table:
        assert [cells[1] for _, cells in table.iterate_rows()] == [expected, None]


def test_excel_cell_limit_counts_an_emoji_twice(run_predict):
    path = write_rows("in.csv", [{"text": "hi", "target": "Remote work", "note": "😀" * 16_384}])
    assert "this has 32,768" in run_predict(path, "-o", "out.xlsx", expect_success=False).err
    run_predict(path, "-o", "out.csv")
    assert len(read_rows("out.csv", ",")[0]["note"]) == 16_384


def test_truncate_cell_splits_no_emoji():
    assert truncate_cell("😀" * MAX_CELL_CHARACTERS) == "😀" * (MAX_CELL_CHARACTERS // 2)
