"""Near duplicates are detected, so that they cannot leak a label across folds."""

import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stancelab.core.posts import Posts
from stancelab.datasets.near_duplicates import cluster_near_duplicates
from tests.helpers import read_metrics, write_rows


def make_random_texts(text_count, seed):
    generator = random.Random(seed)
    vocabulary = ["".join(generator.choices("abcdefghijklmnop", k=generator.randint(3, 8))) for _ in range(300)]
    return [" ".join(generator.choices(vocabulary, k=20)) for _ in range(text_count)]


@pytest.mark.parametrize(
    "make_duplicate",
    [
        lambda text: f"RT @some_one: {text}",
        lambda text: f"@other {text.upper()}!! https://t.co/Ab12",
        lambda text: f"{text[:30]}x{text[31:70]}{text[72:]} 😀",
        lambda text: f"RT @some_one: {text[:85]}…",
    ],
    ids=["retweet", "mention and link", "a few edits", "truncated"],
)
def test_clustering_joins_each_text_only_with_its_duplicate(make_duplicate):
    texts = make_random_texts(300, seed=0)
    original_cluster_ids, duplicate_cluster_ids = np.split(
        cluster_near_duplicates([*texts, *map(make_duplicate, texts)]), 2
    )
    assert len(set(original_cluster_ids)) == 300
    assert original_cluster_ids.tolist() == duplicate_cluster_ids.tolist()


def test_clustering_joins_chinese_near_duplicates():
    text = "电动汽车真的很省钱，充电也越来越方便，我打算明年再买一辆"
    cluster_ids = cluster_near_duplicates([text, text.replace("明年", "今年") + " http://t.cn/x", "I like it"])
    assert cluster_ids[0] == cluster_ids[1]
    assert cluster_ids[0] != cluster_ids[2]


def test_clustering_separates_short_texts_that_differ_in_a_few_characters():
    assert len(set(cluster_near_duplicates(["I like it", "I dislike it"]))) == 2


def test_cross_validation_scores_chance_on_retweets_with_random_labels(cli):
    generator = random.Random(0)
    label_by_text = {text: generator.choice(["FAVOR", "AGAINST", "NONE"]) for text in make_random_texts(150, seed=1)}
    rows = []
    for template in ("{}", "RT @someone: {} http://t.co/x"):
        rows += [
            {"Target": "T", "Text": template.format(text), "Stance": label} for text, label in label_by_text.items()
        ]
    write_rows("train.csv", rows[:-10])
    write_rows("test.csv", rows[-10:])
    data_overrides = ["data=custom", "data.train=train.csv", "data.test=test.csv"]
    stderr = cli("train", *data_overrides, "model=svm", "trainer.workers=1", "logger=none", "hydra.run.dir=run").err
    assert 20 < read_metrics("run")["cv"]["accuracy"] < 46
    assert "140 training rows that repeat or nearly repeat" in stderr
    assert "10 test rows whose text or a near copy also occurs in training" in stderr


@given(st.text(st.sampled_from("@a1 \n\t!é中e\u0301")), st.sampled_from(["", "  http://t.co/x", " #SemST"]))
def test_fingerprint_is_unchanged_by_cleaning(text, suffix):
    posts = Posts.from_texts([text + suffix], ["T"])
    assert posts.compute_fingerprints() == posts.clean_texts().compute_fingerprints()
