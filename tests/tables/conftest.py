"""Fixtures for the tests of table files."""

import pytest

from tests.tables.helpers import PREDICTION_COLUMN_COUNT


@pytest.fixture
def run_predict(cli, tan_run_directory):
    """Return a function that runs `stancelab predict` with a trained model and the given arguments."""
    return lambda *arguments, expect_success=True: cli(
        "predict", tan_run_directory, *arguments, expect_success=expect_success
    )


@pytest.fixture
def read_input_cells(run_predict):
    """Return a function that runs `stancelab predict`, and returns its rows without the columns that it adds."""

    def read_cells(*arguments):
        return [list(row.values())[:-PREDICTION_COLUMN_COUNT] for row in run_predict(*arguments).parse_rows()]

    return read_cells
