"""Corrupted text is repaired for models and duplicate detection, and clean text is unchanged."""

import html
import json
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import stancelab
from stancelab.core.posts import Posts
from stancelab.core.text_repair import repair_text
from stancelab.inference.training_rows import TrainingRows
from tests.helpers import read_sample_rows, write_rows

POSTS = ["It’s a “no” from me 😡", "车站附近，赶紧把没用的车道拆掉", "Öl & Gas: für immer?", "Я против этого"]


def escape_like_r(text):
    """Escape non-ASCII characters as R does, in the form <U+XXXX>."""
    return "".join(character if character.isascii() else f"<U+{ord(character):04X}>" for character in text)


CORRUPTION_FUNCTIONS = {
    "html": lambda text: f'<p><span class="post">{html.escape(text)}</span></p>',
    "escaped html": lambda text: html.escape(f"<div><p>{html.escape(text)}</p></div>"),
    "numeric entities": lambda text: text.encode("ascii", "xmlcharrefreplace").decode(),
    "latin-1": lambda text: text.encode().decode("latin-1"),
    "latin-1 twice": lambda text: text.encode().decode("latin-1").encode().decode("latin-1"),
    "mac-roman": lambda text: text.encode().decode("mac-roman"),
    "r code points": escape_like_r,
    "r bytes": lambda text: "".join(chr(byte) if byte < 128 else f"<{byte:x}>" for byte in text.encode()),
    "json escapes": lambda text: json.dumps(text)[1:-1],
    "python escapes": lambda text: ascii(text)[1:-1].replace("\\x", "\\u00"),
    "bytes literal": lambda text: str(text.encode()),
}


@pytest.mark.parametrize("corruption_name", CORRUPTION_FUNCTIONS)
@pytest.mark.parametrize("post", POSTS)
def test_repair_text_restores_corrupted_post(post, corruption_name):
    assert repair_text(CORRUPTION_FUNCTIONS[corruption_name](post)) == post


@pytest.mark.parametrize(
    ("corrupted_text", "expected"),
    [
        ("<p>one</p><p>two<br>three</p>", "one\ntwo\nthree"),
        ("first<p>second", "first\nsecond"),
        ('<a href="https://town.example/@ann">@<span>ann</span></a> no', "@ann no"),
        ('<p>no <img class="emoji" alt="😡" src="a.png"></p>', "no 😡"),
        ("<style>p {color: red}</style><p>text<script>run()</script><!-- note --></p>", "text"),
        ("I <3 it, as a<b and c>d<br/>really", "I <3 it, as a<b and c>d\nreally"),
        ("<B>never</B>", "never"),
        ("<ed><a0><bd><ed><b8><80>", "😀"),
        ("donâ€™t", "don’t"),
        ("no<f0><U+009F><U+0098><U+00A1>", "no😡"),
        ("<ed><U+00A0><U+00BD><ed><U+00B8><U+0080>", "😀"),
        ("&#55357;&#56865; &#xD83D;&#xde00;", "😡 😀"),
        ("don\x92t, don<U+0092>t", "don’t, don’t"),
        (r"caf\xe9 \xe9cole \u{1F621}", "café école 😡"),
        (r"No way.\nNever\r\n\r\nagain", "No way.\nNever\nagain"),
        (r"\u201cno\u201d\nsaid \"he\" and\/or she", '“no”\nsaid "he" and/or she'),
        ("one_x000D_two", "one\ntwo"),
        ("ridi<wbr>culous", "ridiculous"),
        ("РџСЂРѕС‚РёРІ", "Против"),
        ("ĹľĂˇdnĂ©", "žádné"),
        ("中文 and donâ€™t", "中文 and don’t"),
    ],
)
def test_repair_text_gives_visible_text(corrupted_text, expected):
    assert repair_text(corrupted_text) == expected


@pytest.mark.parametrize(
    "text",
    [
        "I <3 bikes >_< and x<y but y>z",
        "Great idea </sarcasm> </s>",
        "<user> wrote <url> about the <b> tag",
        "AT&T; R&D; https://a.example/?x=1&copy=2&not=3",
        r"C:\users\new\xfiles ¯\_(ツ)_/¯",
        "l’école, l’état, d’être",
        "b'cause it's 'fine'",
        r'Write printf("done\n"); or \n, and "\r\n" in C:\new\table',
        r"The byte \xff, and $x\neq y$ with max_x",
        "I hate <script> tags and </script> too",
        "«NÃO É VERDADE…» ‘CAFÉ’ „Fuß“ naïve™",
        "“Ёлки”… «ВСЁ» — Рівне ……“好”——",
        "ｆｕｌｌ ﬁ ligature\r\n\ttab  \u200b",
        "<U+FFFFFFFF> <ff><fe>",
    ],
)
def test_repair_text_leaves_clean_text_unchanged(text):
    assert repair_text(text) == text


CORRUPTION_FRAGMENTS = [
    "<p>",
    "</p>",
    "<b>",
    "</b>",
    "<br>",
    "&amp;",
    "&lt;",
    "&gt;",
    "amp;",
    "<",
    ">",
    "\\u003c",
    "\\ud83d",
]
CORRUPTION_FRAGMENTS += [
    "Ã©",
    "â€™",
    "b'",
    "'",
    "<U+0026>",
    "<e2>",
    "<80>",
    " ",
    "\n",
    "a",
    "中",
    "\ud800",
    "\0",
    "<img a=b>",
]
CORRUPTION_FRAGMENTS += ["\\n", "\\xe9", "\x92", "&#55357;", "&#56865;", "<U+009F>", "_x000D_"]


@settings(max_examples=500)
@given(st.lists(st.sampled_from(CORRUPTION_FRAGMENTS), max_size=12).map("".join))
def test_repair_text_is_idempotent(text):
    repaired_text = repair_text(text)
    assert repair_text(repaired_text) == repaired_text


@pytest.fixture(scope="module")
def svm_model():
    return stancelab.train(read_sample_rows(), model="svm", settings={"cv.folds": 2, "trainer.workers": 1})


@pytest.fixture
def predict_rows(cli, svm_model):
    """A function that runs `stancelab predict` on a list of rows, and returns the output rows."""
    svm_model.save("model")
    return lambda rows, file_name: cli("predict", "model", write_rows(file_name, rows)).parse_rows()


def corrupt_rows(rows):
    return [row | {"Tweet": CORRUPTION_FUNCTIONS["html"](escape_like_r(row["Tweet"]))} for row in rows]


def test_predict_on_corrupted_text_equals_predict_on_clean_text(predict_rows):
    rows = read_sample_rows("test")
    expected_rows = predict_rows(rows, "clean.csv")
    actual_rows = predict_rows(corrupt_rows(rows), "corrupted.csv")
    assert [row["p_favor"] for row in actual_rows] == [row["p_favor"] for row in expected_rows]


def test_predict_preserves_corrupted_text_in_output(predict_rows):
    corrupted_rows = corrupt_rows(read_sample_rows("test"))
    output_rows = predict_rows(corrupted_rows, "corrupted.csv")
    assert [row["Tweet"] for row in output_rows] == [row["Tweet"] for row in corrupted_rows]


def test_predict_counts_markup_without_text_as_empty(svm_model):
    assert svm_model.predict(["<p></p>", "<p>[deleted]</p>"], "Remote work") == ["", ""]


def test_train_on_html_equals_train_on_plain_text(svm_model):
    rows = [row | {"Tweet": CORRUPTION_FUNCTIONS["html"](row["Tweet"])} for row in read_sample_rows()]
    model = stancelab.train(rows, model="svm", settings={"cv.folds": 2, "trainer.workers": 1})
    assert model.metrics["cv"] == svm_model.metrics["cv"]


def test_training_rows_find_matches_unrepaired_fingerprints():
    posts = Posts.from_texts(["Jobs &amp; trams", "Unseen &amp; new"], ["Trams"] * 2)
    format_2_rows = TrainingRows(posts[:1].compute_fingerprints(repair=False), np.zeros((1, 3)))
    assert posts.compute_fingerprints()[0] not in format_2_rows.fingerprints
    assert format_2_rows.find_indices(posts).tolist() == [0, -1]


def test_predict_matches_corrupted_target(svm_model):
    corrupted_target = escape_like_r("电动汽车")
    assert svm_model.match_target(corrupted_target) == "电动汽车"
    assert svm_model.predict([{"text": "很好", "target": corrupted_target}], "电动汽车") != [""]


def test_match_target_accepts_stored_unrepaired_target(svm_model):
    model = replace(svm_model, targets=["Oil &amp; gas"], trained_targets=["Oil &amp; gas"])
    assert model.match_target("Oil &amp; gas") == "Oil &amp; gas"
