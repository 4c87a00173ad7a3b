import shutil

import pytest

import stancelab
from tests.helpers import write_rows
from tests.study.study_helpers import draw_coded_sample, make_posts, to_coded_rows, train_svm


@pytest.fixture(scope="session")
def model():
    return train_svm(to_coded_rows(make_posts(200, seed=1)))


@pytest.fixture(scope="session")
def biased_model():
    """A model that predicts FAVOR for most AGAINST posts."""
    rows = to_coded_rows(make_posts(200, seed=1))
    for index, row in enumerate(rows):
        if row["stance"] == "AGAINST" and index % 5:
            row["stance"] = "FAVOR"
    return train_svm(rows)


@pytest.fixture(scope="session")
def constant_model():
    """A model with one prediction for all posts, which can neither correct a sample nor detect its bias."""
    return stancelab.train(to_coded_rows(make_posts(30, seed=1)), model="majority")


@pytest.fixture(scope="session")
def estimate_inputs_directory(tmp_path_factory, model):
    directory = tmp_path_factory.mktemp("estimate")
    model.save(directory / "run")
    write_rows(directory / "posts.csv", make_posts())
    write_rows(directory / "coded.csv", draw_coded_sample(make_posts(), 300))
    return directory


@pytest.fixture
def estimate_argv(estimate_inputs_directory, tmp_path):
    """The arguments of an `estimate` command, whose input files are copied to the working directory."""
    shutil.copytree(estimate_inputs_directory, tmp_path, dirs_exist_ok=True)
    return "estimate", "run", "posts.csv", "--coded", "coded.csv"
