"""Check explanations by deleting the words that they name from training posts, and predicting again."""

import argparse
import time

import numpy as np

from stancelab import StanceModel
from stancelab.core.posts import Posts
from stancelab.datasets.loading import load_corpus
from stancelab.datasets.settings import DataSettings
from stancelab.inference.explanation import WordWeights, select_top_indices

LANGUAGE_BY_DATASET = {"semeval": "en", "nlpcc": "zh"}
COLUMN_TITLES = ("All of `words_for`", "Its first word", "All of `words_against`")
# Enough posts to load and pack all weights before the timing.
WARMUP_POST_COUNT = 8


def delete_words(text: str, effects: WordWeights, deleted_indices: list[int]) -> str:
    """Return `text` without the words at `deleted_indices` of `effects`, or "." if no word remains."""
    pieces = []
    start = 0
    for index, (word, _) in enumerate(effects):
        end = text.index(word, start) + len(word)
        if index not in deleted_indices:
            pieces.append(text[start:end])
        start = end
    return "".join(pieces).strip() or "."


def select_deletions(effects: WordWeights) -> list[list[int]]:
    """Return the word indices to delete for each of `COLUMN_TITLES`."""
    supporting_indices = select_top_indices(effects, +1)
    return [supporting_indices, supporting_indices[:1], select_top_indices(effects, -1)]


def sample_posts(dataset_name: str, post_count: int, seed: int) -> Posts:
    """Return a random sample of the cleaned training posts."""
    posts = load_corpus(DataSettings.model_validate({"name": dataset_name})).train.clean_texts()
    return posts.select_rows(np.random.default_rng(seed).permutation(len(posts))[:post_count])


def format_mean(values: np.ndarray) -> str:
    """Format the mean of `values` with its standard error."""
    return f"{values.mean():.1f} ± {values.std(ddof=1) / np.sqrt(len(values)):.1f}"


def main() -> None:
    """Print the drop in the predicted label's probability, in points, for each method."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--encoder", default="nli")
    parser.add_argument("--data", choices=LANGUAGE_BY_DATASET, default="semeval")
    parser.add_argument("--posts", type=int, default=40)
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    language = LANGUAGE_BY_DATASET[arguments.data]
    posts = sample_posts(arguments.data, arguments.posts, arguments.seed)
    model = StanceModel.zero_shot(arguments.encoder, language)
    model.explain(posts.texts[:WARMUP_POST_COUNT], posts.targets[:WARMUP_POST_COUNT], "gradient", language=language)

    deletions_by_method = {}
    seconds_by_method = {}
    for method in ("effect", "gradient"):
        start_time = time.process_time()
        effects_by_post = model.explain(posts.texts, posts.targets, method, language=language)
        seconds_by_method[method] = f"{(time.process_time() - start_time) / len(posts):.2f}"
        deletions_by_method[method] = list(map(select_deletions, effects_by_post))
    rng = np.random.default_rng(arguments.seed)
    # It deletes as many words as the gradient names.
    deletions_by_method["random"] = [
        [rng.choice(len(effects), len(indices), replace=False).tolist() for indices in deletions]
        for effects, deletions in zip(effects_by_post, deletions_by_method["gradient"], strict=True)
    ]

    drops_by_post = []
    for index, (text, target, effects) in enumerate(zip(posts.texts, posts.targets, effects_by_post, strict=True)):
        texts = [text]
        for deletions_by_post in deletions_by_method.values():
            texts += [delete_words(text, effects, indices) for indices in deletions_by_post[index]]
        probabilities = model.predict_proba(texts, target, language=language)
        label_percentages = 100 * probabilities[:, probabilities[0].argmax()]
        drops_by_post.append((label_percentages[0] - label_percentages[1:]).reshape(-1, len(COLUMN_TITLES)))
    drops_by_method = dict(zip(deletions_by_method, np.stack(drops_by_post, -1), strict=True))
    drops_by_method["gradient - effect"] = drops_by_method["gradient"] - drops_by_method["effect"]
    print(f"| Method | {' | '.join(COLUMN_TITLES)} | CPU seconds a post |\n|---|--:|--:|--:|--:|")
    for method, drops in drops_by_method.items():
        print(f"| {method} | {' | '.join(map(format_mean, drops))} | {seconds_by_method.get(method, '')} |")


if __name__ == "__main__":
    main()
