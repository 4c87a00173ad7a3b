"""The components of a DataLoader: a map-style dataset of posts, and samplers that batch them by length."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import BatchSampler, DataLoader, Dataset, DistributedSampler

from stancelab.core.posts import Posts
from stancelab.text.vocabulary import create_length_batches

# Posts longer than this many tokens get smaller batches, which bounds memory.
_LONG_POST_TOKEN_COUNT = 512
# A batch has at most the tokens of this many posts of `_LONG_POST_TOKEN_COUNT`.
_MAX_LONG_POSTS_PER_BATCH = 64
# The largest relative change of a length in bucketing. It changes which posts share a batch in each epoch.
DEFAULT_LENGTH_NOISE = 0.2


class InputSource(Protocol):
    """A callable that builds a network's input from row indices."""

    # The token count of each row.
    lengths: np.ndarray
    # The size of a validation batch, as a multiple of the training batch size.
    validation_batch_multiplier: int

    def __call__(self, row_indices: np.ndarray, /) -> Any:
        """Return the network's input for `row_indices`. It has a method `to(device)`."""


class StanceExample(NamedTuple):
    """One item of a `StanceDataset`."""

    # The post's index in the input source, which holds its tokens.
    row: int
    text: str
    target: str
    # Shape (label_count,): one-hot, or a teacher's probabilities. Zeros for an unlabelled post.
    soft_label: np.ndarray


@dataclass
class StanceBatch:
    """One batch of network inputs and their labels."""

    inputs: Any
    # Shape (batch_size, label_count): one-hot, or a teacher's probabilities. Zeros for an unlabelled post.
    soft_labels: Tensor
    # The row index of each post, which stays on the CPU.
    row_indices: Tensor

    def to(self, device: torch.device, **options: Any) -> "StanceBatch":
        """Return a copy whose inputs and labels are on `device`."""
        return StanceBatch(self.inputs.to(device), self.soft_labels.to(device), self.row_indices)


class StanceDataset(Dataset[StanceExample]):
    """A map-style dataset with an item for each of `row_indices`, which index `posts`, `source` and `soft_labels`."""

    def __init__(self, posts: Posts, source: InputSource, soft_labels: np.ndarray, row_indices: np.ndarray) -> None:
        self.posts = posts
        self.source = source
        self.soft_labels = soft_labels.astype(np.float32)
        self.row_indices = row_indices
        # The token count of each item.
        self.lengths = source.lengths[row_indices]

    def __len__(self) -> int:
        return len(self.row_indices)

    def __getitem__(self, index: int) -> StanceExample:
        return self._get_example(int(self.row_indices[index]))

    def __getitems__(self, indices: Sequence[int]) -> list[StanceExample]:
        return list(map(self._get_example, self.row_indices[np.asarray(indices, int)].tolist()))

    def _get_example(self, row_index: int) -> StanceExample:
        return StanceExample(
            row_index, self.posts.texts[row_index], self.posts.targets[row_index], self.soft_labels[row_index]
        )

    def collate(self, examples: Sequence[StanceExample]) -> StanceBatch:
        """Return the batch of `examples`. Its inputs come from their `row`, since the texts are already tokenized."""
        row_indices = np.array([example.row for example in examples], np.int64)
        soft_labels = np.array([example.soft_label for example in examples], np.float32)
        return StanceBatch(self.source(row_indices), torch.from_numpy(soft_labels), torch.from_numpy(row_indices))

    def create_sequential_loader(self, batch_size: int) -> DataLoader[Any]:
        """Return a loader of the items in order."""
        return self._create_loader(LengthBatchSampler(range(len(self)), batch_size, False, self.lengths))

    def create_shuffled_loader(
        self, batch_size: int, bucket_by_length: bool, seed: int, length_noise: float
    ) -> DataLoader[Any]:
        """Return a loader that reshuffles the items each epoch."""
        single_process_sampler: DistributedSampler[int] = DistributedSampler(self, num_replicas=1, rank=0)
        return self._create_loader(
            ShuffledBatchSampler(single_process_sampler, batch_size, False, bucket_by_length, seed, length_noise)
        )

    def _create_loader(self, batch_sampler: BatchSampler) -> DataLoader[Any]:
        # A separate generator leaves the global random state, which dropout uses, unchanged.
        return DataLoader(self, batch_sampler=batch_sampler, collate_fn=self.collate, generator=torch.Generator())


def _split_into_batches(indices: np.ndarray, lengths: np.ndarray, batch_size: int) -> list[list[int]]:
    """Split `indices`, in order, into batches of at most `batch_size` items and a bounded number of tokens."""
    max_tokens = min(batch_size, _MAX_LONG_POSTS_PER_BATCH) * _LONG_POST_TOKEN_COUNT
    return [batch.tolist() for batch in create_length_batches(indices, lengths, batch_size, max_tokens)]


# To distribute a loader, Lightning constructs its batch sampler again with another `sampler`. For a loader that was
# created outside a datamodule's hook, it passes only the arguments of `BatchSampler`, so the others have defaults.


class LengthBatchSampler(BatchSampler):
    """A batch sampler that keeps the order of `sampler`, and makes smaller batches of the items with long `lengths`."""

    def __init__(
        self, sampler: Iterable[int], batch_size: int, drop_last: bool, lengths: np.ndarray | None = None
    ) -> None:
        super().__init__(sampler, batch_size, drop_last)
        if lengths is None:
            self._batches = list(super().__iter__())
        else:
            self._batches = _split_into_batches(np.fromiter(sampler, int), lengths, batch_size)

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[list[int]]:
        return iter(self._batches)


class ShuffledBatchSampler(BatchSampler):
    """A batch sampler that reshuffles each epoch. With `bucket_by_length`, a batch has posts of similar length.

    `sampler` provides the dataset, the epoch and the process's rank. All processes create the same batches, and each
    takes an equal number of them, which distributed training requires.
    """

    sampler: Any

    def __init__(
        self,
        sampler: DistributedSampler[int],
        batch_size: int,
        drop_last: bool,
        bucket_by_length: bool = True,
        seed: int = 0,
        length_noise: float = DEFAULT_LENGTH_NOISE,
    ) -> None:
        super().__init__(sampler, batch_size, drop_last)
        self.bucket_by_length = bucket_by_length
        self.seed = seed
        self.length_noise = length_noise
        self._batch_count = len(self._create_batches(0))

    def _create_batches(self, epoch: int) -> list[list[int]]:
        rng = np.random.default_rng([self.seed, epoch])
        lengths = self.sampler.dataset.lengths
        sort_keys = rng.uniform(1 - self.length_noise, 1 + self.length_noise, len(lengths))
        if self.bucket_by_length:
            sort_keys *= lengths
        # Long posts sort last, by their exact length.
        sorted_indices = np.argsort(np.where(lengths > _LONG_POST_TOKEN_COUNT, 2 * lengths, sort_keys), kind="stable")
        batches = _split_into_batches(sorted_indices, lengths, self.batch_size)
        process_count = self.sampler.num_replicas
        padded_count = process_count * math.ceil(len(batches) / process_count)
        batch_indices = np.resize(rng.permutation(len(batches)), padded_count)
        return [batches[index] for index in batch_indices[self.sampler.rank :: process_count]]

    def __len__(self) -> int:
        return self._batch_count

    def __iter__(self) -> Iterator[list[int]]:
        # This must be a generator: on resuming, Lightning calls `set_epoch` after `__iter__`.
        batches = self._create_batches(self.sampler.epoch)
        # A loop that never calls `set_epoch` still gets a new order each time.
        self.sampler.set_epoch(self.sampler.epoch + 1)
        yield from batches
