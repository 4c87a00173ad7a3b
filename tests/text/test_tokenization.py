"""Word tokenization of tweets, Chinese text and other scripts."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stancelab.text.tokenization import tokenize


@pytest.mark.parametrize(
    ("text", "expected_tokens"),
    [
        ("#HandOverTheServer", "# hand over the server"),
        ("#USAToday2016 #no_way", "# usa today 2016 # no way"),
        ("@Some_One see https://t.co/x?a=1 now", "@user see http now"),
        ("write to a@example.org", "write to a @ example . org"),
        ("@小明我觉得好，支持 //@小红:对", "@ 小明 我 觉得 好 , 支持 / / @user : 对"),
        ("awww.that http://t.cn/abc,bad!", "awww . that http , bad !"),
        ("Don’t STOP", "don't stop"),
        ("yes👍🏽👨‍👩‍👧", "yes 👍🏽 👨‍👩‍👧"),
        ("我喜欢iPhone SE，真的", "我 喜欢 iphone se , 真的"),
        ("#绿色出行#支持http://t.cn/abc很好", "# 绿色 出行 # 支持 http 很 好"),
        ("ＡＢＣ café", "abc café"),
        ("यह अच्छा है", "यह अच्छा है"),
        ("これは", "こ れ は"),
    ],
)
def test_tokenize_returns_expected_tokens(text, expected_tokens):
    assert tokenize(text) == expected_tokens.split()


@given(st.text())
def test_tokenize_returns_no_blank_token(text):
    assert all(token.strip() for token in tokenize(text))
