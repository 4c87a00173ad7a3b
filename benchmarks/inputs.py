"""Generators of large input files, based on the benchmark data sets' posts."""

import csv
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from itertools import starmap
from pathlib import Path

import numpy as np

from stancelab.core.labels import STANCES
from stancelab.core.posts import Posts
from stancelab.datasets.corpus import Corpus
from stancelab.datasets.loading import load_corpus
from stancelab.datasets.settings import DataSettings

_HEADER = ("ID", "Target", "Tweet", "Stance")


@cache
def _load_cached_corpus(dataset_name: str) -> Corpus:
    return load_corpus(DataSettings.model_validate({"name": dataset_name}))


def load_posts(dataset_name: str, split: str = "train") -> Posts:
    """Return the cleaned posts of a data set's "train" or "test" split."""
    corpus = _load_cached_corpus(dataset_name)
    posts = corpus.train if split == "train" else corpus.test
    return posts.clean_texts()


def _find_midpoint(text: str) -> int:
    """Return the index of the first space within 12 characters after the middle of `text`, or else of the middle."""
    middle_index = len(text) // 2
    space_index = text.find(" ", middle_index, middle_index + 12)
    return space_index if space_index > 0 else middle_index


def _get_numbered_target(target: str, target_index: int) -> str:
    return f"{target} {target_index}" if target_index else target


def write_rows(path: Path, header: Sequence[str], rows: Iterable[Sequence[object]]) -> Path:
    """Write a CSV file, and return its path."""
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(header)
        writer.writerows(rows)
    return path


def write_synthetic_posts(path: Path, dataset_name: str, row_count: int, target_count: int | None = None) -> Path:
    """Write distinct posts of typical length: half of one training post, half of another, and a serial number.

    With `target_count`, the posts cycle through that many targets instead of keeping their original ones.
    """
    posts = load_posts(dataset_name)
    index_pairs = np.random.default_rng(row_count).integers(len(posts), size=(row_count, 2))

    def build_row(row_index: int) -> list[object]:
        first_index, second_index = index_pairs[row_index]
        first_text = posts.texts[first_index]
        second_text = posts.texts[second_index]
        text = first_text[: _find_midpoint(first_text)] + second_text[_find_midpoint(second_text) :]
        text += f" {row_index % 1000} {row_index // 1000}"
        if target_count is None:
            target = posts.targets[first_index]
        else:
            target = _get_numbered_target(posts.targets[0], row_index % target_count)
        return [row_index, target, text, STANCES.names[posts.labels[first_index]]]

    return write_rows(path, _HEADER, map(build_row, range(row_count)))


def _write_suffixed_posts(path: Path, posts: Posts, post_indices: np.ndarray, get_suffix: Callable[[int], str]) -> Path:
    """Write the posts at `post_indices`, each followed by the suffix for its row index."""

    def build_row(row_index: int, post_index: int) -> list[object]:
        text = posts.texts[post_index] + get_suffix(row_index)
        return [row_index, posts.targets[post_index], text, STANCES.names[posts.labels[post_index]]]

    return write_rows(path, _HEADER, starmap(build_row, enumerate(post_indices)))


def write_real_posts(path: Path, dataset_name: str, row_count: int, split: str) -> Path:
    """Write a fixed sample of a split. If it has too few posts, they repeat with a suffix that makes them distinct."""
    posts = load_posts(dataset_name, split)
    post_indices = np.resize(np.random.default_rng(0).permutation(len(posts)), row_count)
    return _write_suffixed_posts(path, posts, post_indices, lambda row_index: " ." * (row_index // len(posts)))


def write_numbered_posts(path: Path, row_count: int) -> Path:
    """Write SemEval's test posts, repeated with serial numbers that make them distinct.

    Unlike synthetic posts, they keep their true labels, so a model is as accurate on them as on the test set.
    """
    posts = load_posts("semeval", "test")
    post_indices = np.random.default_rng(0).choice(len(posts), row_count)
    return _write_suffixed_posts(path, posts, post_indices, lambda row_index: f" {row_index}")


def write_long_posts(data_directory: Path, row_count: int, mean_tweets_per_post: int) -> Path:
    """Write posts of concatenated tweets on one target, in the files that the textbook TAN reads as SemEval."""
    posts = load_posts("semeval")
    (data_directory / "semeval").mkdir(parents=True)
    (data_directory / "semeval" / "trialdata-all-annotations.txt").touch()
    path = data_directory / "semeval" / "trainingdata-all-annotations.txt"
    rng = np.random.default_rng(row_count)
    with path.open("w", encoding="ascii", errors="ignore", newline="") as file:
        writer = csv.writer(file, delimiter="\t")
        writer.writerow(_HEADER)
        for row_index in range(row_count):
            tweet_indices = rng.integers(len(posts), size=rng.integers(1, 2 * mean_tweets_per_post))
            text = " ".join(posts.texts[tweet_index] for tweet_index in tweet_indices)
            writer.writerow([row_index, posts.targets[0], text, STANCES.names[posts.labels[tweet_indices[0]]]])
    return path


def write_vectors(path: Path, word_count: int) -> Path:
    """Write a word2vec text file that cycles through 500 random vectors of 300 dimensions."""
    vectors = np.random.default_rng(0).normal(size=(500, 300))
    formatted_vectors = [" ".join(f"{value:.5f}" for value in vector) for vector in vectors]
    with path.open("w") as file:
        file.write(f"{word_count} 300\n")
        file.writelines(f"word{index} {formatted_vectors[index % len(vectors)]}\n" for index in range(word_count))
    return path
