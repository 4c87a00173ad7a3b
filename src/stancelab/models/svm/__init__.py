"""A linear SVM on word and character n-grams."""

from collections.abc import Mapping
from typing import Any

from stancelab.core.references import OTHER_AUTHORS, Reference

CHECKPOINT_PHRASE = "the regularization strength"
REFERENCES = {
    "Pedregosa et al., 2011": Reference(
        "article",
        ["Pedregosa, F.", "Varoquaux, G.", "Gramfort, A.", OTHER_AUTHORS],
        2011,
        "Scikit-learn: Machine learning in Python",
        "Journal of Machine Learning Research",
        volume="12",
        pages="2825-2830",
    ),
}


def describe_member(member: Mapping[str, Any]) -> str:
    """Return a noun phrase that describes the model in a methods paragraph."""
    return "a linear support vector machine (Pedregosa et al., 2011) on the TF-IDF of word and character n-grams"
