"""The targets and folds of `StanceDataModule`."""

import pandas as pd
import pytest
import torch
from torch.utils.data import DataLoader, Subset

from stancelab import StanceError
from stancelab.lightning import StanceDataModule
from tests.helpers import read_sample_rows
from tests.lightning.helpers import create_datamodule
from tests.training_helpers import convert_rows_to_columns


@pytest.fixture(scope="module")
def datamodule():
    return create_datamodule(None, folds=3)


def collect_row_indices(loader):
    assert isinstance(loader, DataLoader)
    return torch.cat([batch.row_indices for batch in loader]).tolist()


def test_splits_hold_out_each_row_once(datamodule):
    rows = read_sample_rows()
    all_validation_indices = []
    for split in datamodule.splits():
        train_indices = collect_row_indices(split.train_dataloader())
        validation_indices = collect_row_indices(split.val_dataloader())
        target_indices = [index for index, row in enumerate(rows) if row["Target"] == split.hparams_initial["target"]]
        assert sorted(train_indices + validation_indices) == target_indices
        all_validation_indices += validation_indices
    assert sorted(all_validation_indices) == list(range(len(rows)))


def test_dataset_has_an_item_for_each_post(datamodule):
    dataset = datamodule.test_dataloader().dataset
    expected = [(row["Tweet"], row["Target"], row["Stance"]) for row in read_sample_rows("test")]
    examples = [dataset[index] for index in range(len(dataset))]
    label_names = datamodule.labels.names
    assert [(item.text, item.target, label_names[item.soft_label.argmax()]) for item in examples] == expected
    with pytest.raises(IndexError):
        dataset[len(expected)]


def test_dataset_has_only_the_rows_of_its_split(datamodule):
    split = datamodule.at("Remote work", 1)
    assert sorted(example.row for example in split.train_dataloader().dataset) == split.train_row_indices.tolist()


def test_dataset_works_in_a_plain_loader(datamodule):
    loader = datamodule.train_dataloader()
    subset = Subset(loader.dataset, range(0, 30, 3))
    batches = list(DataLoader(subset, batch_size=4, shuffle=True, collate_fn=loader.collate_fn))
    assert [len(batch.soft_labels) for batch in batches] == [4, 4, 2]
    assert (
        sorted(torch.cat([batch.row_indices for batch in batches]).tolist())
        == datamodule.train_row_indices[:30:3].tolist()
    )


@pytest.mark.parametrize(
    ("target", "fold", "expected_message"), [("Cats", 0, "Remote work"), ("Remote work", 3, "from 0 to 2")]
)
def test_at_rejects_unknown_split(datamodule, target, fold, expected_message):
    with pytest.raises(StanceError, match=expected_message):
        datamodule.at(target, fold)


def test_datamodule_accepts_data_frames():
    data = StanceDataModule(
        pd.DataFrame(read_sample_rows()), test=pd.DataFrame(read_sample_rows("test")), embeddings="random"
    )
    assert data.hparams["data"] == "custom"
    assert len(data.test_posts) == len(read_sample_rows("test"))


def test_datamodule_with_dev_set_has_only_fold_0():
    # Any other fold would train on the dev rows.
    with pytest.raises(StanceError, match="from 0 to 0"):
        create_datamodule(dev=convert_rows_to_columns(read_sample_rows("test")), fold=1)
