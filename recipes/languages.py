"""Count the posts that a monolingual model leaves without a prediction, for the table in docs/languages.md."""

import argparse
import json
from pathlib import Path

from stancelab.core.posts import clean_text
from stancelab.datasets.loading import load_corpus
from stancelab.datasets.settings import DataSettings
from stancelab.text.language_profile import LanguageProfile

DATASETS_BY_LANGUAGE = {"English": ("semeval", "pstance", "covid19", "vast"), "Chinese": ("nlpcc", "cstance")}


def load_texts(xstance_path: Path) -> dict[str, tuple[list[str], list[str]]]:
    """Return each language's training texts and test texts."""
    texts_by_language = {}
    for language, dataset_names in DATASETS_BY_LANGUAGE.items():
        corpora = [load_corpus(DataSettings(name=name)) for name in dataset_names]
        texts_by_language[language] = corpora[0].train.texts, [text for corpus in corpora for text in corpus.test.texts]
    records = [json.loads(line) for line in xstance_path.read_text(encoding="utf-8").splitlines()]
    for language, language_code in (("German", "de"), ("French", "fr")):
        comments = [record["comment"] for record in records if record["language"] == language_code]
        texts_by_language[language] = comments[::2], comments[1::2]
    return texts_by_language


def main() -> None:
    """Print a row for each language of posts, and a column for each language of model."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--xstance", type=Path, default="valid.jsonl", help="x-stance's dev file")
    texts_by_language = load_texts(parser.parse_args().xstance)
    profiles = [
        LanguageProfile.from_texts(list(map(clean_text, training_texts)))
        for training_texts, _ in texts_by_language.values()
    ]
    print(f"| Posts | Distinct posts | {' | '.join(f'{language} model' for language in texts_by_language)} |")
    for language, (_, test_texts) in texts_by_language.items():
        distinct_texts = set(map(clean_text, test_texts)) - {""}
        unreadable_counts = [
            sum(bool(profile.find_unreadable_language(text)) for text in distinct_texts) for profile in profiles
        ]
        print(f"| {language} | {len(distinct_texts):,} | {' | '.join(f'{count:,}' for count in unreadable_counts)} |")


if __name__ == "__main__":
    main()
