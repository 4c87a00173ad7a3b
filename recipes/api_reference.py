"""Write docs/api.md from the docstrings of the public API: python recipes/api_reference.py"""

import inspect
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import Any

import griffe

OUTPUT_PATH = Path(__file__).parents[1] / "docs" / "api.md"
PUBLIC_MODULES = ("stancelab", "stancelab.sklearn", "stancelab.lightning", "stancelab.nets")
# The other methods of these classes are internal, or hooks of PyTorch and Lightning.
PUBLIC_METHODS = {
    "StanceModel": ["load", "zero_shot", "predict", "predict_proba", "explain", "find_evidence", "save"],
    "StanceClassifier": ["fit", "predict", "predict_proba"],
    "StanceDataModule": ["at", "splits"],
    "StanceModule": ["prepare", "to_model"],
    "Batch": ["per_token"],
    "WordNet": ["represent", "attention"],
}
HEADER = "# Python API\n\nGenerated from the docstrings by `python recipes/api_reference.py`."


def is_function(public_object: Any) -> bool:
    """Return whether the object is a function or a method."""
    return inspect.isfunction(public_object) or inspect.ismethod(public_object)


def iterate_public_objects() -> Iterator[tuple[int, str, Any]]:
    """Yield the heading level, the name and the object of each public function, class and method."""
    for module_name in PUBLIC_MODULES:
        module = import_module(module_name)
        for name in module.__all__:
            public_object = inspect.unwrap(getattr(module, name))
            yield 2, f"{module_name}.{name}", public_object
            for method_name in PUBLIC_METHODS.get(name, []):
                yield 3, f"{name}.{method_name}", getattr(public_object, method_name)


def format_signature(name: str, public_object: Any) -> str:
    """Return the call's parameters and defaults, without annotations."""
    parameters = []
    for parameter in inspect.signature(public_object).parameters.values():
        if parameter.name != "self":
            parameters.append(parameter.replace(annotation=parameter.empty))
    return f"```python\n{name}{inspect.Signature(parameters)}\n```"


def format_section(section: griffe.DocstringSection) -> str:
    """Return one section of a Google-style docstring as Markdown."""
    if section.kind == "text":
        return section.value
    if section.kind == "admonition":
        # An `Example:` section, which holds its own code fence.
        return section.value.description
    title = section.kind.value.capitalize()
    if section.kind in ("returns", "yields"):
        return f"**{title}:** {' '.join(section.value[0].description.split())}"
    lines = [f"**{title}:**", ""]
    for item in section.value:
        name = item.annotation if section.kind == "raises" else item.name
        lines.append(f"- `{name}`: {' '.join(item.description.split())}")
    return "\n".join(lines)


def parse_docstring(public_object: Any) -> list[griffe.DocstringSection]:
    """Return the sections of the object's docstring, and for a class those of its constructor too."""
    text = inspect.getdoc(public_object) or ""
    if inspect.isclass(public_object) and "__init__" in vars(public_object):
        text += "\n\n" + inspect.cleandoc(public_object.__init__.__doc__ or "")
    options = {"returns_multiple_items": False, "returns_named_value": False, "warnings": False}
    return griffe.Docstring(text).parse("google", returns_type_in_property_summary=False, **options)


def render_reference() -> str:
    """Return the whole page as Markdown."""
    blocks = [HEADER]
    for level, name, public_object in iterate_public_objects():
        blocks.append(f"{'#' * level} `{name}`")
        sections = parse_docstring(public_object)
        has_parameters = any(section.kind == "parameters" for section in sections)
        if is_function(public_object) or has_parameters:
            blocks.append(format_signature(name.rpartition(".")[2], public_object))
        blocks.extend(format_section(section) for section in sections)
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    OUTPUT_PATH.write_text(render_reference(), encoding="utf-8")
