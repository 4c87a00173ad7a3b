"""Batch prediction over a table: one pass validates every row, and a second streams the predictions in chunks."""

import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from stancelab.core.posts import Posts, clean_text
from stancelab.core.predictions import PredictionFailure, Predictions
from stancelab.core.predictor import LoadOptions
from stancelab.datasets.codebook import read_codebook
from stancelab.errors import StanceError, format_list
from stancelab.inference.failures import FailureCounter
from stancelab.inference.inputs import InputRow, iterate_input_rows
from stancelab.inference.language_routing import LanguageRouter
from stancelab.inference.prediction_cache import cache_predictions
from stancelab.inference.stance_model import StanceModel
from stancelab.tables.columns import Columns
from stancelab.tables.read_options import ReadOptions, format_column_option_advice
from stancelab.tables.reader import open_table
from stancelab.tables.table import NumberedRow
from stancelab.tables.target_expansion import detect_label_column_targets, repeat_rows_for_targets
from stancelab.text.language import resolve_language, take_systematic_sample
from stancelab.utils.console import Progress, log
from stancelab.utils.runtime import get_cpu_count

ZERO_SHOT = "zero-shot"
LANGUAGE_OPTION = "--language"
_ZERO_SHOT_ENCODER = "nli"
_CONTEXT_OPTIONS = "--context-column or --parent-column"
# A chunk ends at the first limit that it exceeds: the length of its texts, or the memory of all its cells.
_MAX_CHUNK_CHARACTERS = 4_000_000
_MAX_CHUNK_BYTES = 30_000_000
_ROW_OVERHEAD_BYTES = 400
_SLOW_MODEL_ROWS_PER_CORE = 128
_SLOW_MODEL_ROWS_PER_GPU = 4096

# Called with each chunk of rows before any prediction. It raises `StanceError` to reject them.
RowValidator = Callable[[list[NumberedRow]], None]


class TablePredictions(NamedTuple):
    """`Predictions` of a whole table, without its texts."""

    probabilities: np.ndarray
    failures: dict[int, PredictionFailure]


def iterate_chunks(
    input_rows: Iterable[InputRow], max_rows: int | None = None
) -> Iterator[tuple[list[NumberedRow], Posts]]:
    """Yield the table rows and the posts of consecutive chunks, each bounded in memory and by `max_rows`."""
    rows: list[NumberedRow] = []
    texts: list[str] = []
    targets: list[str] = []
    contexts: list[str] = []
    character_count = 0
    byte_count = 0
    for row, text, target, context in input_rows:
        _, cells = row
        rows.append(row)
        texts.append(text)
        targets.append(target)
        contexts.append(context)
        character_count += len(text) + len(context)
        byte_count += sum(map(sys.getsizeof, cells)) + _ROW_OVERHEAD_BYTES
        if character_count > _MAX_CHUNK_CHARACTERS or byte_count > _MAX_CHUNK_BYTES or len(rows) == max_rows:
            yield rows, Posts.from_texts(texts, targets, contexts=contexts)
            rows = []
            texts = []
            targets = []
            contexts = []
            character_count = 0
            byte_count = 0
    if rows:
        yield rows, Posts.from_texts(texts, targets, contexts=contexts)


def _sample_input_rows(columns: Columns) -> Iterator[InputRow]:
    return iterate_input_rows(columns, take_systematic_sample(columns.table.iterate_rows()))


def get_max_chunk_rows(model: StanceModel, device: str) -> int | None:
    """Return the maximum number of rows in a chunk, or None for no limit.

    A slow model gets small chunks, so that progress is reported often and a killed job loses little work.
    """
    if not model.is_slow:
        return None
    return _SLOW_MODEL_ROWS_PER_CORE * get_cpu_count() if device == "cpu" else _SLOW_MODEL_ROWS_PER_GPU


@dataclass
class PredictionJob:
    """A model and the open table whose rows it predicts. `validate` sets `row_count` and `training_row_indices`."""

    model: StanceModel
    columns: Columns
    device: str
    row_count: int = 0
    # The zero-based indices of the table's rows that the model was trained on.
    training_row_indices: set[int] = field(default_factory=set)
    failure_counter: FailureCounter = field(default_factory=FailureCounter)

    def validate(self, validate_rows: RowValidator | None, language: str | None = None) -> None:
        """Validate every row's target and the table's language, and find the rows that the model was trained on."""
        sample = take_systematic_sample(self._iterate_validated_posts(validate_rows))
        self._resolve_model(Posts.from_texts([text for text, _ in sample], [target for _, target in sample]), language)

    def validate_sample(self, language: str | None = None) -> None:
        """Validate the table's language, from a sample of its rows. That suffices for `predict_rows`."""
        sample_posts = Posts()
        for rows, posts in iterate_chunks(_sample_input_rows(self.columns)):
            self._match_targets(rows, posts)
            sample_posts += posts
        self._resolve_model(sample_posts, language)

    def _resolve_model(self, posts: Posts, language: str | None) -> None:
        self.model = self.model.resolve_model_for_language(posts, language, LANGUAGE_OPTION)
        self.model.warn_about_context(self.columns.has_context(), _CONTEXT_OPTIONS)

    def _iterate_validated_posts(self, validate_rows: RowValidator | None) -> Iterator[tuple[str, str]]:
        """Yield each row's text and target once its chunk is validated."""
        for rows, posts in iterate_chunks(iterate_input_rows(self.columns)):
            canonical_by_target = self._match_targets(rows, posts)
            canonical_targets = [canonical_by_target.get(target, "") for target in posts.targets]
            training_indices = self.model.training_rows.find_indices(replace(posts, targets=canonical_targets))
            self.training_row_indices.update((self.row_count + np.flatnonzero(training_indices >= 0)).tolist())
            self.row_count += len(rows)
            if validate_rows:
                validate_rows(rows)
            yield from zip(posts.texts, posts.targets, strict=True)

    def _match_targets(self, rows: list[NumberedRow], posts: Posts) -> dict[str, str]:
        """Map each target that has a text to the model's canonical name for it."""
        canonical_by_target: dict[str, str] = {}
        for (line_number, _), text, target in zip(rows, posts.texts, posts.targets, strict=True):
            if target not in canonical_by_target and clean_text(text):
                try:
                    canonical_by_target[target] = self.model.match_target(target)
                except StanceError as error:
                    raise StanceError(f"{self.columns.table.source}, line {line_number}: {error}") from error
        return canonical_by_target

    def predict_chunks(self, max_rows: int | None = None) -> Iterator[tuple[list[NumberedRow], Predictions]]:
        """Yield each chunk's rows and predictions. The list of rows is cleared when the next chunk is requested."""
        yield from self._predict_input_rows(iterate_input_rows(self.columns), self.row_count, max_rows)
        self.failure_counter.report(LANGUAGE_OPTION)

    def predict_rows(self, row_indices: np.ndarray) -> Iterator[Predictions]:
        """Yield the predictions of the rows at the ascending `row_indices`, in chunks.

        If any of them fails, it then reports all failures so far, and raises `StanceError` if a server failed on most.
        """
        previous_failure_count = self.failure_counter.failure_count
        row_mask = np.zeros(row_indices[-1] + 1, bool)
        row_mask[row_indices] = True
        input_rows = iterate_input_rows(self.columns, compress(self.columns.table.iterate_rows(), row_mask.tolist()))
        for _, predictions in self._predict_input_rows(input_rows, len(row_indices)):
            yield predictions
        if self.failure_counter.failure_count > previous_failure_count:
            self.failure_counter.report(LANGUAGE_OPTION)

    def _predict_input_rows(
        self, input_rows: Iterable[InputRow], row_count: int, max_rows: int | None = None
    ) -> Iterator[tuple[list[NumberedRow], Predictions]]:
        max_rows = max_rows or get_max_chunk_rows(self.model, self.device)
        with Progress("Labelling", row_count) as progress, cache_predictions(self.model, self.device) as predict:
            for rows, posts in iterate_chunks(input_rows, max_rows):
                predictions, cache_hit_count = predict(posts)
                self.failure_counter.add(predictions.probabilities, predictions.failures)
                yield rows, predictions
                progress.skip(cache_hit_count)
                progress.update(len(rows) - cache_hit_count)
                rows.clear()  # Otherwise two chunks would be in memory at the same time.

    def predict_all(self) -> TablePredictions:
        """Return the whole table's probabilities, and its failures by row index, for `iterate_precomputed_chunks`."""
        return concatenate_predictions(
            (predictions for _, predictions in self.predict_chunks()), len(self.model.labels)
        )

    def iterate_precomputed_chunks(
        self, predictions: TablePredictions, max_rows: int | None = None
    ) -> Iterator[tuple[list[NumberedRow], Predictions]]:
        """Yield the same as `predict_chunks`, from predictions that are already computed."""
        probabilities, failures = predictions
        start_index = 0
        for rows, posts in iterate_chunks(iterate_input_rows(self.columns), max_rows):
            end_index = start_index + len(rows)
            chunk_failures = {
                index - start_index: failures[index] for index in range(start_index, end_index) if index in failures
            }
            yield rows, Predictions(posts, probabilities[start_index:end_index], self.model.label_set, chunk_failures)
            start_index = end_index


def concatenate_predictions(chunks: Iterable[Predictions], label_count: int) -> TablePredictions:
    """Return the probabilities of consecutive chunks, and their failures by row index. The texts are discarded."""
    probabilities = [np.empty((0, label_count))]
    failures: dict[int, PredictionFailure] = {}
    start_index = 0
    for chunk in chunks:
        probabilities.append(chunk.probabilities)
        failures |= {start_index + index: failure for index, failure in chunk.failures.items()}
        start_index += len(chunk.posts)
    return TablePredictions(np.concatenate(probabilities), failures)


def _create_zero_shot_model(
    columns: Columns, device: str, explicit_language: str | None, count_routes: bool
) -> StanceModel:
    """Return a model with the encoder of `explicit_language`, or else with that of each post's language."""
    input_rows = iterate_input_rows(columns)
    raw_texts = [] if explicit_language else take_systematic_sample(text for _, text, _, _ in input_rows if text)
    language, message = resolve_language(list(map(clean_text, raw_texts)), explicit_language, LANGUAGE_OPTION)
    log.info("%s", message)
    read_options = columns.read_options
    labels = None if isinstance(read_options.labels, Mapping) else read_options.labels
    create_model = partial(
        StanceModel.zero_shot, _ZERO_SHOT_ENCODER, device=device, labels=labels, codebook=read_options.codebook
    )
    if explicit_language:
        return create_model(language)
    router = LanguageRouter.from_encoder_role(_ZERO_SHOT_ENCODER, language)
    routes = (router.route_post(text, context) for _, text, _, context in iterate_input_rows(columns) if text)
    if count_routes:
        route_counts = Counter(routes)
        is_mixed = bool(route_counts.keys() - {router.default_route})
        counts_text = ", ".join(f"{count:,} {route}" for route, count in route_counts.most_common())
        description = f"Rows by the language of their encoder: {counts_text}."
    else:
        is_mixed = any(route != router.default_route for route in routes)
        description = "Each row gets the encoder of its own language."
    if not is_mixed:
        return create_model(language)
    log.info("%s To use one encoder for all rows, set %s.", description, LANGUAGE_OPTION)
    return StanceModel.from_router(router, create_model)


def is_zero_shot(model_source: Any) -> bool:
    """Return whether `model_source` is the keyword `zero-shot`, and not an existing path of that name."""
    return model_source == ZERO_SHOT and not Path(ZERO_SHOT).exists()


def _get_default_targets(model: StanceModel | None, columns: Columns) -> list[str]:
    """Return the targets for a table that names none: a codebook's, or else those of its label columns."""
    if model and len(model.trained_targets) == 1:
        return []
    codebook = columns.read_options.codebook
    if codebook and (listed_targets := list(read_codebook(codebook).descriptions)):
        return listed_targets
    if model is None:
        return detect_label_column_targets(columns)
    return list(filter(model.accepts_target, model.label_set.descriptions or detect_label_column_targets(columns)))


def _require_target(model: StanceModel | None, columns: Columns) -> None:
    """Raise `StanceError` if the rows have no target, or if `model` does not accept an explicit target."""
    explicit_targets = columns.read_options.explicit_targets
    is_single_target_model = model is not None and len(model.trained_targets) == 1
    if not explicit_targets and not columns.find_column("target") and not is_single_target_model:
        targets_hint = f" The model's targets are {format_list(model.targets)}." if model and model.targets else ""
        raise StanceError(
            f"{columns.table.source} has no target column: "
            f"pass --target NAME, once for each target.{targets_hint} {format_column_option_advice('target')}"
        )
    if model:
        for target in explicit_targets:
            model.match_target(target)


@contextmanager
def open_prediction_job(
    model_source: Any,
    table_source: Any,
    read_options: ReadOptions,
    load_options: LoadOptions = LoadOptions(),  # noqa: B008
    validate_rows: RowValidator | None = None,
    language: str | None = None,
    scan_rows: bool = True,
) -> Iterator[PredictionJob]:
    """Load the model, open and validate the table, and yield their `PredictionJob`.

    Args:
        model_source: A `StanceModel`, its directory, or `zero-shot`, which uses the labels and the codebook of
            `read_options`.
        table_source: The path of the posts, or an in-memory table.
        read_options: How to read the table.
        load_options: The device, the trusted modules and the server URL.
        validate_rows: An additional check on each chunk of rows.
        language: The language of the posts. None identifies it from the texts.
        scan_rows: False skips the pass over every row, for a caller that validates them and uses only `predict_rows`.
    """
    model = model_source if isinstance(model_source, StanceModel) else None
    if model is None and not is_zero_shot(model_source):
        model = StanceModel.load(model_source, load_options.device, trust=load_options.trust, url=load_options.url)
    if model:
        read_options = read_options.apply_hints(model.column_hints)
    with open_table(table_source, read_options, "the table of posts") as table:
        columns = Columns(table, read_options)
        columns.require_column("text")
        repeat_rows_for_targets(columns, _get_default_targets(model, columns))
        _require_target(model, columns)
        for role in ("target", "context", "parent"):
            columns.find_column(role)
        log.info("%s", columns.describe_roles())
        if model is None:
            model = _create_zero_shot_model(columns, load_options.device, language, count_routes=scan_rows)
        job = PredictionJob(model, columns, load_options.device)
        if scan_rows:
            job.validate(validate_rows, language)
        else:
            job.validate_sample(language)
        yield job
