"""Assembly of the report page from its sections' blocks."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from stancelab.report.export import ReportBlock
from stancelab.report.html import render_template
from stancelab.report.runs.error_analysis import build_error_analysis_blocks
from stancelab.report.runs.few_shot_curves import build_few_shot_blocks
from stancelab.report.runs.grouping import Section, build_sections
from stancelab.report.runs.label_errors import build_label_error_blocks
from stancelab.report.runs.leaderboard import build_leaderboard_blocks
from stancelab.report.runs.learning_curves import build_learning_curve_blocks
from stancelab.report.runs.loading import Run
from stancelab.report.runs.methods import build_methods_blocks
from stancelab.report.runs.paper_tables import ALL_DATASETS_TITLE, build_dataset_table_blocks, build_target_table_blocks
from stancelab.report.runs.search import build_search_blocks
from stancelab.report.runs.tables import build_data_statistics_blocks, build_result_blocks
from stancelab.report.runs.transfer_matrix import build_transfer_matrix_blocks
from stancelab.tables.overwrite import OutputFile, write_output_directory

# A file name contains two slugs, and must fit in 255 bytes.
_MAX_SLUG_BYTES = 100
_BIBTEX_FILE_NAME = "references.bib"


@dataclass
class _PageSection:
    """One top-level heading of the page, with its content."""

    title: str
    caveat: str
    blocks: list[ReportBlock]


def _make_unique_slugs(names: Sequence[str]) -> list[str]:
    """Return a slug for each name, for anchors and file names. They are unique on case-insensitive file systems."""
    slug_by_folded_slug: dict[str, str] = {}
    for name_number, name in enumerate(names, 1):
        slug = re.sub(r"\W+", "-", name).strip("-")
        slug = slug.encode()[:_MAX_SLUG_BYTES].decode(errors="ignore")
        while slug.casefold() in slug_by_folded_slug:
            slug += f"-{name_number}"
        slug_by_folded_slug[slug.casefold()] = slug
    return list(slug_by_folded_slug.values())


def _build_blocks(section: Section, trusted_modules: Sequence[str]) -> list[ReportBlock]:
    blocks = [
        *build_leaderboard_blocks(section),
        *build_few_shot_blocks(section),
        *build_transfer_matrix_blocks(section),
        *build_target_table_blocks(section),
        *build_result_blocks(section),
        *build_search_blocks(section),
        *build_data_statistics_blocks(section),
        *build_label_error_blocks(section),
        *build_learning_curve_blocks(section),
        *build_error_analysis_blocks(section, trusted_modules),
        *build_methods_blocks(section),
    ]
    slugs = _make_unique_slugs([block.key for block in blocks])
    return [replace(block, key=slug) for block, slug in zip(blocks, slugs, strict=True)]


def _build_page_sections(runs: list[Run], trusted_modules: Sequence[str]) -> list[_PageSection]:
    """Return a section for each data set, followed by one for all of them if there are several."""
    sections = build_sections(runs)
    page_sections = []
    for section in sections:
        source = section.dataset_source
        caveat = source.caveat if source else ""
        page_sections.append(_PageSection(section.title, caveat, _build_blocks(section, trusted_modules)))
    if blocks := build_dataset_table_blocks(sections):
        page_sections.append(_PageSection(ALL_DATASETS_TITLE, "", blocks))
    return page_sections


def write_report(
    runs: list[Run], title: str, output_file: OutputFile, tables_directory: Path, trusted_modules: Sequence[str]
) -> None:
    """Write the report on `runs` to `output_file`, and its tables and charts to `tables_directory`.

    `trusted_modules` names the user's modules that may be imported to load custom nets for the heat maps.
    """
    sections = _build_page_sections(runs, trusted_modules)
    section_slugs = _make_unique_slugs([section.title for section in sections])
    text_by_file_name: dict[str, str] = {}
    bibtex_entries = set()
    for section, section_slug in zip(sections, section_slugs, strict=True):
        for block in section.blocks:
            bibtex_entries |= {reference.format_bibtex() for reference in block.references}
            for suffix, text in block.files.items():
                text_by_file_name[f"{section_slug}-{block.key}{suffix}"] = text
    text_by_file_name[_BIBTEX_FILE_NAME] = "\n".join(sorted(bibtex_entries))
    hardware = sorted({run.metrics.hardware for run in runs})
    html = render_template("report.html", title, sections=sections, run_count=len(runs), hardware=hardware)
    write_output_directory(tables_directory, text_by_file_name, output_file.overwrite)
    output_file.write_text(html)
