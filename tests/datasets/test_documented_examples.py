"""The examples in docs/own-data.md run as written, apart from a faster model."""

import json
import re
import shlex
from pathlib import Path

import pandas as pd
import pytest

import stancelab
from stancelab.encoders.hub import ENCODERS_BY_ROLE
from tests.helpers import REPOSITORY_ROOT, read_metrics, read_rows, read_sample_rows, write_rows

LOCATIONS = [
    *("by the river", "in town", "at school", "up north", "near us"),
    *("out west", "at work", "on Elm", "here", "now"),
]
REPLY_BY_LABEL = {"support": "It is true", "deny": "That is a lie", "query": "Any source?", "comment": "Nice photo"}


def extract_code_blocks(language):
    manual_text = (REPOSITORY_ROOT / "docs" / "own-data.md").read_text(encoding="utf-8")
    return re.findall(rf"```{language}\n(.*?)```", manual_text, re.DOTALL)


@pytest.fixture(autouse=True)
def example_files():
    """The input files that the manual's examples name."""
    write_rows("posts.csv", [row for row in read_sample_rows() if row["Target"].isascii()])
    gold_rows = [row for row in read_sample_rows("test") if row["Target"].isascii()]
    pd.read_csv(write_rows("gold.csv", gold_rows)).drop(columns="Stance").to_excel("new_posts.xlsx", index=False)
    Path("posts.txt").write_text("Never going back!\nSo lonely\n")
    write_rows("articles.csv", [{"Text": "The train left at noon. " * 50 + "Never going back!"}])
    reply_rows = []
    for location in LOCATIONS:
        for label, reply in REPLY_BY_LABEL.items():
            reply_rows.append({"Target": "Bridge closure", "Text": f"{reply} {location}", "Label": label})
    write_rows("replies.csv", reply_rows[:32])
    write_rows("new_replies.csv", reply_rows[32:])
    Path("mixed.txt").write_text("I never want to go back to the office\n我坚决反对远程办公\n", encoding="utf-8")
    (wide_example,) = (block for block in extract_code_blocks("csv") if "masks_stance" in block)
    wide_header, *wide_lines = wide_example.splitlines()
    for name, locations in (("wide.csv", LOCATIONS[:8]), ("wide_test.csv", LOCATIONS[8:])):
        lines = [f"{location} {line}" for location in locations for line in wide_lines]
        Path(name).write_text("\n".join([wide_header, *lines]))
    (thread_example,) = (block for block in extract_code_blocks("csv") if "parent_id" in block)
    Path("threads.csv").write_text(
        thread_example + "4,,I love remote work,FAVOR\n5,4,Not me,AGAINST\n6,4,Exactly this,FAVOR\n"
    )
    write_rows("quotes.csv", [{"text": "Exactly this", "parent_text": "Remote work is ruining our teams."}])
    for codebook in extract_code_blocks("yaml"):
        Path(codebook.splitlines()[0].removeprefix("# ")).write_text(codebook)


@pytest.mark.slow
def test_documented_shell_examples_run(cli, monkeypatch, tiny_encoder_directory):
    monkeypatch.setitem(ENCODERS_BY_ROLE, "nli", dict.fromkeys(ENCODERS_BY_ROLE["nli"], str(tiny_encoder_directory)))
    script = "".join(extract_code_blocks("sh"))
    script = re.sub(r"experiment=(best|fast)", "model=svm logger=none trainer.workers=1 cv.folds=2", script)
    command_lines = script.replace("\\\n", "").splitlines()
    outputs = [cli(*shlex.split(command_line, comments=True)[1:]).out for command_line in command_lines]
    (scores,) = (json.loads(output) for output in outputs if output.startswith("{"))
    assert scores["rows"] == 40
    assert scores["metric"] == "macro_f1"
    assert list(read_rows("explained.csv", ",")[0])[-3:] == ["confidence", "words_for", "words_against"]
    reply_scores = stancelab.score("new_replies.csv", "replies-labelled.csv")
    assert reply_scores["labels"] == list(REPLY_BY_LABEL)
    assert reply_scores["macro_f1"] == 100
    assert read_metrics("defined")["labels"] == reply_scores["labels"]
    for name in ("both.csv", "described.csv"):
        assert [row["target"] for row in read_rows(name, ",")] == ["Remote work", "Nuclear power"] * 2
    assert [row["target"] for row in read_rows("wide-labelled.csv", ",")] == ["masks", "vaccines"] * 4
    assert all(row["predicted_stance"] for row in read_rows("mixed-labelled.csv", ","))
    thread_rows = read_rows("threads-labelled.csv", ",")
    assert thread_rows[1]["p_favor"] == read_rows("quotes-labelled.csv", ",")[0]["p_favor"] != thread_rows[5]["p_favor"]
    assert len(read_metrics("threads-run")["cv"]["by_fold"]) == 2


def test_documented_python_example_runs():
    (code,) = extract_code_blocks("python")
    namespace = {}
    exec(code.replace('experiment="best"', 'model="svm"'), namespace)
    assert namespace["scores"]["rows"] == 40
    assert namespace["scores"]["accuracy"] > 50
