"""The commands and the Python code of docs/tutorial.md run as written, and give the documented output."""

import re
import shlex
import shutil
from pathlib import Path

import openpyxl
import pytest

from tests.helpers import REPOSITORY_ROOT, read_rows

TUTORIAL_TEXT = (REPOSITORY_ROOT / "docs" / "tutorial.md").read_text(encoding="utf-8")
# Decimals and effective sample sizes depend on training, so they may differ slightly between processors.
INEXACT_NUMBER_PATTERN = re.compile(r"\d+\.\d+|(?<=sample size )\d+")


def get_tutorial_code(language):
    """Return the concatenated code blocks of the tutorial that are tagged with `language`."""
    code_blocks = re.findall(rf"```{language}\n(.*?)```", TUTORIAL_TEXT, re.DOTALL)
    assert code_blocks
    return "".join(code_blocks)


def is_matching_line(actual_line, expected_line):
    """Return whether the lines have the same words, with a tolerance of 2% for inexact numbers."""
    if INEXACT_NUMBER_PATTERN.sub("#", actual_line).split() != INEXACT_NUMBER_PATTERN.sub("#", expected_line).split():
        return False
    actual_numbers = list(map(float, INEXACT_NUMBER_PATTERN.findall(actual_line)))
    expected_numbers = list(map(float, INEXACT_NUMBER_PATTERN.findall(expected_line)))
    return actual_numbers == pytest.approx(expected_numbers, rel=0.02)


def run_shell_commands(cli, monkeypatch):
    """Run the tutorial's shell commands, and return their output lines."""
    output_lines = []
    for line in get_tutorial_code("sh").splitlines():
        program, *arguments = shlex.split(line)
        if program == "cp":
            shutil.copytree(REPOSITORY_ROOT / arguments[1], arguments[2])
        elif program == "cd":
            monkeypatch.chdir(arguments[0])
        else:
            assert program == "stancelab"
            result = cli(*arguments)
            output_lines += (result.out + result.err).replace("\\", "/").splitlines()
    return output_lines


def assert_output_matches_tutorial(output_lines):
    for expected_line in get_tutorial_code("text").splitlines():
        assert any(is_matching_line(line, expected_line) for line in output_lines), expected_line


def assert_page_has_all_charts():
    assert Path("shares.html").read_text(encoding="utf-8").count("<img") == 5
    assert len(list(Path().glob("*-charts/*.svg"))) == 5


def assert_workbooks_match_bundled_annotations():
    for coder_number in (1, 2):
        _, *workbook_rows = openpyxl.load_workbook(f"coding/coder-{coder_number}.xlsx").worksheets[0].values
        expected_keys = [(row["id"], row["record"]) for row in read_rows(f"answers-{coder_number}.tsv")]
        assert [(row[0], row[-1]) for row in workbook_rows] == expected_keys


def assert_python_code_gives_same_shares():
    namespace = {}
    exec(get_tutorial_code("python"), namespace)
    expected_shares = [float(row["share"]) for row in read_rows("shares.csv", ",")]
    assert [row["share"] for row in namespace["shares"]] == pytest.approx(expected_shares, abs=1e-4)


@pytest.mark.slow
def test_tutorial_runs_end_to_end(cli, monkeypatch):
    output_lines = run_shell_commands(cli, monkeypatch)
    assert_output_matches_tutorial(output_lines)
    assert_page_has_all_charts()
    assert_workbooks_match_bundled_annotations()
    assert_python_code_gives_same_shares()
