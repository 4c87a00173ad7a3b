"""The forms of `data` and `model` that `stancelab.train` accepts."""

import numpy as np
import pandas as pd
import pytest
from torch import nn

import stancelab
from stancelab import StanceError, StanceModel
from stancelab.nets import WordNet
from tests.helpers import read_sample_rows, write_rows
from tests.training_helpers import TINY_SETTINGS, make_separable_rows

ROWS = make_separable_rows(["cats"], 20)
TABLE = pd.DataFrame(ROWS)
SETTINGS = TINY_SETTINGS | {"cv.enabled": False, "trainer.max_epochs": 1}


class FirstWordNet(WordNet):
    def __init__(self, width, dropout):
        super().__init__(4, dropout)
        self.layer = nn.Linear(width, 4)

    def represent(self, batch):
        return batch.per_token(self.layer)[0]


def test_train_takes_data_set_name():
    model = stancelab.train("sample", model="majority", settings=SETTINGS)
    assert model.metrics["test"]["rows"] == len(read_sample_rows("test"))


def test_train_prefers_file_to_data_set_name():
    write_rows("sample", ROWS)
    assert stancelab.train("sample", model="majority", settings=SETTINGS).targets == ["cats"]


def test_train_lists_data_sets_for_unknown_name():
    with pytest.raises(StanceError, match=r"neither a file nor a built-in data set.*semeval"):
        stancelab.train("semevl")


@pytest.mark.parametrize(("model_argument", "settings"), [(FirstWordNet, {}), ("nbow", {"model.net": FirstWordNet})])
def test_train_takes_net_class(model_argument, settings):
    model = stancelab.train(ROWS, model=model_argument, embeddings="random", settings=SETTINGS | settings)
    model.save("model")
    loaded_model = StanceModel.load("model", trust=__name__)
    assert loaded_model.provenance.settings["net"] == f"{__name__}.FirstWordNet"
    np.testing.assert_allclose(loaded_model.predict_proba("post says yes"), model.predict_proba("post says yes"))


@pytest.mark.parametrize(
    ("net", "expected_message"),
    [
        (FirstWordNet(4, 0), "not an instance"),
        (nn.Linear, "subclass of"),
        (type("Local", (FirstWordNet,), {}), "top level"),
    ],
)
def test_train_rejects_unusable_net(net, expected_message):
    with pytest.raises(StanceError, match=expected_message):
        stancelab.train(ROWS, model=net)


@pytest.mark.parametrize(
    "arguments",
    [
        (TABLE["text"].tolist(), TABLE["label"].tolist()),
        (TABLE["text"].to_numpy(), np.arange(20) % 2),
        (TABLE["text"], TABLE["label"]),
        (TABLE[["text", "target"]], TABLE["label"]),
        ((TABLE["text"].tolist(), TABLE["label"].tolist()),),
    ],
)
def test_train_explains_texts_and_labels(arguments):
    with pytest.raises(StanceError, match=r'\{"text": texts, "label": labels\}.*StanceClassifier'):
        stancelab.train(*arguments)


def test_train_names_missing_file_in_list():
    with pytest.raises(StanceError, match=r"my posts\.csv"):
        stancelab.train(["my posts.csv"], model="svm")
