"""The links in the docs resolve, and the API reference matches the docstrings."""

import inspect
import re

import pytest

from recipes import api_reference
from tests.helpers import REPOSITORY_ROOT

PAGES = [
    REPOSITORY_ROOT / "README.md",
    REPOSITORY_ROOT / "CHANGELOG.md",
    *sorted(REPOSITORY_ROOT.glob("docs/*.md")),
    *REPOSITORY_ROOT.glob("recipes/*/*.md"),
]


def get_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(REPOSITORY_ROOT).as_posix())
def test_links_resolve(page):
    broken_links = []
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", page.read_text(encoding="utf-8")):
        path, _, anchor = link.partition("#")
        linked_page = page.parent / (path or page.name)
        if not linked_page.exists() or (anchor and anchor not in get_anchors(linked_page)):
            broken_links.append(link)
    assert broken_links == []


def test_api_reference_is_current():
    expected = api_reference.render_reference()
    assert api_reference.OUTPUT_PATH.read_text(encoding="utf-8") == expected, "run recipes/api_reference.py"


def test_api_reference_describes_every_parameter():
    undocumented_names = {}
    for _, name, public_object in api_reference.iterate_public_objects():
        if not api_reference.is_function(public_object):
            continue
        parameter_names = set(inspect.signature(public_object).parameters) - {"self"}
        for section in api_reference.parse_docstring(public_object):
            if section.kind == "parameters":
                parameter_names -= {parameter.name.lstrip("*") for parameter in section.value}
        if parameter_names:
            undocumented_names[name] = parameter_names
    assert undocumented_names == {}
