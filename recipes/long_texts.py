"""Compare windows with truncation on long texts, without labels, for the table in docs/results.md.

`--persent` is a directory with random_test.csv from https://github.com/MHDBST/PerSenT, at commit 7e29e0f. Encoder
features are cached, so a second run, or one with another head on the same layers, takes seconds.
"""

import argparse
import csv
import logging
from pathlib import Path

import numpy as np
from sklearn.metrics import f1_score

from stancelab import StanceModel
from stancelab.core.posts import clean_text
from stancelab.text.windows import split_sentences
from stancelab.utils.console import log

LABEL_BY_SENTIMENT = {"Positive": "FAVOR", "Negative": "AGAINST", "Neutral": "NONE"}
# A longer article exceeds the encoder's 510 tokens, or nearly does.
MAX_SHORT_ARTICLE_WORDS = 380
MIN_FILLER_ARTICLE_WORDS = 150
MIN_FILLER_TEXT_WORDS = 2000
# The positions of an inserted sentence, as fractions of the filler text's sentence count.
INSERTION_POSITIONS = (0.0, 0.25, 0.5, 0.75, 1.0)
BOOTSTRAP_SAMPLE_COUNT = 2000
SENTENCE_LABELS = ("FAVOR", "FAVOR", "AGAINST", "AGAINST")
# Model-written, in the order of `SENTENCE_LABELS`. No setting was chosen on these sentences or their targets.
SENTENCES_BY_TARGET = {
    "Wind farms": (
        "Wind farms are the smartest investment this county has ever made.",
        "Put up more turbines, I say, and the sooner the better.",
        "Wind farms are an expensive eyesore and I want none of them here.",
        "Those turbines have ruined our hills and should be torn down.",
    ),
    "School uniforms": (
        "I am a firm believer in school uniforms.",
        "Pupils behave better when they all dress alike, so keep the dress code.",
        "School uniforms are a pointless burden on poor families.",
        "No child should be forced to wear a blazer and tie to class.",
    ),
    "Senator Okafor": (
        "Senator Okafor has earned my vote again.",
        "We are lucky to have Okafor fighting for us.",
        "Senator Okafor is a liar who has no business holding office.",
        "The sooner Okafor is gone, the better.",
    ),
    "Fox hunting should be banned": (
        "A ban on fox hunting is long overdue.",
        "Setting hounds on a fox for fun is barbaric and belongs in the past.",
        "Banning fox hunting would be an attack on rural life, and I oppose it.",
        "Riding to hounds is a fine tradition that must stay legal.",
    ),
    "Should tipping be abolished?": (
        "Tipping should be abolished, and waiters paid a proper wage.",
        "I would be delighted to see gratuities disappear from restaurants.",
        "Abolishing tipping would be a huge mistake.",
        "Tips reward good service, and I hope they are here to stay.",
    ),
    "Homeschooling": (
        "Homeschooling has been a blessing for our children.",
        "Teaching our kids at home is the best decision we ever made.",
        "Homeschooling cheats children out of a real education.",
        "Parents should not be allowed to keep their kids out of school and teach them at home.",
    ),
    "Bike lanes": (
        "This city desperately needs more bike lanes.",
        "Giving cyclists their own protected space is money well spent.",
        "The new bike lanes are a waste of money and a menace.",
        "Rip out the cycle paths and give the road back to drivers.",
    ),
    "Daylight saving time": (
        "I love daylight saving time and hope we never give it up.",
        "Moving the clocks forward each spring is a great idea.",
        "Daylight saving time is a stupid relic that we should scrap.",
        "I am sick of changing the clocks twice a year.",
    ),
    "The Harbor Tunnel": (
        "The Harbor Tunnel will be wonderful for this region.",
        "Build the tunnel, because we have waited long enough.",
        "The Harbor Tunnel is a reckless vanity project.",
        "Not one more cent should be wasted on that tunnel.",
    ),
    "Homework is useful": (
        "Homework really does help children learn.",
        "Practising each evening what was taught in class pays off for every pupil.",
        "Homework achieves nothing except tears at the kitchen table.",
        "Evening assignments are a complete waste of pupils' time.",
    ),
}


def read_articles(directory: Path) -> list[dict[str, str]]:
    """Return the rows of PerSenT's test file, in a fixed random order."""
    with (directory / "random_test.csv").open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    return [rows[index] for index in np.random.default_rng(0).permutation(len(rows))]


def build_filler_texts(articles: list[dict[str, str]], text_count: int) -> list[str]:
    """Join short articles into `text_count` texts of at least `MIN_FILLER_TEXT_WORDS` words, which share no article."""
    texts = []
    words: list[str] = []
    for article in articles:
        article_words = clean_text(article["DOCUMENT"]).split()
        if MIN_FILLER_ARTICLE_WORDS <= len(article_words) <= MAX_SHORT_ARTICLE_WORDS:
            words += article_words
        if len(words) >= MIN_FILLER_TEXT_WORDS:
            texts.append(" ".join(words))
            words = []
    return texts[:text_count]


def insert_sentence(text: str, sentence: str, position: float) -> str:
    """Return `text` with `sentence` inserted after the fraction `position` of its sentences."""
    sentences = split_sentences(text)
    index = round(position * len(sentences))
    return clean_text(f"{''.join(sentences[:index])} {sentence} {''.join(sentences[index:])}")


def predict_with_each_method(model: StanceModel, texts: list[str], targets: list[str]) -> dict[str, np.ndarray]:
    """Return the predicted labels with truncation and with windows, after which `model` uses windows."""
    hypothesis_encoder = model.predictors[0].hypothesis_encoder
    hypothesis_encoder.feature_extractor.use_cache = True
    labels_by_method = {}
    for method in ("truncation", "windows"):
        hypothesis_encoder.uses_windows = method == "windows"
        labels_by_method[method] = np.array(model.predict(texts, targets, language="en"))
    return labels_by_method


def evaluate_inserted_sentences(model: StanceModel, articles: list[dict[str, str]], filler_count: int) -> None:
    """Print how often a filler text is NONE, and how often it gets the label of a sentence that is inserted in it."""
    filler_texts = build_filler_texts(articles, filler_count)
    filler_targets = np.resize(list(SENTENCES_BY_TARGET), len(filler_texts)).tolist()
    texts = []
    targets = []
    sentences = []
    for filler_text, target in zip(filler_texts, SENTENCES_BY_TARGET, strict=False):
        for sentence in SENTENCES_BY_TARGET[target]:
            texts.append(
                insert_sentence(filler_text, sentence, INSERTION_POSITIONS[len(texts) % len(INSERTION_POSITIONS)])
            )
            targets.append(target)
            sentences.append(sentence)
    expected_labels = np.resize(SENTENCE_LABELS, len(texts))
    for method, labels in predict_with_each_method(model, filler_texts, filler_targets).items():
        print(f"{method}: {(labels == 'NONE').sum()} of {len(labels)} filler texts are NONE")
    for method, labels in predict_with_each_method(model, texts, targets).items():
        is_correct = labels == expected_labels
        counts = [int(is_correct[index :: len(INSERTION_POSITIONS)].sum()) for index in range(len(INSERTION_POSITIONS))]
        print(f"{method}: {is_correct.sum()} of {len(texts)} inserted stances are found; by position, {counts}")
    passages = model.find_evidence(texts, targets, language="en")
    match_count = sum(sentence in passage for sentence, passage in zip(sentences, passages, strict=True))
    print(f"windows: {match_count} of {len(texts)} evidence passages contain the inserted sentence")


def evaluate_persent(model: StanceModel, articles: list[dict[str, str]], row_count: int | None) -> None:
    """Print the macro-F1 on the first `row_count` long articles, and a paired bootstrap interval of the difference."""
    long_articles = [row for row in articles if len(row["DOCUMENT"].split()) > MAX_SHORT_ARTICLE_WORDS][:row_count]
    gold_labels = np.array([LABEL_BY_SENTIMENT[row["TRUE_SENTIMENT"]] for row in long_articles])
    texts = [row["DOCUMENT"] for row in long_articles]
    labels_by_method = predict_with_each_method(model, texts, [row["TARGET_ENTITY"] for row in long_articles])

    def compute_macro_f1(method: str, row_indices: np.ndarray) -> float:
        return 100 * f1_score(gold_labels[row_indices], labels_by_method[method][row_indices], average="macro")

    for method in labels_by_method:
        print(f"{method}: macro-F1 {compute_macro_f1(method, np.arange(len(texts))):.1f} on {len(texts)} articles")
    samples = np.random.default_rng(0).integers(len(texts), size=(BOOTSTRAP_SAMPLE_COUNT, len(texts)))
    differences = [compute_macro_f1("windows", sample) - compute_macro_f1("truncation", sample) for sample in samples]
    lower_bound, upper_bound = np.percentile(differences, [2.5, 97.5])
    print(f"95% interval of the difference: {lower_bound:+.1f} to {upper_bound:+.1f}")


def main() -> None:
    """Run the evaluation that the command line selects."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("evaluation", choices=["sentences", "articles"])
    parser.add_argument("--persent", type=Path, required=True, help="the directory of PerSenT's files")
    parser.add_argument("--encoder", default="nli")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--filler-count", type=int, default=10, help="the number of filler texts, for `sentences`")
    parser.add_argument("--row-count", type=int, help="the size of a random sample, for `articles`; default: all")
    arguments = parser.parse_args()
    # The baseline's truncation warnings are expected.
    log.setLevel(logging.ERROR)
    model = StanceModel.zero_shot(arguments.encoder, "en", arguments.device)
    articles = read_articles(arguments.persent)
    if arguments.evaluation == "sentences":
        evaluate_inserted_sentences(model, articles, arguments.filler_count)
    else:
        evaluate_persent(model, articles, arguments.row_count)


if __name__ == "__main__":
    main()
