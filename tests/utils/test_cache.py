"""The on-disk caches verify their content and their version."""

from pathlib import Path

import pytest

from stancelab.utils.cache import KeyValueCache, get_or_build_directory


@pytest.mark.parametrize(
    ("modify_file", "expected_build_count"),
    [(lambda path: None, 1), (lambda path: path.write_text("c0ntent"), 2), (Path.unlink, 2)],
    ids=["intact", "modified", "deleted"],
)
def test_cached_directory_is_rebuilt_only_if_corrupt(tmp_path, modify_file, expected_build_count):
    built_directories = []
    cache_key = tmp_path.name

    def build_directory(directory):
        (directory / "table").write_text("content")
        built_directories.append(directory)

    modify_file(get_or_build_directory("tests", 1, cache_key, build_directory) / "table")
    assert (get_or_build_directory("tests", 1, cache_key, build_directory) / "table").read_text() == "content"
    assert len(built_directories) == expected_build_count


def test_cached_directory_differs_by_version():
    directories = [get_or_build_directory("tests", version, "versioned", lambda directory: None) for version in (1, 2)]
    assert directories[0] != directories[1]


def test_key_value_cache_ignores_another_version():
    with KeyValueCache("tests", 1, "key") as cache:
        cache.put({"post": b"old"})
    with KeyValueCache("tests", 2, "key") as cache:
        assert cache.get(["post"]) == {}


def test_key_value_cache_keeps_the_values_computed_before_an_interrupt():
    def compute_values(missing_keys):
        yield {"first": b"done"}
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), KeyValueCache("tests", 1, "interrupted") as cache:
        cache.get_or_compute(["first", "second"], compute_values)
    with KeyValueCache("tests", 1, "interrupted") as cache:
        assert cache.get(["first", "second"]) == {"first": b"done"}
