"""Rebuilds the general heads in src/stancelab/models/entailment/heads. README.md has the sources and the method."""

import argparse
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from stancelab.core.labels import NONE, STANCES
from stancelab.core.posts import Posts
from stancelab.encoders.encoder import Encoder, Pooling
from stancelab.encoders.features import FeatureExtractor
from stancelab.encoders.hub import find_encoder
from stancelab.encoders.hypotheses import HypothesisEncoder
from stancelab.models.entailment.zero_shot import HEADS_DIRECTORY, HeadArrays, compute_signature
from stancelab.text.windows import compute_mention_scores
from stancelab.utils.filesystem import write_arrays
from stancelab.utils.runtime import configure_cli_process


@dataclass(frozen=True)
class HeadSettings:
    """The hyperparameters that validate.py selects."""

    # The sample weights of the fields of `TrainingData`. The explicit posts have weight 1.
    implicit_weight: float
    news_weight: float
    feed_weight: float
    # The ridge penalty, against the weighted mean squared error.
    l2: float
    # Added to the biases of AGAINST and NONE, on the least-squares scale of 0 to 1.
    against_offset: float = 0.0
    none_offset: float = 0.0


@dataclass(frozen=True)
class HeadSpec:
    """The encoder layers that a head reads, counted from 1, and its hyperparameters."""

    layers: tuple[int, ...]
    settings: HeadSettings


# By the encoder's role and language. The multilingual `nli-base` head has another recipe: see README.md.
HEAD_SPECS = {
    ("nli", "en"): HeadSpec((18, 20), HeadSettings(2, 1, 2, l2=0.001, against_offset=0.1, none_offset=0.05)),
    ("nli", "other"): HeadSpec((16, 18, 20), HeadSettings(2, 0, 0, l2=0.003, against_offset=0.05, none_offset=0.05)),
    ("nli-base", "en"): HeadSpec((8, 10, 12), HeadSettings(2, 0, 0, l2=0.001, against_offset=0.1, none_offset=0.1)),
}

# The targets of the data sets that stancelab is scored on.
_BENCHMARK_TARGET_PATTERN = re.compile(
    r"trump|clinton|hillary|biden|sanders|bernie|fauci|musk|tesla|spacex|bitcoin|crypto|atheis|abortion|feminis"
    r"|climate|global warming|\bmasks?\b|lockdown|covid",
    re.IGNORECASE,
)
_PRONOUN_PATTERN = re.compile(
    r"he|she|him|her|his|hers|they|them|their|i|me|my|we|us|our|you|your|it|its|who|whom|himself|herself",
    re.IGNORECASE,
)
# A reply in MT-CSD and an article in PerSenT each quote a sentence of the sample that contains one of these.
_BENCHMARK_OVERLAP_PATTERN = re.compile("Putin became personally involved|Nunes rose to prominence")
_STANCE_BY_POLARITY = {2: "AGAINST", 4: "NONE", 6: "FAVOR"}


def _make_posts(rows: Sequence[tuple[str, str, str]]) -> Posts:
    """Return cleaned posts from rows of (text, target, stance name)."""
    texts, targets, stances = zip(*rows, strict=True)
    return Posts.from_texts(texts, targets, [STANCES.names.index(stance) for stance in stances]).clean_texts()


def load_model_written_posts(*file_stems: str) -> Posts:
    """Return one row per post and target from the JSON Lines files in this directory."""
    rows = []
    for file_stem in file_stems:
        with Path(__file__).with_name(f"{file_stem}.jsonl").open(encoding="utf-8") as file:
            for record in map(json.loads, file):
                rows += [(record["text"], target, stance) for target, stance in record["stances"].items()]
    return _make_posts(rows)


def load_news_posts(path: Path, row_count: int) -> Posts:
    """Return a fixed sample of NewsMTSC's rows whose target is a proper name and no benchmark's target."""
    rows = []
    with path.open(encoding="utf-8") as file:
        for record in map(json.loads, file):
            for target in record["targets"]:
                mention = target["mention"]
                is_proper_name = re.search("[A-Z]", mention) and not _PRONOUN_PATTERN.fullmatch(mention)
                # `Input.gid` holds the name of the person whom `mention` refers to.
                if is_proper_name and not _BENCHMARK_TARGET_PATTERN.search(target["Input.gid"] + mention):
                    stance = _STANCE_BY_POLARITY[int(target["polarity"])]
                    rows.append((record["sentence_normalized"], mention.strip(), stance))
    sample_indices = np.random.default_rng(0).permutation(len(rows))[:row_count]
    sample = _make_posts([rows[index] for index in sample_indices])
    return sample.filter_rows([not _BENCHMARK_OVERLAP_PATTERN.search(text) for text in sample.texts])


def build_mismatched_pairs(posts: Posts, targets: Sequence[str], row_count: int) -> Posts:
    """Return up to `row_count` opinionated `posts`, each labelled NONE for a random target that it does not mention."""
    generator = np.random.default_rng(0)
    texts = sorted(set(posts.filter_rows([label != NONE for label in posts.labels]).texts))
    distinct_targets = sorted(set(targets))
    rows = []
    for text_index in generator.permutation(len(texts))[:row_count]:
        text = texts[text_index]
        target = distinct_targets[generator.integers(len(distinct_targets))]
        if not compute_mention_scores(target, [text])[0]:
            rows.append((text, target, "NONE"))
    return _make_posts(rows)


@dataclass(frozen=True)
class TrainingData:
    """The sources of a head's training rows."""

    explicit: Posts
    implicit: Posts
    news: Posts
    feed: Posts

    @property
    def posts(self) -> Posts:
        """All rows, in the order of the fields."""
        return self.explicit + self.implicit + self.news + self.feed

    def get_sample_weights(self, settings: HeadSettings) -> np.ndarray:
        """Return the weight of each row of `posts`."""
        row_counts = [len(self.explicit), len(self.implicit), len(self.news), len(self.feed)]
        return np.repeat([1.0, settings.implicit_weight, settings.news_weight, settings.feed_weight], row_counts)


def load_training_data(language: str, news_path: Path) -> TrainingData:
    """Return the training rows of the English heads if `language` is "en", and otherwise of the multilingual ones."""
    english_implicit = load_model_written_posts("implicit-posts-en")
    if language == "en":
        news = load_news_posts(news_path, row_count=800)
        feed = load_model_written_posts("feed-posts-en")
        # Without these, a head learns from the implicit posts that any opinion is about the target.
        mismatched = build_mismatched_pairs(english_implicit + feed, news.targets, row_count=250)
        return TrainingData(load_model_written_posts("posts-en"), english_implicit, news, feed + mismatched)
    return TrainingData(
        explicit=load_model_written_posts("posts-zh", "posts-other"),
        implicit=load_model_written_posts("implicit-posts-zh", "implicit-posts-other") + english_implicit,
        news=load_news_posts(news_path, row_count=400),
        feed=Posts(),
    )


def compute_features(encoder: Encoder, layers: Sequence[int], posts: Posts) -> np.ndarray:
    """Return the features of each post with its FAVOR hypothesis, of shape (len(posts), feature_count)."""
    feature_extractor = FeatureExtractor(encoder, Pooling(tuple((layer,) for layer in layers)), use_cache=True)
    return HypothesisEncoder(feature_extractor, ["favor"], STANCES)(posts)[:, 0].astype(np.float32)


def fit_ridge(
    features: np.ndarray, labels: np.ndarray, sample_weights: np.ndarray, layer_count: int, l2: float
) -> HeadArrays:
    """Fit class-balanced ridge regression to one-hot labels, from the mean states of the hypothesis tokens."""
    label_count = len(STANCES)
    weights = sample_weights / (label_count * np.bincount(labels, sample_weights)[labels])
    mean = np.average(features, axis=0, weights=weights)
    std = features.std(0) + 1e-4
    # Each layer has the post's mean state and then the hypothesis's. The post's columns get coefficients of 0.
    is_hypothesis = np.tile(np.repeat([False, True], len(mean) // (2 * layer_count)), layer_count)
    scale = 1 / (std[is_hypothesis] * np.sqrt(is_hypothesis.sum()))
    bias = np.full(label_count, 1 / label_count)
    root_weights = np.sqrt(weights)[:, None]
    design = (features - mean)[:, is_hypothesis] * scale * root_weights
    residuals = (np.eye(label_count)[labels] - bias) * root_weights
    solution = np.linalg.solve(design.T @ design + l2 * np.eye(len(scale)), design.T @ residuals)
    coefficients = np.zeros((len(mean), label_count))
    coefficients[is_hypothesis] = solution * scale[:, None]
    return {"mean": mean, "spread": std, "slopes": coefficients, "bias": bias}


def fit_head(encoder: Encoder, spec: HeadSpec, data: TrainingData) -> HeadArrays:
    """Return the arrays of the head's file."""
    settings = spec.settings
    features = compute_features(encoder, spec.layers, data.posts)
    arrays = fit_ridge(features, data.posts.labels, data.get_sample_weights(settings), len(spec.layers), settings.l2)
    arrays["bias"] += [0, settings.against_offset, settings.none_offset]
    head = {name: array.astype(np.float32) for name, array in arrays.items()}
    return head | {"layers": np.array(spec.layers), "signature": compute_signature(encoder.source)}


def main() -> None:
    """Fit and write the heads that the command line selects."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("news_path", type=Path, help="NewsMTSC's train.jsonl")
    parser.add_argument("--role", choices=["nli", "nli-base"], help="rebuild only the heads of this role")
    parser.add_argument("--language", choices=["en", "other"], help="rebuild only the heads of this language")
    arguments = parser.parse_args()
    configure_cli_process()
    for (role, language), spec in HEAD_SPECS.items():
        if arguments.role not in (None, role) or arguments.language not in (None, language):
            continue
        source = find_encoder(role, language)
        data = load_training_data(language, arguments.news_path)
        head = fit_head(Encoder.from_source(source), spec, data)
        write_arrays(HEADS_DIRECTORY / f"{source.name.rpartition('/')[2]}.safetensors", head)
        print(f"{source.name}: {len(data.posts):,} rows")


if __name__ == "__main__":
    main()
