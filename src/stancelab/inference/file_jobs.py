"""Labels uploaded files in the background, as `predict` does, while the model goes on serving other callers."""

import logging
import re
import secrets
import shutil
import threading
from collections.abc import Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextvars import ContextVar, copy_context
from dataclasses import dataclass, field, replace
from enum import StrEnum
from itertools import chain, islice
from pathlib import Path
from typing import Any, TypeVar

from stancelab.core.posts import clean_text
from stancelab.core.predictor import LoadOptions
from stancelab.errors import NotFoundError, OverloadError, StanceError, get_first_line
from stancelab.inference.batch_prediction import PredictionJob, concatenate_predictions, open_prediction_job
from stancelab.inference.inputs import iterate_input_rows
from stancelab.inference.model_worker import ModelWorker
from stancelab.inference.output_table import PredictionTable
from stancelab.inference.stance_model import StanceModel
from stancelab.tables.excel_writer import check_excel_limits
from stancelab.tables.read_options import ReadOptions
from stancelab.tables.writer import write_table
from stancelab.text.language import count_languages, get_dominant_language, take_systematic_sample
from stancelab.utils.console import log

Item = TypeVar("Item")

MAX_UNFINISHED_JOBS = 8
# Beyond this, the oldest finished job and its output are removed.
MAX_JOBS = 32
# The reader needs a file's suffixes, as in .jsonl.gz. No other part of an upload's name reaches a path.
_SUFFIXES_PATTERN = re.compile(r"(?:\.[A-Za-z0-9]{1,8}){0,2}\Z")
# An explanation takes up to 40 further predictions.
_EXPLANATION_COST_FACTOR = 16


class JobState(StrEnum):
    """The stages of a job, in order. It ends as DONE or FAILED."""

    WAITING = "waiting"
    READING = "reading"
    LABELLING = "labelling"
    DONE = "done"
    FAILED = "failed"


@dataclass
class FileJob:
    """One uploaded file to label, with its progress."""

    id: str
    # The file name that the client sent.
    name: str
    input_path: Path
    output_path: Path
    read_options: ReadOptions
    explain: bool
    language: str | None
    state: JobState = JobState.WAITING
    row_count: int = 0
    labelled_count: int = 0
    # Rows that got no label, for having no text or one that the model cannot read.
    unlabelled_count: int = 0
    # The log messages that `predict` would print, such as which columns were read.
    notes: list[str] = field(default_factory=list)
    error: str | None = None
    cancel_event: threading.Event = field(default_factory=threading.Event)

    @property
    def is_finished(self) -> bool:
        """Whether no more work will be done on it."""
        return self.state in (JobState.DONE, JobState.FAILED)

    @property
    def output_name(self) -> str:
        """The name under which to download the output."""
        stem = _SUFFIXES_PATTERN.sub("", re.split(r"[/\\]", self.name)[-1], count=1)
        return f"{stem or 'posts'}-labelled{self.output_path.suffix}"

    def replace_temporary_path(self, message: str) -> str:
        """Return `message` with the user's name for the file in place of its temporary path."""
        return message.replace(str(self.input_path), self.name)


_current_job: ContextVar[FileJob | None] = ContextVar("current_job", default=None)


def _redirect_log_to_job(record: logging.LogRecord) -> bool:
    """Filter the log: a job's messages go to its notes, since whoever uploaded the file may not see the terminal."""
    job = _current_job.get()
    # In the state LABELLING, messages below the level WARNING are only progress reports.
    if job and (job.state == JobState.READING or record.levelno >= logging.WARNING):
        job.notes.append(job.replace_temporary_path(record.getMessage()))
    return job is None


class FileJobQueue:
    """The jobs of one server, which run one at a time. Their files are in `directory`."""

    def __init__(self, worker: ModelWorker, directory: Path) -> None:
        self._worker = worker
        self._directory = directory
        self._executor = ThreadPoolExecutor(1, "file-job")
        self._job_by_id: dict[str, FileJob] = {}
        self._lock = threading.Lock()
        log.addFilter(_redirect_log_to_job)

    def create_job(
        self, name: str, output_suffix: str, read_options: ReadOptions, explain: bool, language: str | None
    ) -> FileJob:
        """Return a new job, whose `input_path` the caller fills before `start_job`, or raise OverloadError."""
        with self._lock:
            finished_jobs = [job for job in self._job_by_id.values() if job.is_finished]
            if len(self._job_by_id) - len(finished_jobs) >= MAX_UNFINISHED_JOBS:
                raise OverloadError(f"{MAX_UNFINISHED_JOBS} files are already waiting. Try again when one is done.")
            if len(self._job_by_id) >= MAX_JOBS:
                self._remove_job(finished_jobs[0])
            job_id = secrets.token_hex(16)
            job_directory = self._directory / job_id
            job_directory.mkdir()
            input_path = job_directory / f"input{_SUFFIXES_PATTERN.findall(name)[0]}"
            output_path = job_directory / f"output{output_suffix}"
            self._job_by_id[job_id] = FileJob(job_id, name, input_path, output_path, read_options, explain, language)
            return self._job_by_id[job_id]

    def start_job(self, job: FileJob) -> None:
        """Queue a job whose input is complete."""
        self._executor.submit(copy_context().run, self._run_job, job)

    def get_job(self, job_id: str) -> FileJob:
        """Return a job, or raise NotFoundError."""
        if job := self._job_by_id.get(job_id):
            return job
        raise NotFoundError(f"There is no job {job_id[:40]!r}. A job is lost when the server stops.")

    def delete_job(self, job_id: str) -> None:
        """Stop a job, and remove its files."""
        with self._lock:
            self._remove_job(self.get_job(job_id))

    def _remove_job(self, job: FileJob) -> None:
        del self._job_by_id[job.id]
        job.cancel_event.set()
        # A running job removes its own files.
        if job.state not in (JobState.READING, JobState.LABELLING):
            shutil.rmtree(job.input_path.parent, ignore_errors=True)

    def close(self) -> None:
        """Cancel all jobs, and wait for the running one to stop."""
        with self._lock:
            for job in list(self._job_by_id.values()):
                self._remove_job(job)
        self._executor.shutdown(cancel_futures=True)

    def _run_job(self, job: FileJob) -> None:
        with self._lock:
            if job.cancel_event.is_set():
                return
            job.state = JobState.READING
        _current_job.set(job)
        try:
            self._label_file(job)
        except (StanceError, OSError) as error:
            job.error = job.replace_temporary_path(str(error))
        except CancelledError:
            job.error = "The job was cancelled."
        except Exception as error:
            # Otherwise the executor would swallow it, and the page would wait for ever.
            job.error = job.replace_temporary_path(f"{job.name} could not be labelled: {get_first_line(error)}")
        with self._lock:
            job.input_path.unlink(missing_ok=True)
            job.state = JobState.FAILED if job.error else JobState.DONE
            if job.cancel_event.is_set():
                shutil.rmtree(job.input_path.parent, ignore_errors=True)

    def _label_file(self, job: FileJob) -> None:
        with open_prediction_job(
            self._worker.model,
            job.input_path,
            job.read_options,
            LoadOptions(self._worker.device),
            validate_rows=lambda _: _raise_if_cancelled(job),
            language=job.language,
        ) as prediction_job:
            _set_default_language_from_table(prediction_job)
            job.row_count = prediction_job.row_count
            job.state = JobState.LABELLING
            self._write_output(job, prediction_job)

    def _write_output(self, job: FileJob, prediction_job: PredictionJob) -> None:
        output_builder = PredictionTable(prediction_job, include_confidence=True, include_explanation=job.explain)
        if job.output_path.suffix == ".xlsx":
            column_count = len(prediction_job.columns.table.header) + len(output_builder.added_columns)
            check_excel_limits(job.row_count + 1, column_count, 0)
        chunk_size = (
            max(1, self._worker.batch_size // _EXPLANATION_COST_FACTOR) if job.explain else self._worker.batch_size
        )
        chunks: Any = prediction_job.predict_chunks(chunk_size)
        try:
            if prediction_job.model.uses_server:
                # The header depends on whether any post fails, so all posts are predicted before any is written.
                prediction_chunks = self._iterate_on_worker(job, (chunk for _, chunk in chunks), chunk_size)
                predictions = concatenate_predictions(prediction_chunks, len(prediction_job.model.labels))
                if predictions.failures:
                    output_builder.add_error_column()
                chunks = prediction_job.iterate_precomputed_chunks(predictions, chunk_size)
            output = output_builder.build_output(chunks)
            rows = iter(output.rows)
            row_chunks = iter(lambda: list(islice(rows, chunk_size)), [])
            output.rows = chain.from_iterable(self._iterate_on_worker(job, row_chunks, chunk_size))
            write_table(job.output_path, output)
        finally:
            # Its cache of predictions belongs to the worker's thread.
            self._worker.submit(chunks.close).result()
        job.unlabelled_count = output_builder.label_counts[""]

    def _iterate_on_worker(self, job: FileJob, items: Iterator[Item], rows_per_item: int) -> Iterator[Item]:
        """Yield `items`, each computed as a task of its own, so that other callers' requests run in between."""
        row_count = 0
        context = copy_context()
        while (item := self._worker.submit(lambda: context.run(next, items, None)).result()) is not None:
            _raise_if_cancelled(job)
            row_count = min(row_count + rows_per_item, job.row_count)
            job.labelled_count = max(job.labelled_count, row_count)
            yield item


def _set_default_language_from_table(prediction_job: PredictionJob) -> None:
    """Give a post that is too short to identify the encoder of its table's language, as `predict zero-shot` does."""
    if routed_models := prediction_job.model.routed_models:
        texts = take_systematic_sample(text for _, text, _, _ in iterate_input_rows(prediction_job.columns) if text)
        language = get_dominant_language(count_languages(list(map(clean_text, texts))))
        router = replace(routed_models.router, default_language=language)
        prediction_job.model = StanceModel.from_router(router, routed_models.get_model)


def _raise_if_cancelled(job: FileJob) -> None:
    if job.cancel_event.is_set():
        raise CancelledError
