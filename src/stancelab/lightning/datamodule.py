"""The LightningDataModule: a data set, its per-target splits and its folds."""

import copy
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Self

import numpy as np
import pytorch_lightning as pl
from torch.utils.data import DataLoader

from stancelab.configuration.compose import compose_settings
from stancelab.core.learner import SoftLabels
from stancelab.core.posts import Posts, normalize_target
from stancelab.core.predictor import JOINT_MODEL_KEY
from stancelab.core.task import Split, Task, compute_row_weights
from stancelab.datasets.annotations import MissingTargetError
from stancelab.datasets.loading import DATASET_NAMES, load_corpus
from stancelab.datasets.splits import make_task
from stancelab.embeddings.build import build_embedding_table
from stancelab.embeddings.table import EmbeddingTable
from stancelab.errors import StanceError, format_list
from stancelab.lightning.dataset import DEFAULT_LENGTH_NOISE, InputSource, StanceBatch, StanceDataset
from stancelab.nets.embedding import WordBatchSource
from stancelab.text.vocabulary import WordInputs

# A small data set gets smaller batches, or an epoch would have too few optimizer steps.
_MIN_BATCHES_PER_EPOCH = 6


class TaskDataModule(pl.LightningDataModule):
    """The data loaders of one split of a `Task`. The initial split trains on all targets and holds no row out.

    Args:
        task: The training and validation rows, with their folds.
        batch_size: The maximum number of posts in a training batch.
        create_source: Builds the network's `InputSource` for some posts.
        soft_labels: Additional training posts with a teacher's probabilities, for distillation.
        test_posts: The posts of the test and predict loaders, for all targets.
    """

    length_noise = DEFAULT_LENGTH_NOISE

    def __init__(
        self,
        task: Task,
        batch_size: int,
        create_source: Callable[[Posts], InputSource],
        soft_labels: SoftLabels | None = None,
        test_posts: Posts | None = None,
    ) -> None:
        super().__init__()
        self.task = task
        self.labels = task.labels
        self.batch_size = batch_size
        self.soft_labels = soft_labels
        self._all_test_posts = Posts() if test_posts is None else test_posts
        self._create_source = create_source
        self._posts = task.posts + soft_labels.posts if soft_labels else task.posts
        self.source = create_source(self._posts)
        self.split: Split = task.create_split(JOINT_MODEL_KEY, None)

    def _select_split(self, target: str | None, fold: int | None) -> None:
        target_by_key = {normalize_target(name): name for name in self.targets}
        if target and normalize_target(target) not in target_by_key:
            raise StanceError(f"Unknown target {target!r}. The data's targets are {format_list(self.targets)}.")
        if fold is not None:
            last_fold_index = self.task.fold_indices.max()
            if last_fold_index < 0:
                raise StanceError(f"The data has no validation folds, so fold must be None, got {fold}.")
            if not 0 <= fold <= last_fold_index:
                raise StanceError(
                    f"fold must be from 0 to {last_fold_index}, or None to train on every row, got {fold}."
                )
        self.split = self.task.create_split(
            target_by_key[normalize_target(target)] if target else JOINT_MODEL_KEY, fold
        )

    @property
    def targets(self) -> list[str]:
        """Return the distinct targets of all training rows, in order of first occurrence."""
        return list(dict.fromkeys(self.task.train_posts.targets))

    def at(self, target: str | None, fold: int | None) -> Self:
        """Return the datamodule of another target or fold, without reading or computing anything again.

        Args:
            target: One of `targets`, or None for all targets together.
            fold: The zero-based index of the validation fold, or None to train on every row.

        Returns:
            A new datamodule that shares its data with this one, which is unchanged.

        Raises:
            StanceError: If the data has no such `target` or `fold`.
        """
        hyperparameters = self.hparams
        # As deepcopy's memo, this shares every attribute but the hyperparameters.
        shared_values = {id(value): value for value in vars(self).values() if value is not hyperparameters}
        datamodule = copy.deepcopy(self, shared_values)
        datamodule.trainer = None
        datamodule._select_split(target, fold)
        datamodule.save_hyperparameters({"target": target, "fold": fold})
        return datamodule

    def splits(self, joint: bool = False) -> Iterator[Self]:
        """Iterate over the splits of cross-validation.

        Args:
            joint: Whether each split has all targets together, instead of one target.

        Returns:
            An iterator with one datamodule per fold and target, or per fold if `joint` is true.

        Example:
            ```python
            for split in StanceDataModule("sample", embeddings="random").splits():
                pl.Trainer(max_epochs=8).fit(StanceModule("tan"), datamodule=split)
            ```
        """
        return (self.at(split.target, split.fold) for split in self.task.create_fold_splits(joint))

    @property
    def train_row_indices(self) -> np.ndarray:
        """Return the indices in `source` of the split's training rows, followed by its pseudo-labelled rows."""
        pseudo_labelled_indices = np.empty(0, int)
        if self.soft_labels:
            pseudo_labelled_indices = self.split.find_target_rows(self.soft_labels.posts)
        return np.concatenate([self.split.train_indices, len(self.task.posts) + pseudo_labelled_indices])

    @property
    def test_posts(self) -> Posts:
        """Return the test posts of the split's target, in the order of `predict_dataloader`."""
        return self._all_test_posts.select_rows(self.split.find_target_rows(self._all_test_posts))

    def compute_loss_weights(self, balance: float) -> np.ndarray:
        """Return the class-balancing loss weight of each row in `source`, for the model setting `balance`."""
        weights = np.ones(len(self._posts), np.float32)
        weights[self.split.train_indices] = compute_row_weights(self.task.posts, self.split.train_indices, balance)
        return weights

    def train_dataloader(self) -> DataLoader[StanceBatch]:
        """Return a loader of the training rows, which reshuffles them each epoch."""
        row_indices = self.train_row_indices
        batch_size = min(self.batch_size, math.ceil(len(row_indices) / _MIN_BATCHES_PER_EPOCH))
        bucket_by_length = self.task.training_settings.trainer.bucket_batches
        dataset = self._create_dataset(row_indices)
        return dataset.create_shuffled_loader(batch_size, bucket_by_length, self.split.seed, self.length_noise)

    def val_dataloader(self) -> DataLoader[StanceBatch]:
        """Return a loader of the validation rows, sorted by length. It is empty if `fold` is None."""
        row_indices = self.split.validation_indices
        lengths = self.source.lengths
        sorted_indices = row_indices[np.argsort(lengths[row_indices], kind="stable")]
        batch_size = self.batch_size * self.source.validation_batch_multiplier
        return self._create_dataset(sorted_indices).create_sequential_loader(batch_size)

    def test_dataloader(self) -> DataLoader[StanceBatch]:
        """Return a loader of the labelled `test_posts`, in order.

        Raises:
            StanceError: If the target has no labelled test rows.
        """
        posts = self.test_posts
        return self._create_sequential_loader(posts.filter_rows(posts.labels >= 0))

    def predict_dataloader(self) -> DataLoader[StanceBatch]:
        """Return a loader of all `test_posts`, in order.

        Raises:
            StanceError: If the target has no test rows.
        """
        return self._create_sequential_loader(self.test_posts)

    def _create_dataset(self, row_indices: np.ndarray) -> StanceDataset:
        label_probabilities = [self.task.label_probabilities]
        if self.soft_labels:
            label_probabilities.append(self.soft_labels.probabilities[self.split.fold])
        return StanceDataset(self._posts, self.source, np.concatenate(label_probabilities), row_indices)

    def _create_sequential_loader(self, posts: Posts) -> DataLoader[StanceBatch]:
        if not len(posts):
            raise StanceError("The data has no test rows for this target. Pass test=FILE.")
        # An unlabelled post has the label index -1, whose column is dropped, so its row is all zeros.
        one_hot_labels = np.eye(len(self.labels) + 1)[posts.labels, :-1]
        dataset = StanceDataset(posts, self._create_source(posts), one_hot_labels, np.arange(len(posts)))
        return dataset.create_sequential_loader(self.batch_size)


def _create_word_source(embedding_table: EmbeddingTable, posts: Posts) -> WordBatchSource:
    inputs = WordInputs(posts.texts, posts.targets)
    return WordBatchSource(inputs, embedding_table.embed_words(inputs.tokenized_texts.words))


class WordDataModule(TaskDataModule):
    """The data of a word net, with the word vectors that the task's `embeddings` settings select."""

    source: WordBatchSource

    def __init__(
        self, task: Task, batch_size: int, soft_labels: SoftLabels | None = None, test_posts: Posts | None = None
    ) -> None:
        if not len(task.train_posts):
            raise StanceError("The data has no labelled training rows.")
        embedding_table, metadata = build_embedding_table(task)
        super().__init__(task, batch_size, partial(_create_word_source, embedding_table), soft_labels, test_posts)
        self.embedding_table = embedding_table
        self.metadata = metadata


class StanceDataModule(WordDataModule):
    """A LightningDataModule for one target and one fold of a data set, to train a `StanceModule`.

    `at` selects another target or fold, and `splits` iterates over all of them.

    Args:
        data: The name of a built-in data set, the path of a file, or a table.
        target: The target to train on, or None for all targets together. If the data has no target column, this is
            the target of every row.
        folds: The number of cross-validation folds. It is ignored if there is a dev set.
        fold: The zero-based index of the validation fold, or None to train on every row. A dev set is fold 0.
        embeddings: A choice of the `embeddings` config group, such as "random". None selects the default.
        batch_size: The maximum number of posts in a training batch. A small data set gets smaller batches.
        seed: The seed of the folds, the batches and random word vectors.
        dev: A file or table of validation rows, which replaces the folds.
        test: A file or table of test rows.
        unlabelled: A file or table of unlabelled posts, for embeddings that are trained on the data.
        labels: The label names, or a mapping from the values in the data to label names.
        codebook: A codebook that defines the labels, as a path or a dict.
        columns: Maps a role, such as "text" or "label", to the name of its column.
        settings: Any other configuration keys, such as `{"embeddings.width": 100}`.

    Attributes:
        labels: The label set. `labels.names` gives the order of the probability columns.

    Raises:
        StanceError: If the data cannot be read or has no labelled training rows, a setting is invalid, or the data
            has no such `target` or `fold`.

    Example:
        ```python
        data = StanceDataModule("sample", target="Remote work", folds=5, fold=0, embeddings="random")
        pl.Trainer(max_epochs=8).fit(StanceModule("tan"), datamodule=data)
        ```
    """

    def __init__(
        self,
        data: Any = "sample",
        target: str | None = None,
        folds: int = 5,
        fold: int | None = 0,
        embeddings: str | None = None,
        batch_size: int = 50,
        seed: int = 0,
        *,
        dev: Any = None,
        test: Any = None,
        unlabelled: Any = None,
        labels: Sequence[str] | Mapping[Any, str] | None = None,
        codebook: Any = None,
        columns: Mapping[str, str] | None = None,
        settings: Mapping[str, Any] | None = None,
    ) -> None:
        is_built_in = isinstance(data, str) and data in DATASET_NAMES
        dataset_name = data if is_built_in else "custom"
        overrides = {"data": dataset_name, "embeddings": embeddings, "cv.folds": folds, "seed": seed}
        config = compose_settings(overrides | dict(settings or {}), {"labels": labels, "columns": columns})
        tables = {
            "train": None if is_built_in else data,
            "dev": dev,
            "test": test,
            "unlabelled": unlabelled,
            "codebook": codebook,
        }
        try:
            corpus = load_corpus(config.data, tables, config.seed, config.cv)
        except MissingTargetError:
            if target is None:
                raise
            corpus = load_corpus(config.data.model_copy(update={"target": target}), tables, config.seed, config.cv)
        test_posts = corpus.test.filter_rows(corpus.test.has_text()).clean_texts()
        # With super() here, `save_hyperparameters` would apply == to each argument, which a DataFrame rejects.
        WordDataModule.__init__(self, make_task(corpus, config), batch_size, test_posts=test_posts)
        self._select_split(target, fold)
        self.save_hyperparameters(
            {
                "data": corpus.name,
                "target": target,
                "folds": folds,
                "fold": fold,
                "embeddings": config.embeddings.name,
                "batch_size": batch_size,
                "seed": seed,
            }
        )
