"""The public namespace of the `stancelab` package."""

import inspect

import pytest

import stancelab

PUBLIC_NAMES = ["StanceError", "StanceModel", "agree", "estimate", "report", "sample", "score", "train"]


def test_dir_lists_exactly_the_public_names():
    assert [name for name in dir(stancelab) if not name.startswith("__")] == PUBLIC_NAMES


def test_dir_lists_the_version():
    assert "__version__" in dir(stancelab)


@pytest.mark.parametrize("name", PUBLIC_NAMES)
def test_getattr_resolves_public_name(name):
    assert inspect.unwrap(getattr(stancelab, name)).__name__ == name


def test_getattr_rejects_unknown_name():
    with pytest.raises(AttributeError, match="no attribute 'fit'"):
        _ = stancelab.fit
