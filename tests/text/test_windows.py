"""Splitting a text into sentences and windows, and finding the mentions of a target."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stancelab.text.windows import compute_mention_scores, split_sentences, split_windows


def count_characters(texts):
    return [len(text) for text in texts]


@pytest.mark.parametrize(
    "sentences",
    [
        ["Mr. J. Smith paid $3.50 in the U.S. capital. ", 'He said "never again!" ', "why? ", "Nobody knows"],
        ["我不支持。", "他说：“太贵了！”", "你呢？"],
        ["यह सही है। ", "هل هذا صحيح؟ ", "Нет."],
    ],
    ids=["English", "Chinese", "other scripts"],
)
def test_split_sentences_finds_boundaries(sentences):
    assert split_sentences("".join(sentences)) == sentences


def test_split_windows_packs_whole_sentences():
    text = "One two. Three. This one is over the limit. Four. Five."
    expected = ["One two. Three.", "This one is over the limit.", "Four. Five."]
    assert split_windows(text, count_characters, 16) == expected


def test_split_windows_splits_unpunctuated_text_between_words():
    windows = split_windows("word " * 100, count_characters, 32)
    assert len(windows) > 10
    assert " ".join(windows).split() == ["word"] * 100


@given(st.text("ab .!。”", max_size=300), st.integers(2, 40))
def test_split_windows_keeps_every_character_in_bounded_windows(text, window_tokens):
    windows = split_windows(text, count_characters, window_tokens)
    assert "".join(windows).replace(" ", "") == text.replace(" ", "")
    assert all(0 < len(window) <= 2 * window_tokens for window in windows)


@pytest.mark.parametrize(
    ("target", "window", "expected"),
    [
        ("Ann Lindqvist", "LINDQVIST's budget passed.", 1),
        ("Rent control", "Rents are up.", 0.5),
        ("Rent control", "The current plan is different.", 0),
        ("The EU", "Europe is the continent.", 0),
        ("Zoos should be closed", "You should be ashamed.", 0),
        ("Trump's tariffs", "Trump spoke.", 0.5),
        ("किसान आंदोलन", "किसानों ने कहा।", 0.5),
        ("EU", "The EU met.", 1),
        ("开放二胎", "我不想生二胎。", 0.5),
        ("?!", "Really?!", 0),
    ],
)
def test_compute_mention_scores_returns_fraction_of_target_words(target, window, expected):
    assert compute_mention_scores(target, [window]) == [expected]
