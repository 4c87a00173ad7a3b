"""Console output: log messages and progress on standard error, and tables on standard output."""

import logging
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from tqdm import tqdm

from stancelab.errors import escape_control_characters

log = logging.getLogger("stancelab")

_LOG_INTERVAL_SECONDS = 30
_BAR_FORMAT = "{l_bar}{bar}| {n:,.0f}/{total:,} {unit} [{elapsed}<{remaining}]"


class _ProgressBar(tqdm):
    monitor_interval = 0  # Disables tqdm's monitor thread, which would make forking unsafe.


@contextmanager
def suppress_logs(*loggers: logging.Logger) -> Iterator[None]:
    """Set the level of `loggers` to ERROR for the duration of the block."""
    previous_level_by_logger = {logger: logger.level for logger in loggers}
    for logger in previous_level_by_logger:
        logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        for logger, level in previous_level_by_logger.items():
            logger.setLevel(level)


class Progress:
    """A progress reporter: a bar on a terminal after 0.5 seconds, and elsewhere a log message every 30 seconds."""

    # Only the outermost instance reports, since nested instances count parts of the same work.
    _has_active_instance = ContextVar("has_active_instance", default=False)

    def __init__(self, description: str, total: int, unit: str = "posts") -> None:
        self.description = escape_control_characters(description)
        self.total = total
        self.unit = unit
        self._completed_count = 0.0
        self._skipped_count = 0.0
        self._start_time = time.monotonic()
        self._last_log_time = self._start_time
        self._is_nested = self._has_active_instance.get()
        self._bar = _ProgressBar(
            desc=self.description,
            total=total,
            unit=unit,
            leave=False,
            # With None, tqdm disables the bar unless standard error is a terminal.
            disable=self._is_nested or None,
            delay=0.5,
            smoothing=0.05,
            bar_format=_BAR_FORMAT,
        )

    def __enter__(self) -> "Progress":
        self._has_active_instance.set(True)
        return self

    def __exit__(self, *exception_info: object) -> None:
        self._has_active_instance.set(self._is_nested)
        self._bar.close()

    def skip(self, unit_count: float) -> None:
        """Advance by `unit_count` units of cached work, which are excluded from the estimate of the remaining time."""
        self._skipped_count += unit_count
        self.update(unit_count)

    def update(self, unit_count: float = 1) -> None:
        """Advance by `unit_count` units, up to `total`."""
        unit_count = min(unit_count, self.total - self._completed_count)
        self._completed_count += unit_count
        self._bar.update(unit_count)
        if self._bar.disable and not self._is_nested:
            self._log_progress_if_due()

    def _log_progress_if_due(self) -> None:
        now = time.monotonic()
        processed_count = self._completed_count - self._skipped_count
        if now - self._last_log_time < _LOG_INTERVAL_SECONDS or processed_count <= 0:
            return
        self._last_log_time = now
        remaining_seconds = (now - self._start_time) * (self.total - self._completed_count) / processed_count
        progress_text = f"{self._completed_count:,.0f} of {self.total:,} {self.unit}"
        log.info("%s: %s, %s left", self.description, progress_text, tqdm.format_interval(remaining_seconds))


def _format_cell(cell: object) -> str:
    if cell is None:
        return "-"
    if isinstance(cell, float):
        return f"{cell:.2f}"
    return escape_control_characters(str(cell))


def show_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]], text_column_count: int = 1) -> None:
    """Print a table. The first `text_column_count` columns are left-aligned, and the others right-aligned."""
    from rich import box
    from rich.console import Console
    from rich.table import Table

    table = Table(
        title=_format_cell(title),
        title_justify="left",
        title_style="bold",
        box=box.SIMPLE_HEAD,
        min_width=min(len(title), 70),
    )
    for index, name in enumerate(header):
        table.add_column(_format_cell(name), justify="left" if index < text_column_count else "right", overflow="fold")
    for row in rows:
        table.add_row(*map(_format_cell, row))
    # With markup disabled, a target named "[bold]" is printed literally.
    console = Console(markup=False, emoji=False, highlight=False)
    console.width = console.width if console.is_terminal else 200
    console.print(table)
