"""`stancelab.report`, which the command of that name also calls."""

import os
from collections.abc import Iterable
from pathlib import Path

from stancelab.errors import StanceError

PathArgument = str | os.PathLike[str]

_TITLE = "stancelab report"


def report(
    directories: PathArgument | Iterable[PathArgument],
    output: PathArgument = "report.html",
    *,
    overwrite: bool = False,
    trust: str | Iterable[str] = (),
) -> Path:
    """Write the HTML report on finished runs, and its tables, charts, methods and BibTeX in a directory beside it.

    Args:
        directories: A run's directory, a directory that contains runs, or several of those.
        output: The page to write. For "report.html", the other files go to "report-tables".
        overwrite: Also replace files that were edited, or that no earlier report wrote.
        trust: The modules of custom nets that may be imported, for attention heat maps.

    Returns:
        The path of the page.

    Raises:
        StanceError: A directory has no finished run or a damaged one, or `output` is not a replaceable HTML file.

    Example:
        ```python
        stancelab.report("multirun/mine", output="report.html")
        ```
    """
    from stancelab.report.runs.loading import find_runs
    from stancelab.tables.overwrite import prepare_output
    from stancelab.utils.console import log
    from stancelab.utils.filesystem import expand_user_path

    output_path = expand_user_path(output)
    if output_path.suffix.lower() not in (".html", ".htm"):
        raise StanceError(f"The output must end with .html or .htm, got {output_path.name!r}.")
    paths = (
        list(directories) if isinstance(directories, Iterable) and not isinstance(directories, str) else [directories]
    )
    if not paths or not all(isinstance(path, str | os.PathLike) for path in paths):
        raise StanceError(
            f"directories must be a path or a non-empty list of paths, got {type(directories).__name__}. "
            "The command `stancelab train` writes run directories; the function `stancelab.train` does not."
        )
    runs = find_runs(map(expand_user_path, paths))
    output_file = prepare_output(output_path, "report", overwrite=overwrite)

    from stancelab.report.export import get_sidecar_directory
    from stancelab.report.runs.page import write_report

    tables_directory = get_sidecar_directory(output_path, "tables")
    write_report(runs, _TITLE, output_file, tables_directory, [trust] if isinstance(trust, str) else list(trust))
    log.info("Wrote %s on %d run(s), and its tables and charts in %s", output_path, len(runs), tables_directory)
    return output_path
