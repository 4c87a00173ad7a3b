import pytest

from stancelab import StanceModel
from stancelab.cli import main
from tests.helpers import write_rows
from tests.server.server_helpers import make_rows, serve_in_thread


@pytest.fixture(autouse=True)
def fail_on_unexpected_start(monkeypatch):
    """A command that a test expects to be refused would otherwise serve for ever."""
    monkeypatch.setattr("stancelab.server.listener.run_server", lambda *_: pytest.fail("The server started."))


@pytest.fixture(scope="session")
def svm_run_directory(tmp_path_factory):
    """A run on the targets Trams and Buses. Its directory's parent has train.csv."""
    directory = tmp_path_factory.mktemp("served")
    train_path = write_rows(directory / "train.csv", [*make_rows(60), *make_rows(30, seed=9, target="Buses")])
    overrides = ["data=custom", f"data.train={train_path}", "model=svm", "cv.folds=2", "logger=none"]
    assert main(["train", *overrides, "trainer.workers=1", f"hydra.run.dir={directory / 'run'}"]) == 0
    return directory / "run"


@pytest.fixture(scope="session")
def svm_model(svm_run_directory):
    return StanceModel.load(svm_run_directory)


@pytest.fixture(scope="module")
def client(svm_run_directory):
    with serve_in_thread(svm_run_directory) as client:
        yield client
