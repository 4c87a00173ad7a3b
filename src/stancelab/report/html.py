"""Jinja rendering for both HTML pages."""

from pathlib import Path
from typing import Any

import jinja2
from rich.cells import cell_len

from stancelab import __version__

# page.css displays a table's rows as blocks when its container is narrower than its width class.
_TABLE_WIDTH_CLASSES_REM = range(20, 72, 2)
_DIGIT_WIDTH_REM = 0.58
_CELL_PADDING_REM = 1.1
# Longer words and names are broken across lines.
_MAX_UNBROKEN_WIDTH_DIGITS = 20


def _get_text_width_in_digits(text: str) -> float:
    """Return a text's width, in multiples of a digit's width."""
    return cell_len(text) - sum(map(text.count, " \xa0.,")) / 2


def _get_table_width_class(table: Any) -> int:
    """Return the width in rem that a table with a `header` and `rows` needs, when its header and first column wrap."""
    table_width_rem = 0.0
    for column_index, (column_name, *cells) in enumerate(zip(table.header, *table.rows, strict=False)):
        unbreakable_texts = str(column_name).split()
        for cell in cells:
            unbreakable_texts += str(cell).split() if column_index == 0 else str(cell).splitlines()
        text_width_digits = max(map(_get_text_width_in_digits, unbreakable_texts), default=0)
        table_width_rem += _DIGIT_WIDTH_REM * min(text_width_digits, _MAX_UNBROKEN_WIDTH_DIGITS) + _CELL_PADDING_REM
    for width_class in _TABLE_WIDTH_CLASSES_REM:
        if table_width_rem <= width_class:
            return width_class
    return _TABLE_WIDTH_CLASSES_REM[-1]


def render_template(template_name: str, title: str, **context: Any) -> str:
    """Render a template that extends base.html. All values are HTML-escaped."""
    from stancelab.report.plotting import to_data_uri

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent / "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["data_uri"] = to_data_uri
    environment.filters["width_class"] = _get_table_width_class
    environment.globals["table_width_classes"] = _TABLE_WIDTH_CLASSES_REM
    return environment.get_template(template_name).render(title=title, version=__version__, **context)
