"""Coverage of `stancelab estimate`'s intervals under each sampling design, on data sets with real threads and authors.

    python recipes/simulate_designs.py analysis DATA_DIRECTORY
    python recipes/simulate_designs.py workflow DATA_DIRECTORY
    python recipes/simulate_designs.py subsample DATA_DIRECTORY

analysis: clusters, weights, strata and differences. Each trial collects a new file from a data set, and codes a sample
          of it. The truth is the share in the whole data set.
workflow: duplicates, coders who stop early, filtered files and further rounds, through `sample` and the reader of coded
          files. The truth is the share in the file.
subsample: the designs of analysis on larger files, with a subsample predicted against every post predicted.

DATA_DIRECTORY holds MT-CSD's `data_set` directory as mtcsd/, and x-stance's dev set and RuStance as
other/xstance_valid.jsonl and other/rustance.csv. No test set is used.
"""

import argparse
import csv
import json
import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from simulate_shares import distort_probabilities

import stancelab
from stancelab.core.labels import LabelReader
from stancelab.core.posts import Posts
from stancelab.core.predictions import Predictions, softmax
from stancelab.study.analysis_options import AnalysisOptions, compute_per_weights
from stancelab.study.annotation_reader import read_annotations
from stancelab.study.estimation import EstimationPlan
from stancelab.study.grouping import split_by_group
from stancelab.study.post_index import DistinctPosts
from stancelab.study.ppi import LabelledSample, Population, estimate_difference, estimate_shares
from stancelab.study.subsampling import GroupRows, Subsample
from stancelab.tables.columns import Columns
from stancelab.tables.dataframes import convert_in_memory_table
from stancelab.tables.read_options import ReadOptions

SAMPLE_SIZE = 300
INDEPENDENT_FILE_SIZE = 5000
WORKFLOW_POST_COUNT = 1200
SUBSAMPLE_FILE_SIZE = 20_000
SUBSAMPLE_CODED_COUNT = 100
# The other models explain less, so their intervals hardly depend on the subsample.
SUBSAMPLE_MODELS = ("accurate", "original")
TARGET = "Target"
MTCSD_TARGETS = ("Biden", "Bitcoin", "SpaceX", "Tesla", "Trump")


@dataclass(frozen=True)
class DataSet:
    """Labelled posts about one target. Each array has one entry for each post."""

    name: str
    # (posts, labels), one-hot.
    labels: np.ndarray
    cluster_indices: np.ndarray
    stratum_indices: np.ndarray
    weights: np.ndarray
    # (posts, labels), by the name of the model.
    probabilities: dict[str, np.ndarray]


def build_data_set(
    name: str, texts: list[str], labels: list[str], clusters: list[Any], strata: list[Any], weights: Any
) -> DataSet:
    """Cross-validate an SVM with clusters kept in one fold, and derive a better model and worse ones from it."""
    rng = np.random.default_rng(0)
    label_names, label_indices = np.unique(labels, return_inverse=True)
    one_hot_labels = np.eye(len(label_names))[label_indices]
    table = {"text": texts, "stance": labels, "cluster": clusters}
    options = {"labels": label_names.tolist(), "columns": {"group": "cluster"}, "settings": {"trainer.workers": 1}}
    model = stancelab.train(table, model="svm", target=TARGET, **options)
    training_indices = model.training_rows.find_indices(
        model.prepare_posts(Posts.from_texts(texts, [TARGET] * len(texts)))
    )
    svm_probabilities = np.where(
        training_indices[:, None] < 0,
        1 / len(label_names),
        model.training_rows.out_of_fold_probabilities[training_indices],
    )
    cluster_indices = np.unique(clusters, return_inverse=True)[1]
    cluster_bias = rng.normal(size=(cluster_indices.max() + 1, len(label_names)))[cluster_indices]
    accurate_probabilities = softmax(
        np.log(svm_probabilities + 1e-3) + 4 * one_hot_labels + cluster_bias + rng.normal(size=svm_probabilities.shape)
    )
    if weights is None:
        # Likes with a heavy tail, of which posts with the first label get twice as many.
        weights = np.floor(rng.lognormal(1, 1.5, len(texts)) * (1 + one_hot_labels[:, 0]))
    probabilities = {"accurate": accurate_probabilities, **distort_probabilities(svm_probabilities.astype(float), rng)}
    stratum_indices = np.unique(strata, return_inverse=True)[1]
    return DataSet(name, one_hot_labels, cluster_indices, stratum_indices, np.array(weights, float), probabilities)


def load_mtcsd(directory: Path, target: str) -> DataSet:
    """Clusters are threads, strata are depths, and a post's weight is 1 plus the number of replies below it."""
    with (directory / target / "text.csv").open(encoding="utf-8") as file:
        text_by_id = {row["id"]: row["text"] for row in csv.DictReader(file)}
    rows = json.loads((directory / target / "train.json").read_bytes())
    reply_chains = [row["index"] for row in rows]
    descendant_counts = Counter(post_id for reply_chain in reply_chains for post_id in reply_chain)
    return build_data_set(
        "MT-CSD",
        [text_by_id[reply_chain[-1]] for reply_chain in reply_chains],
        [row["stance"] for row in rows],
        [reply_chain[0] for reply_chain in reply_chains],
        [min(max(len(reply_chain), 2), 6) for reply_chain in reply_chains],
        [descendant_counts[reply_chain[-1]] for reply_chain in reply_chains],
    )


def load_data_sets(directory: Path) -> Iterator[DataSet]:
    """Yield each data set. Clusters and strata are authors and topics in x-stance, threads and lengths in RuStance."""
    for target in MTCSD_TARGETS:
        yield load_mtcsd(directory / "mtcsd", target)
    rows = list(map(json.loads, (directory / "other" / "xstance_valid.jsonl").read_bytes().splitlines()))
    columns = ([row[name] for row in rows] for name in ("comment", "label", "author", "topic"))
    yield build_data_set("x-stance", *columns, None)
    with (directory / "other" / "rustance.csv").open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file, delimiter=";"))
    columns = ([row[name] for row in rows] for name in ("Text", "Stance", "Title"))
    yield build_data_set("RuStance", *columns, [min(len(row["Text"]) // 80, 3) for row in rows], None)


@dataclass(frozen=True)
class Design:
    """How a file is collected, sampled and analyzed."""

    collects_clusters: bool = False
    adjusts_for_clusters: bool = False
    is_stratified: bool = False
    # "weight", "per" or "".
    weighting: str = ""
    # Whether the estimate is the largest stratum's shares less those of the others.
    is_difference: bool = False


DESIGNS = {
    "independent posts": Design(),
    "--stratify": Design(is_stratified=True),
    "--weight": Design(weighting="weight"),
    "clusters, ignored": Design(collects_clusters=True),
    "--cluster": Design(collects_clusters=True, adjusts_for_clusters=True),
    "--cluster --difference": Design(collects_clusters=True, adjusts_for_clusters=True, is_difference=True),
    "--cluster --stratify": Design(collects_clusters=True, adjusts_for_clusters=True, is_stratified=True),
    "--cluster --weight": Design(collects_clusters=True, adjusts_for_clusters=True, weighting="weight"),
    "--per": Design(collects_clusters=True, adjusts_for_clusters=True, weighting="per"),
}


def collect_file(
    data_set: DataSet, design: Design, rng: np.random.Generator, min_row_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Draw posts, or as many clusters as the data set has, with replacement. Return row indices and cluster IDs.

    The clusters' posts are repeated until there are `min_row_count`.
    """
    if not design.collects_clusters:
        row_count = max(INDEPENDENT_FILE_SIZE, min_row_count)
        return rng.integers(len(data_set.labels), size=row_count), np.arange(row_count)
    clusters = split_by_group(data_set.cluster_indices, data_set.cluster_indices.max() + 1)
    drawn_clusters = [clusters[index] for index in rng.integers(len(clusters), size=len(clusters))]
    cluster_ids = np.repeat(np.arange(len(clusters)), list(map(len, drawn_clusters)))
    repeat_count = min_row_count // len(cluster_ids) + 1
    return np.repeat(np.concatenate(drawn_clusters), repeat_count), np.repeat(cluster_ids, repeat_count)


def draw_expansion_weights(stratum_indices: np.ndarray, sample_size: int, rng: np.random.Generator) -> np.ndarray:
    """Draw equally many rows of each stratum. Return each row's inverse inclusion probability, or 0 if not drawn."""
    row_indices_by_stratum = [
        row_indices for row_indices in split_by_group(stratum_indices, stratum_indices.max() + 1) if len(row_indices)
    ]
    weights = np.zeros(len(stratum_indices))
    remaining_count = sample_size
    for position, row_indices in enumerate(sorted(row_indices_by_stratum, key=len)):
        draw_count = min(remaining_count // (len(row_indices_by_stratum) - position), len(row_indices))
        weights[rng.choice(row_indices, draw_count, replace=False)] = len(row_indices) / draw_count
        remaining_count -= draw_count
    return weights


def get_analysis_weights(design: Design, likes: np.ndarray, cluster_ids: np.ndarray) -> np.ndarray:
    """Return the weights that the design gives to posts with these likes and clusters."""
    if design.weighting == "per":
        return compute_per_weights(cluster_ids)
    return likes if design.weighting == "weight" else np.ones(len(likes))


@dataclass(frozen=True)
class CodedFile:
    """A collected file and its coded sample."""

    # For each row of the file: its row in the data set, and its cluster, or None if the design ignores clusters.
    source_indices: np.ndarray
    cluster_ids: np.ndarray | None
    # One group, or the two of a difference.
    groups: list[GroupRows]
    true_value: np.ndarray

    @classmethod
    def draw(
        cls, data_set: DataSet, design: Design, min_row_count: int, sample_size: int, rng: np.random.Generator
    ) -> "CodedFile":
        """Collect a file of at least `min_row_count` rows, and code `sample_size` of them."""
        source_indices, cluster_ids = collect_file(data_set, design, rng, min_row_count)
        stratum_indices = data_set.stratum_indices[source_indices] * design.is_stratified
        expansion_weights = draw_expansion_weights(stratum_indices, sample_size, rng)
        weights = get_analysis_weights(design, data_set.weights[source_indices], cluster_ids)
        true_weights = get_analysis_weights(design, data_set.weights, data_set.cluster_indices)
        is_in_largest_stratum = data_set.stratum_indices == np.bincount(data_set.stratum_indices).argmax()
        group_masks = [np.ones(len(is_in_largest_stratum), bool)]
        if design.is_difference:
            group_masks = [is_in_largest_stratum, ~is_in_largest_stratum]
        groups = []
        for mask in group_masks:
            row_indices = np.flatnonzero(mask[source_indices])
            indices = np.flatnonzero(expansion_weights[row_indices])
            labels = data_set.labels[source_indices[row_indices[indices]]]
            sample = LabelledSample(indices, labels, expansion_weights[row_indices[indices]], np.ones(len(indices)))
            groups.append(GroupRows(row_indices, weights[row_indices], sample))
        true_shares = [np.average(data_set.labels[mask], 0, true_weights[mask]) for mask in group_masks]
        true_value = true_shares[0] - true_shares[1] if design.is_difference else true_shares[0]
        return cls(source_indices, cluster_ids if design.adjusts_for_clusters else None, groups, true_value)

    def measure_intervals(self, probabilities: np.ndarray, subsample: Subsample | None = None) -> np.ndarray:
        """Return whether each label's interval holds the truth, and that interval's width."""
        estimates = []
        for row_indices, weights, sample in self.groups:
            clusterings = [] if self.cluster_ids is None else [self.cluster_ids[row_indices]]
            population = Population(weights, probabilities[row_indices], clusterings)
            if subsample and len(sample.indices):
                population = subsample.apply_design(population, row_indices)
            estimates.append(estimate_shares(population, sample))
        lower_bounds, upper_bounds = estimate_difference(*estimates)[1:] if estimates[1:] else estimates[0].interval
        is_covered = (lower_bounds <= self.true_value) & (self.true_value <= upper_bounds)
        return np.array([is_covered, upper_bounds - lower_bounds])


def run_analysis_trial(data_set: DataSet, design: Design, rng: np.random.Generator) -> Iterator[tuple[str, np.ndarray]]:
    """Yield each model's name, with whether each label's interval holds the truth, and that interval's width."""
    file = CodedFile.draw(data_set, design, 0, SAMPLE_SIZE, rng)
    for name, probabilities in data_set.probabilities.items():
        yield name, file.measure_intervals(probabilities[file.source_indices])


def run_subsample_trial(data_set: DataSet, design: Design, rng: np.random.Generator) -> Iterator[np.ndarray]:
    """Yield for each model, by label: coverage with all posts and with a subsample, the widths' ratio, and its size."""
    file = CodedFile.draw(data_set, design, SUBSAMPLE_FILE_SIZE, SUBSAMPLE_CODED_COUNT, rng)
    all_indices = np.arange(len(file.source_indices))
    coded_row_indices = np.concatenate([group.row_indices[group.sample.indices] for group in file.groups])
    distinct_posts = DistinctPosts(all_indices, all_indices, np.ones_like(all_indices))
    pilot = Subsample.draw_pilot(distinct_posts, rng.random(len(all_indices)), coded_row_indices, file.groups)
    for name in SUBSAMPLE_MODELS:
        probabilities = data_set.probabilities[name][file.source_indices]
        subsample = pilot.extend_selection(file.groups, probabilities)
        full_coverage, full_widths = file.measure_intervals(probabilities)
        coverage, widths = file.measure_intervals(probabilities, subsample)
        yield np.array(
            [full_coverage, coverage, widths / full_widths, np.full(len(widths), subsample.is_selected.sum())]
        )


def simulate_subsampling(data_sets: list[DataSet], trial_count: int) -> None:
    """Print a row for each design and model, over all labels and `trial_count` trials of each of `data_sets`."""
    print("Coverage is with every post predicted, and then with a subsample. The increase in width is the mean, the")
    print("highest mean of a data set and label, and the 95th percentile of single intervals. All are in percent.")
    print(f"{'':34} all posts  subsample   mean  highest   95th  predicted")
    for design_name, design in DESIGNS.items():
        rng = np.random.default_rng(0)
        results = [
            np.array([list(run_subsample_trial(data_set, design, rng)) for _ in range(trial_count)])
            for data_set in data_sets
        ]
        # The labels of all data sets share the last axis.
        for model_name, model_results in zip(
            SUBSAMPLE_MODELS, np.concatenate(results, 3).transpose(1, 2, 0, 3), strict=True
        ):
            full_coverage, coverage, width_ratios, predicted_counts = model_results
            increases = 100 * (width_ratios - 1)
            print(
                f"{design_name:24}{model_name:10} {100 * full_coverage.mean():9.1f} {100 * coverage.mean():10.1f} "
                f"{increases.mean():6.1f} {increases.mean(0).max():8.1f} {np.percentile(increases, 95):6.1f} "
                f"{predicted_counts.mean():10,.0f}",
                flush=True,
            )


Table = list[dict[str, Any]]
# Returns the file to estimate on, and each coder's rows.
Workflow = Callable[[Table, int], tuple[Table, list[Table]]]


def simulate_early_stopping(posts: Table, seed: int) -> tuple[Table, list[Table]]:
    """Simulate three coders: one finishes, one stops halfway, and one stops after a fifth."""
    rows = stancelab.sample(posts, SAMPLE_SIZE, coders=3, overlap=30, seed=seed)
    workbooks = [[row for row in rows if row["coder"] == f"coder-{coder_number}"] for coder_number in (1, 2, 3)]
    return posts, [workbook[: len(workbook) // divisor] for workbook, divisor in zip(workbooks, (1, 2, 5), strict=True)]


def simulate_subgroup_round(posts: Table, seed: int) -> tuple[Table, list[Table]]:
    """Simulate a second round that is drawn from a file of one stratum."""
    subgroup = [row for row in posts if row["stratum"] == 0]
    return posts, [stancelab.sample(posts, 200, seed=seed), stancelab.sample(subgroup, 100, seed=seed)]


WORKFLOWS: dict[str, Workflow] = {
    "retweets": lambda posts, seed: (posts, [stancelab.sample(posts, SAMPLE_SIZE, seed=seed)]),
    "coders stop early": simulate_early_stopping,
    "filtered after the draw": lambda posts, seed: (posts[::2], [stancelab.sample(posts, SAMPLE_SIZE, seed=seed)]),
    "a stratified second round": lambda posts, seed: (
        posts,
        [stancelab.sample(posts, SAMPLE_SIZE // 2, seed=seed, stratify=stratify) for stratify in (None, "stratum")],
    ),
    "a second round of a subgroup": simulate_subgroup_round,
}


def run_workflow_trial(
    data_set: DataSet, workflow: Workflow, model: stancelab.StanceModel, rng: np.random.Generator
) -> Iterator[tuple[str, np.ndarray]]:
    """Yield results like `run_analysis_trial`, on a file in which each post has a heavy-tailed number of retweets."""
    source_indices = rng.integers(len(data_set.labels), size=WORKFLOW_POST_COUNT)
    copy_counts = np.minimum(rng.zipf(2.2, len(source_indices)), WORKFLOW_POST_COUNT // 2)
    posts = [
        {"target": TARGET, "text": f"Post {index}", "stratum": int(data_set.stratum_indices[source_indices[index]])}
        for index in rng.permutation(np.repeat(np.arange(len(source_indices)), copy_counts))
    ]
    posts, workbooks = workflow(posts, int(rng.integers(10**6)))
    source_index_by_text = {f"Post {index}": row for index, row in enumerate(source_indices)}
    for workbook in workbooks:
        for row in workbook:
            row["stance"] = model.labels[data_set.labels[source_index_by_text[row["text"]]].argmax()]
    annotation_set = read_annotations(workbooks, ReadOptions(), LabelReader(model.label_set))
    columns = Columns(convert_in_memory_table(posts, "the posts"), ReadOptions())
    plan = EstimationPlan.from_table(model, annotation_set, columns, [], AnalysisOptions(), None)
    row_indices = [source_index_by_text[post["text"]] for post in posts]
    true_value = data_set.labels[row_indices].mean(0)
    all_posts = Posts.from_texts([post["text"] for post in posts], [TARGET] * len(posts))
    for name, probabilities in data_set.probabilities.items():
        predictions = Predictions(all_posts, probabilities[row_indices], model.label_set)
        estimate = plan.build_estimate(lambda _, chunk=predictions: [chunk], predict_all=True)
        lower_bounds, upper_bounds = estimate.overall_groups[0].shares.interval
        yield name, np.array([(lower_bounds <= true_value) & (true_value <= upper_bounds), upper_bounds - lower_bounds])


def simulate_design(name: str, data_set: DataSet, trial_count: int) -> dict[str, list[np.ndarray]]:
    """Return each model's coverage and width in each trial."""
    rng = np.random.default_rng(0)
    label_names = [f"label {index}" for index in range(data_set.labels.shape[1])]
    if name in WORKFLOWS:
        # The model only supplies the label names and the target. The probabilities come from the data set.
        table = {"text": [f"Example {index}" for index in range(2 * len(label_names))], "stance": 2 * label_names}
        model = stancelab.train(table, model="majority", target=TARGET, labels=label_names)
    trial_results_by_model = defaultdict(list)
    for _ in range(trial_count):
        if name in WORKFLOWS:
            trial = run_workflow_trial(data_set, WORKFLOWS[name], model, rng)
        else:
            trial = run_analysis_trial(data_set, DESIGNS[name], rng)
        for model_name, coverage_and_width in trial:
            trial_results_by_model[model_name].append(coverage_and_width)
    return trial_results_by_model


def main() -> None:
    """Print a row for each design and data set."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("simulation", choices=("analysis", "workflow", "subsample"))
    parser.add_argument("data_directory", type=Path)
    parser.add_argument(
        "--trials",
        type=int,
        help="for each data set, shared by its targets (default: 2000; workflow: 300; subsample: 100 for each target)",
    )
    arguments = parser.parse_args()
    logging.getLogger("stancelab").setLevel(logging.ERROR)
    if arguments.simulation == "subsample":
        simulate_subsampling(list(load_data_sets(arguments.data_directory)), arguments.trials or 100)
        return
    trial_count = arguments.trials or (2000 if arguments.simulation == "analysis" else 300)
    data_sets = defaultdict(list)
    for data_set in load_data_sets(arguments.data_directory):
        data_sets[data_set.name].append(data_set)

    print("Coverage is the mean, the lowest of a model, and the lowest of a model and label. Widths are in points.")
    print(f"{'':40} coverage  model  label  width: accurate    svm  noise")
    for name in DESIGNS if arguments.simulation == "analysis" else WORKFLOWS:
        for data_set_name, target_data_sets in data_sets.items():
            results_by_target = [
                simulate_design(name, data_set, trial_count // len(target_data_sets)) for data_set in target_data_sets
            ]
            means_by_model = {
                model_name: 100
                * np.mean([trial_results_by_model[model_name] for trial_results_by_model in results_by_target], (0, 1))
                for model_name in results_by_target[0]
            }
            coverage = np.array([mean[0] for mean in means_by_model.values()])
            widths = " ".join(
                f"{means_by_model[model_name][1].mean():6.1f}" for model_name in ("accurate", "original", "noise")
            )
            statistics = f"{coverage.mean():8.1f} {coverage.mean(1).min():6.1f} {coverage.min():6.1f} {widths:>30}"
            print(f"{name:30}{data_set_name:10} {statistics}", flush=True)


if __name__ == "__main__":
    main()
