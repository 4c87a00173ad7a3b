"""Score the recommended models on every data set, and print the tables of docs/results.md. Run it again to resume."""

import argparse
import json
import sys
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np

import stancelab
from stancelab import cli
from stancelab.core.posts import Posts
from stancelab.datasets.loading import load_corpus
from stancelab.datasets.settings import DataSettings
from stancelab.tables.writer import OutputTable, write_table

OUTPUT_DIRECTORY = Path("multirun/results")
OVERRIDES_BY_MODEL = {
    "zero-shot": ["experiment=best", "data.shots=0"],
    "zero_shot": ["experiment=zero_shot"],
    "best": ["experiment=best"],
    "fast": ["experiment=fast"],
    "svm": ["model=svm"],
    "tan": ["model=tan"],
    "lstm": ["model=lstm"],
}
# Their official score is the mean over targets. Their large training sets are subsampled for the encoder models.
TARGET_MEAN_DATASETS = ("pstance", "covid19")
UNSEEN_TARGET_DATASETS = ("semeval_b", "nlpcc_b", "vast", "cstance", "xstance")
DATASET_NAMES = ("semeval", "nlpcc", *TARGET_MEAN_DATASETS, *UNSEEN_TARGET_DATASETS)


def write_sample(name: str, posts: Posts, row_count: int) -> Path:
    """Write a fixed random sample of `posts` to NAME.tsv, and return its path."""
    posts = posts.select_rows(np.sort(np.random.default_rng(0).permutation(len(posts))[:row_count]))
    label_names = np.array(["FAVOR", "AGAINST", "NONE"])[posts.labels].tolist()
    path = OUTPUT_DIRECTORY / f"{name}.tsv"
    write_table(
        path, OutputTable(["Target", "Text", "Stance"], zip(posts.targets, posts.texts, label_names, strict=True))
    )
    return path


def prepare_xstance(xstance_path: str) -> list[str]:
    """Split x-stance by the parity of its question IDs, and return the overrides that select the splits."""
    columns = {"target": "question", "group": "question_id"}
    posts = load_corpus(DataSettings(train=[xstance_path], columns=columns)).train
    is_test = np.array(posts.groups, int) % 2 == 1
    return [
        "data=custom",
        f"data.train={write_sample('xstance-train', posts.filter_rows(~is_test), 800)}",
        f"data.test={write_sample('xstance-test', posts.filter_rows(is_test), 1000)}",
        "data.labels=[FAVOR,AGAINST]",
        "metric=macro_f1",
        "cv.unseen_targets=true",
    ]


def prepare_cstance_sample(train_row_count: int, dev_row_count: int) -> list[str]:
    """Write samples of C-STANCE's training and dev sets, and return the overrides that select them."""
    corpus = load_corpus(DataSettings(name="cstance"))
    return [
        "data=cstance",
        f"+data.train={write_sample('cstance-train', corpus.train, train_row_count)}",
        f"+data.dev={write_sample('cstance-dev', corpus.dev, dev_row_count)}",
    ]


def prepare_dataset(dataset_name: str, arguments: argparse.Namespace) -> list[str]:
    """Write the splits that a data set needs, and return the overrides that select it."""
    if dataset_name == "xstance":
        return prepare_xstance(arguments.xstance)
    if dataset_name == "cstance" and arguments.cstance_rows:
        return prepare_cstance_sample(*arguments.cstance_rows)
    if dataset_name != "vast":
        return [f"data={dataset_name}"]
    corpus = load_corpus(DataSettings(name=dataset_name))
    unseen_target_posts = corpus.test.filter_rows(corpus.test_subset_masks["unseen targets"])
    return ["data=vast", f"+data.test={write_sample('vast-test', unseen_target_posts, len(unseen_target_posts))}"]


def compute_table_cell(dataset_name: str, data_overrides: list[str], model_name: str, run_suffix: str) -> str:
    """Train a model and return its formatted test score, or "" if the model does not apply to the data set."""
    inapplicable_model = "lstm" if dataset_name in UNSEEN_TARGET_DATASETS else "zero_shot"
    if model_name == inapplicable_model:
        return ""
    run_directory = OUTPUT_DIRECTORY / f"{dataset_name}-{model_name}{run_suffix}"
    overrides = [*data_overrides, *OVERRIDES_BY_MODEL[model_name]]
    if dataset_name in TARGET_MEAN_DATASETS and model_name in ("best", "fast"):
        overrides.append("data.shots=500")
    with redirect_stdout(sys.stderr):
        cli.main(["train", *overrides, "logger=none", f"hydra.run.dir={run_directory}"])
    metrics = json.loads((run_directory / "metrics.json").read_bytes())
    score_key = metrics["metric"]
    if dataset_name in TARGET_MEAN_DATASETS:
        score_key += "_target_mean"
    return f"{metrics['test'][score_key]:.1f}"


def score_single_target_models(shots: int | None, seed: int, targets: list[str]) -> float:
    """Train `best` on each SemEval target separately, and return the mean test F_avg."""
    scores = []
    for target in targets:
        settings = {
            "data": "semeval",
            "data.shots": shots,
            "data.train_targets": [target],
            "data.test_targets": [target],
        }
        model = stancelab.train(None, experiment="best", seed=seed, settings=settings)
        scores.append(model.metrics["test"]["f_avg"])
    return float(np.mean(scores))


def print_few_shot_curve() -> None:
    """Print the mean and standard deviation over seeds for each number of shots."""
    targets = list(dict.fromkeys(load_corpus(DataSettings(name="semeval")).train.targets))
    for shots in (0, 10, 30, 100, None):
        seed_count = 5 if shots else 1
        scores = [score_single_target_models(shots, seed, targets) for seed in range(seed_count)]
        print(f"| {'all' if shots is None else shots} | {np.mean(scores):.1f} ± {np.std(scores):.1f} |", flush=True)


def main() -> None:
    """Print a row for each data set, and a column for each model."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", nargs="*", choices=DATASET_NAMES, default=DATASET_NAMES)
    parser.add_argument("--models", nargs="+", choices=OVERRIDES_BY_MODEL, default=list(OVERRIDES_BY_MODEL))
    parser.add_argument("--xstance", default="valid.jsonl", help="x-stance's dev file")
    parser.add_argument(
        "--cstance-rows", nargs=2, type=int, default=[], metavar=("TRAIN", "DEV"), help="train on a sample of C-STANCE"
    )
    parser.add_argument("--curve", action="store_true", help="also print the few-shot curve of best on SemEval")
    arguments = parser.parse_args()
    print(f"| Data | {' | '.join(arguments.models)} |")
    for dataset_name in arguments.data:
        data_overrides = prepare_dataset(dataset_name, arguments)
        sample_sizes = arguments.cstance_rows if dataset_name == "cstance" else []
        run_suffix = "".join(f"-{row_count}" for row_count in sample_sizes)
        cells = [
            compute_table_cell(dataset_name, data_overrides, model_name, run_suffix) for model_name in arguments.models
        ]
        print(f"| {dataset_name} | {' | '.join(cells)} |", flush=True)
    if arguments.curve:
        print_few_shot_curve()


if __name__ == "__main__":
    main()
