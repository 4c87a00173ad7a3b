"""Language identification of collections and of single posts. All posts here are model-written."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stancelab import StanceError
from stancelab.core.posts import clean_text
from stancelab.text.language import count_languages, parse_language, resolve_language, take_systematic_sample
from stancelab.text.language_profile import LanguageProfile
from tests.helpers import read_sample_rows

ENGLISH_POSTS = [row["Tweet"] for row in read_sample_rows() if row["Target"].isascii()]
CHINESE_POSTS = [row["Tweet"] for row in read_sample_rows() if not row["Target"].isascii()]
FINANCE_POSTS = [
    "$TSLA breaking out, PT 420",
    "$AAPL Q3 EPS beat, guidance weak",
    "long $NVDA calls 🚀🚀",
    "BTC 100k EOY",
    "$AET $CVS deal spread narrows https://t.co/x1Y2",
    "Fed hikes 25bps, yields up",
    "$PLTR overvalued af",
    "CPI hot, risk off",
]
SLANG_POSTS = [
    "lol no",
    "fr fr no cap",
    "omg dis shii bussin fr fr ngl yall trippin lmaooo deadass bruh",
    "TSLA NVDA AAPL MSFT GOOGL AMZN META NFLX SPY QQQ",
    "Hasta la vista, bike lanes",
    "#MAGA #Trump2024",
    r"¯\_(ツ)_/¯",
    "ಠ_ಠ",
    "👍",
    "𝐁𝐢𝐤𝐞 𝐥𝐚𝐧𝐞𝐬 𝐚𝐫𝐞 𝐠𝐫𝐞𝐚𝐭",
    "Loved the metro in 北京 last week",
]
GERMAN_POSTS = ["Das ist nicht gut für uns", "Wir brauchen endlich mehr Radwege in der Stadt"]
SWAHILI_POSTS = ["Serikali inapaswa kujenga njia zaidi za baiskeli", "Sipendi mpango huu hata kidogo, ni hasara kubwa"]
ENGLISH_PROFILE = LanguageProfile.from_texts(ENGLISH_POSTS)


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        (ENGLISH_POSTS, "en"),
        (FINANCE_POSTS, "en"),
        (FINANCE_POSTS[:1], "en"),
        (FINANCE_POSTS * 5 + SLANG_POSTS, "en"),
        (["#BikeLanes #NoThanks", "😀", "https://example.org"], "en"),
        (ENGLISH_POSTS + GERMAN_POSTS, "en"),
        (["De Blasio sucks", "Defund police", "Total fiasco"], "en"),
        (["van in lane"], "en"),
        (["Wat een onzin", "Goed plan", "Ik ben tegen", "Weg ermee", "Slecht plan"], "nl"),
        (CHINESE_POSTS, "zh"),
        (GERMAN_POSTS, "de"),
        (["原発に反対です"], "ja"),
        (ENGLISH_POSTS + CHINESE_POSTS, "other"),
        (SWAHILI_POSTS * 10, "other"),
        (["ខ្ញុំគាំទ្រផ្លូវកង់ថ្មី"], "other"),
        ([], "other"),
    ],
)
def test_resolve_language_identifies_collection(texts, expected):
    language, message = resolve_language(texts, None, "--language")
    assert language == expected
    assert message.startswith(f"Language: {expected} ")


@pytest.mark.parametrize("value", ["en", "EN", " en-GB", "en_US", "eng"])
def test_parse_language_accepts_common_spellings(value):
    assert parse_language(value) == "en"


@pytest.mark.parametrize("value", ["english", "cn", ""])
def test_parse_language_rejects_unknown_code(value):
    with pytest.raises(StanceError, match=f"data.language must be one of .*got '{value}'"):
        parse_language(value, "data.language")


def test_sample_evenly_spans_long_input():
    sample = take_systematic_sample(range(100_000))
    assert 2000 <= len(sample) <= 4000
    assert sample == list(range(0, 100_000, sample[1]))


@pytest.mark.parametrize("text", FINANCE_POSTS + SLANG_POSTS)
def test_language_profile_accepts_short_posts_in_training_language(text):
    assert ENGLISH_PROFILE.find_unreadable_language(text) is None


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (GERMAN_POSTS[0], "de"),
        ("@city_council Je suis contre ce projet https://example.org/news/the-new-bike-lanes", "fr"),
        ("Я полностью против нового трамвая, это пустая трата денег", "ru"),
        ("我坚决反对 #BikeLanes", "zh"),
        ("ខ្ញុំគាំទ្រផ្លូវកង់ថ្មី bike", "khmer script"),
    ],
)
def test_language_profile_rejects_other_language(text, expected):
    assert ENGLISH_PROFILE.find_unreadable_language(text) == expected


def test_language_profile_pools_posts_in_unidentified_language():
    assert ENGLISH_PROFILE.count_unreadable_languages(SWAHILI_POSTS * 15) == {"other": 30}


def test_language_profile_accepts_pooled_posts_in_training_language():
    assert not ENGLISH_PROFILE.count_unreadable_languages(FINANCE_POSTS * 5)


def test_language_profile_of_unidentified_language_checks_only_script():
    profile = LanguageProfile.from_texts(SWAHILI_POSTS * 15)
    assert profile == LanguageProfile([], ["LATIN"])
    assert profile.find_unreadable_language(SWAHILI_POSTS[0]) is None
    assert profile.find_unreadable_language(CHINESE_POSTS[0]) == "zh"


def test_language_profile_omits_rare_training_language():
    assert LanguageProfile.from_texts(ENGLISH_POSTS + GERMAN_POSTS).languages == ["en"]


def test_language_profile_includes_frequent_training_language():
    assert LanguageProfile.from_texts(ENGLISH_POSTS + GERMAN_POSTS * 20).languages == ["de", "en"]


@given(st.lists(st.text(st.characters(), max_size=40), max_size=30))
def test_language_counts_accept_any_text(raw_texts):
    texts = list(map(clean_text, raw_texts))
    assert count_languages(texts).total() <= len(texts)
    assert ENGLISH_PROFILE.count_unreadable_languages(texts).total() <= len(texts)
