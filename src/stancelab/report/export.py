"""Report blocks and tables, and their export to CSV, Markdown and LaTeX."""

import csv
import io
import re
import textwrap
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from stancelab.core.references import Reference
from stancelab.tables.formula_escaping import escape_formula

_MAX_EXCERPT_CHARACTERS = 2000
_MAX_HEADER_LINE_CHARACTERS = 14
# The last code point of the Latin blocks. pdfLaTeX's default fonts have few letters beyond it.
_MAX_LATIN_CODE_POINT = 0x24F
_NON_LATIN_COMMENT = "% Some names are not in the Latin script. Use XeLaTeX or LuaLaTeX with a font for them.\n"
_LATEX_ESCAPES = {
    **{character: "\\" + character for character in "&%$#_{}"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "±": r"$\pm$",
    "†": r"$^\dagger$",
    "–": "--",
    "“": "``",
    "”": "''",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
}


@dataclass
class ReportTable:
    """A table of formatted cells. `key` is used in its HTML anchor and file names."""

    key: str
    title: str
    header: list[str]
    rows: list[list[str]]
    note: str = ""
    # As (row index, column index).
    bold_cells: set[tuple[int, int]] = field(default_factory=set)


@dataclass
class ReportBlock:
    """One heading of the report, with its content. `key` is used in its HTML anchor and file names."""

    key: str
    title: str
    # The key in report.html's `macros` of the macro that renders `content`.
    macro_name: str
    content: Any
    # The contents of the files to write to the tables directory, by file name suffix.
    files: dict[str, str] = field(default_factory=dict)
    # The entries that the block cites, for the report's BibTeX file.
    references: list[Reference] = field(default_factory=list)

    @classmethod
    def from_table(cls, table: ReportTable) -> "ReportBlock":
        """Create a block that displays `table` and exports it in every format."""
        return cls(table.key, table.title, "table", table, export_table(table))


def format_csv(table: ReportTable) -> str:
    """Format a table as CSV, with the byte order mark that Excel needs to detect UTF-8."""
    buffer = io.StringIO()
    csv.writer(buffer).writerows(map(escape_formula, row) for row in [table.header, *table.rows])
    return "\ufeff" + buffer.getvalue()


def escape_markdown(text: str) -> str:
    """Escape the characters that Markdown would interpret as markup."""
    return re.sub(r"([\\|<>\[\]*`&$]|\b_|_\b)", r"\\\1", text)


def escape_latex(text: str) -> str:
    """Escape the characters that LaTeX would interpret as markup."""
    return text.translate(str.maketrans(_LATEX_ESCAPES))


def _format_cells(table: ReportTable, escape: Callable[[str], str], bold_template: str) -> list[list[str]]:
    """Return the rows' escaped cells, each on one line, with the bold ones inserted into `bold_template`."""
    rows = [[escape(" ".join(cell.splitlines())) for cell in row] for row in table.rows]
    for row_index, column_index in table.bold_cells:
        rows[row_index][column_index] = bold_template % rows[row_index][column_index]
    return rows


def format_markdown(table: ReportTable) -> str:
    """Format a table as Markdown, with all columns but the first aligned right."""
    header = [escape_markdown(" ".join(name.splitlines())) for name in table.header]
    header_line, *lines = (
        f"| {' | '.join(row)} |\n" for row in [header, *_format_cells(table, escape_markdown, "**%s**")]
    )
    alignment_line = "|---" + "|--:" * (len(header) - 1) + "|\n"
    return header_line + alignment_line + "".join(lines)


def _format_latex_header_cell(name: str, is_wrapped: bool) -> str:
    lines = textwrap.wrap(name, _MAX_HEADER_LINE_CHARACTERS, break_long_words=False)
    if is_wrapped and len(lines) > 1:
        return r"\begin{tabular}[b]{@{}r@{}}" + r" \\ ".join(map(escape_latex, lines)) + r"\end{tabular}"
    return escape_latex(" ".join(name.splitlines()))


def format_latex(table: ReportTable, wrap_header: bool = False) -> str:
    """Format a table as a LaTeX `tabular`, which requires the booktabs package."""
    header = [_format_latex_header_cell(name, wrap_header) for name in table.header]
    header_line, *lines = (
        " & ".join(row) + " \\\\\n" for row in [header, *_format_cells(table, escape_latex, r"\textbf{%s}")]
    )
    # A mark has no width, so that the digits of a column stay aligned.
    body = "".join(lines).replace(_LATEX_ESCAPES["†"], rf"\rlap{{{_LATEX_ESCAPES['†']}}}")
    alignments = "l" + "r" * (len(header) - 1)
    return (
        f"\\begin{{tabular}}{{{alignments}}}\n\\toprule\n{header_line}\\midrule\n{body}\\bottomrule\n\\end{{tabular}}\n"
    )


def format_latex_float(table: ReportTable, latex_label: str) -> str:
    """Format a table as a LaTeX `table`, with its note as the caption. If graphicx is loaded, it shrinks to fit."""
    label = re.sub(r"[^a-z0-9]+", "-", latex_label.lower()).strip("-")
    lines = [
        r"\begin{table}[tbp]",
        r"\centering\small",
        r"\providecommand{\resizebox}[3]{#3}",
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        format_latex(table, wrap_header=True).rstrip() + "}",
        rf"\caption{{{escape_latex(table.note)}}}",
        rf"\label{{tab:{label}}}",
        r"\end{table}",
    ]
    source = "\n".join(lines) + "\n"
    is_latin = max(map(ord, source)) <= _MAX_LATIN_CODE_POINT
    return source if is_latin else _NON_LATIN_COMMENT + source


def export_paper_table(table: ReportTable, latex_label: str) -> dict[str, str]:
    """Return the result of `export_table`, with the table's note as a caption in Markdown and LaTeX."""
    markdown = f"{format_markdown(table)}\n{escape_markdown(table.note)}\n"
    return {".csv": format_csv(table), ".md": markdown, ".tex": format_latex_float(table, latex_label)}


def export_table(table: ReportTable) -> dict[str, str]:
    """Return a table's text in every export format, by file name suffix."""
    return {".csv": format_csv(table), ".md": format_markdown(table), ".tex": format_latex(table)}


def get_sidecar_directory(page_path: Path, suffix: str) -> Path:
    """Return the directory for a page's tables or charts, such as `report-tables` for `report.html`."""
    return page_path.with_name(f"{page_path.stem}-{suffix}")


def truncate_post(text: str) -> str:
    """Truncate a post to the length that the page quotes."""
    return text if len(text) <= _MAX_EXCERPT_CHARACTERS else text[:_MAX_EXCERPT_CHARACTERS] + "…"
