"""Assembles the application in which one coder labels a sample."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fastapi import FastAPI

from stancelab.server.app import create_app
from stancelab.server.coding_routes import create_coding_router
from stancelab.study.coding_task import open_coding_task
from stancelab.utils.console import log


@contextmanager
def open_coding_app(directory: Path, coder: str | None, token: str | None) -> Iterator[FastAPI]:
    """Open the coder's workbook and yield the application, or raise StanceError."""
    with open_coding_task(directory, coder) as task:
        progress = task.get_progress()
        progress_text = f"{progress.labelled_count:,} of {progress.post_count:,}"
        log.info("%s: %s posts have a label. New labels go to %s", task.workbook_path, progress_text, task.log_path)
        yield create_app([create_coding_router(task)], {"/": "coding.html"}, token)
