"""Bibliography entries by in-text citation, and data set sources. Each model package has its own `REFERENCES`."""

from dataclasses import dataclass, replace

from stancelab.core.references import Reference

REFERENCES = {
    "Allaway and McKeown, 2020": Reference(
        "inproceedings",
        ["Allaway, E.", "McKeown, K."],
        2020,
        "Zero-shot stance detection: A dataset and model using generalized topic representations",
        "EMNLP",
        pages="8913-8931",
    ),
    "Efron and Tibshirani, 1993": Reference(
        "book", ["Efron, B.", "Tibshirani, R. J."], 1993, "An Introduction to the Bootstrap", "Chapman & Hall"
    ),
    "Glandt et al., 2021": Reference(
        "inproceedings",
        ["Glandt, K.", "Khanal, S.", "Li, Y.", "Caragea, D.", "Caragea, C."],
        2021,
        "Stance detection in COVID-19 tweets",
        "ACL-IJCNLP",
    ),
    "Holm, 1979": Reference(
        "article",
        ["Holm, S."],
        1979,
        "A simple sequentially rejective multiple test procedure",
        "Scandinavian Journal of Statistics",
        volume="6",
        number="2",
        pages="65-70",
    ),
    "Li et al., 2021": Reference(
        "inproceedings",
        ["Li, Y.", "Sosea, T.", "Sawant, A.", "Nair, A. J.", "Inkpen, D.", "Caragea, C."],
        2021,
        "P-Stance: A large dataset for stance detection in political domain",
        "Findings of ACL-IJCNLP",
        pages="2355-2365",
    ),
    "Mohammad et al., 2016": Reference(
        "inproceedings",
        ["Mohammad, S.", "Kiritchenko, S.", "Sobhani, P.", "Zhu, X.", "Cherry, C."],
        2016,
        "SemEval-2016 Task 6: Detecting stance in tweets",
        "SemEval",
        pages="31-41",
    ),
    "Niu et al., 2024": Reference(
        "inproceedings",
        ["Niu, F.", "Yang, M.", "Li, A.", "Zhang, B.", "Peng, X.", "Zhang, B."],
        2024,
        "A challenge dataset and effective models for conversational stance detection",
        "LREC-COLING",
        pages="122-132",
    ),
    "Xu et al., 2016": Reference(
        "inproceedings",
        ["Xu, R.", "Zhou, Y.", "Wu, D.", "Gui, L.", "Du, J.", "Xue, Y."],
        2016,
        "Overview of NLPCC Shared Task 4: Stance detection in Chinese microblogs",
        "NLPCC",
        pages="907-916",
    ),
    "Zhao et al., 2023": Reference(
        "inproceedings",
        ["Zhao, C.", "Li, Y.", "Caragea, C."],
        2023,
        "C-STANCE: A large dataset for Chinese zero-shot stance detection",
        "ACL",
        pages="13369-13385",
    ),
    "stancelab": Reference("misc", ["The stancelab project"], None, "stancelab: Stance detection [software]"),
}


@dataclass(frozen=True)
class DatasetSource:
    """A data set's name and citation, and a caveat to display with any score on it."""

    name: str
    caveat: str = ""
    # Whether its published scores are means over targets, and not pooled.
    is_scored_by_target_mean: bool = False


_DATASET_SOURCES = {
    "sample": DatasetSource(
        "stancelab's sample", "These posts are model-written and model-labelled. The scores are no benchmark."
    ),
    "semeval": DatasetSource("SemEval-2016 Task 6 A (Mohammad et al., 2016)"),
    "semeval_b": DatasetSource("SemEval-2016 Task 6 B (Mohammad et al., 2016)"),
    "nlpcc": DatasetSource("NLPCC-2016 Task 4 A (Xu et al., 2016)"),
    "nlpcc_b": DatasetSource("NLPCC-2016 Task 4 B (Xu et al., 2016)"),
    "pstance": DatasetSource("P-Stance (Li et al., 2021)", is_scored_by_target_mean=True),
    "covid19": DatasetSource("COVID-19-Stance (Glandt et al., 2021)", is_scored_by_target_mean=True),
    "vast": DatasetSource("VAST (Allaway and McKeown, 2020)"),
    "cstance": DatasetSource("C-STANCE subtask A (Zhao et al., 2023)"),
    "mtcsd": DatasetSource("MT-CSD (Niu et al., 2024)", is_scored_by_target_mean=True),
}
# Runs of these versions trained on other files than the official ones.
_PARTIAL_DATA_VERSION_PREFIXES = ("0.1.", "0.2.", "0.3.")
_PARTIAL_DATA_CAVEATS = {
    "vast": "VAST's training file here is a tenth of the official one.",
    "cstance": "C-STANCE's dev file stands in for its official training file.",
}


def get_dataset_source(dataset_name: str, stancelab_version: str) -> DatasetSource | None:
    """Return the source of a data set as that version read it, or None. A suffix such as `(changed)` is ignored."""
    name = dataset_name.partition(" ")[0]
    source = _DATASET_SOURCES.get(name)
    if source and name in _PARTIAL_DATA_CAVEATS and stancelab_version.startswith(_PARTIAL_DATA_VERSION_PREFIXES):
        return replace(source, caveat=_PARTIAL_DATA_CAVEATS[name])
    return source
