"""Runs one experiment: trains, scores, logs, and writes the outputs to the run directory."""

import platform
from contextlib import AbstractContextManager
from importlib.metadata import version
from pathlib import Path

import numpy as np

from stancelab import __version__
from stancelab.configuration.schema import Settings
from stancelab.core.predictions import Predictions
from stancelab.core.records import MemberRecord
from stancelab.datasets.corpus import Corpus
from stancelab.experiment.loggers import Tracker
from stancelab.experiment.pipeline import EvaluationResult, train_and_evaluate
from stancelab.experiment.records import CorpusRecord, PredictionsRecord, RunDetails, RunMetrics
from stancelab.experiment.run_directory import (
    DETAILS_FILE_NAME,
    MODEL_DIRECTORY_NAME,
    PREDICTIONS_FILE_NAME,
    finish_run,
    get_fit_cache_directory,
    register_outputs,
    write_run_file,
)
from stancelab.tables.writer import OutputTable, write_table
from stancelab.training.executor import TrainingContext
from stancelab.utils.hashing import hash_json
from stancelab.utils.runtime import get_cpu_count

# The packages whose versions metrics.json records.
_RECORDED_PACKAGES = (
    "torch",
    "pytorch-lightning",
    "torchmetrics",
    "transformers",
    "tokenizers",
    "numpy",
    "numba",
    "scikit-learn",
    "hydra-core",
)
# By NumPy's names, widest first. NumPy 2.4 replaced the names of x86 extensions by those of microarchitecture levels.
_INSTRUCTION_SET_NAMES = {
    "X86_V4": "AVX512",
    "AVX512_SKX": "AVX512",
    "X86_V3": "AVX2",
    "AVX2": "AVX2",
    "SVE": "SVE",
    "NEON": "NEON",
}


def run_experiment(
    settings: Settings,
    corpus: Corpus,
    run_directory: Path,
    fingerprint: str,
    tracker_context: AbstractContextManager[Tracker],
) -> RunMetrics:
    """Train and score a model on `corpus`, write the run to the locked `run_directory`, and return its metrics."""
    with tracker_context as tracker:
        context = TrainingContext(tracker.log_epoch, get_fit_cache_directory(run_directory, fingerprint))
        result = train_and_evaluate(settings, corpus, context, run_directory)
        register_outputs(run_directory, [MODEL_DIRECTORY_NAME])
        result.model.save(run_directory / MODEL_DIRECTORY_NAME)
        write_predictions(run_directory, result)
        tracker.log_result(result)
    versions = {"stancelab": __version__, "python": platform.python_version()}
    versions |= {package: version(package) for package in _RECORDED_PACKAGES}
    metrics = RunMetrics(
        name=settings.name,
        seed=settings.seed,
        **result.metrics.to_json_dict(),
        data=build_corpus_record(corpus, settings.data.shots),
        versions=versions,
        hardware=_describe_hardware(result.metrics.members),
        fingerprint=fingerprint,
    )
    finish_run(run_directory, metrics)
    return metrics


def write_predictions(run_directory: Path, result: EvaluationResult, sources: list[str] | None = None) -> None:
    """Write predictions.tsv and details.json. `sources` has each row's training target, under `cross_target`."""
    register_outputs(run_directory, [PREDICTIONS_FILE_NAME, DETAILS_FILE_NAME])
    if "test" in result.predictions:
        _write_submission(run_directory / PREDICTIONS_FILE_NAME, result.predictions["test"], sources)
    record_by_split = {
        split: _build_predictions_record(predictions) for split, predictions in result.predictions.items()
    }
    if sources:
        record_by_split = {
            split: record.model_copy(update={"sources": sources}) for split, record in record_by_split.items()
        }
    details = RunDetails(curves=result.curves, predictions_by_split=record_by_split)
    write_run_file(run_directory / DETAILS_FILE_NAME, details, indent=None)


def build_corpus_record(corpus: Corpus, shots: int | None) -> CorpusRecord:
    """Return the hashes and row counts of `corpus`."""
    return CorpusRecord(
        name=corpus.name,
        labelled_hash=corpus.compute_hash(),
        test_hash=hash_json([corpus.test.targets, corpus.test.texts, corpus.test.labels.tolist()]),
        shots=shots,
        checksum_by_file=corpus.checksums,
        label_counts=corpus.count_labels(),
        unlabelled_count=len(corpus.unlabelled),
        unlabelled_hash=hash_json([corpus.unlabelled.targets, corpus.unlabelled.texts]),
        row_counts=corpus.row_counts,
    )


def _replace_tsv_separators(cell: str) -> str:
    """Replace the tabs and line breaks in `cell` with spaces."""
    return " ".join(cell.replace("\t", " ").splitlines())


def _write_submission(path: Path, predictions: Predictions, sources: list[str] | None) -> None:
    """Write `predictions` in the shared tasks' submission format, with one line per post, and any `sources` last."""
    posts = predictions.posts
    columns = {"ID": posts.ids, "Target": posts.targets, "Tweet": posts.texts, "Stance": predictions.predicted_names}
    if sources:
        columns["Source"] = sources
    rows = zip(*columns.values(), strict=True)
    single_line_rows = (list(map(_replace_tsv_separators, row)) for row in rows)
    write_table(path, OutputTable(list(columns), single_line_rows))


def _build_predictions_record(predictions: Predictions) -> PredictionsRecord:
    posts = predictions.posts.clean_texts()
    record = PredictionsRecord(
        ids=posts.ids,
        targets=posts.targets,
        texts=posts.texts,
        gold_labels=posts.labels.tolist(),
        predicted_labels=predictions.probabilities.argmax(1).tolist(),
        probabilities=np.nan_to_num(predictions.probabilities).round(5).tolist(),
    )
    return record.model_copy(update={"contexts": posts.contexts}) if posts.has_context else record


def _get_vector_instruction_set() -> str:
    """Return the widest vector instruction set that NumPy found and may use, such as AVX2."""
    extensions = np.show_config(mode="dicts")["SIMD Extensions"]
    available_names = {*extensions.get("baseline", ()), *extensions.get("found", ())}
    return next(
        (name for numpy_name, name in _INSTRUCTION_SET_NAMES.items() if numpy_name in available_names), "DEFAULT"
    )


def _describe_hardware(members: list[MemberRecord]) -> str:
    cpu_description = f"{get_cpu_count()}-core {platform.machine()} ({_get_vector_instruction_set()})"
    return cpu_description if all(member.device == "cpu" for member in members) else f"one GPU and {cpu_description}"
