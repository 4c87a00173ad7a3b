"""An encoder with the options that a model saves for it, and the interface of the backends that run it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, Self, TypeVar

import numpy as np

from stancelab.core.predictor import DropCachesOnPickleMixin
from stancelab.core.settings import TrainerSettings
from stancelab.encoders.encodings import Encodings
from stancelab.encoders.hub import EncoderSource
from stancelab.encoders.int8.checkpoint import is_supported
from stancelab.encoders.records import EncoderOptionsRecord, EncoderRecord
from stancelab.encoders.tokenizer import Tokenizer
from stancelab.errors import StanceError

# The int8 backend encodes a few posts without torch, so only the members that need it import it.
if TYPE_CHECKING:
    import torch

Result = TypeVar("Result")

# Features are stored in fp16, and clipped to this magnitude.
MAX_FEATURE_VALUE = 6e4
# The version of the hypothesis templates and the text normalization. Models in format 1 have version 1.
PREPROCESSING_VERSION = 2


@dataclass(frozen=True)
class Pooling:
    """The encoder outputs that make up a feature vector."""

    # Groups of 1-based layer numbers. Each group gives each sentence's mean hidden state over its tokens and layers.
    layer_groups: tuple[tuple[int, ...], ...]
    # Whether the logits of entailment, neutral and contradiction are appended.
    has_nli_logits: bool = False


class Backend(Protocol):
    """An implementation of an encoder's forward pass and pooling."""

    def make_batches(self, lengths: np.ndarray) -> list[np.ndarray]:
        """Partition inputs into batches.

        Args:
            lengths: The token count of each input, of shape (input_count,).

        Returns:
            The input indices of each batch.
        """

    def map_batches(self, function: Callable[[np.ndarray], Result], batches: list[np.ndarray]) -> Iterator[Result]:
        """Apply `function`, which calls this backend, to each batch, with the threads that suit the backend.

        Args:
            function: Takes the input indices of one batch.
            batches: The input indices of each batch.

        Returns:
            The result for each batch, in order.
        """

    def __call__(self, inputs: Encodings, sentence_count: int) -> list[np.ndarray]:
        """Compute one batch's features.

        Args:
            inputs: The tokenized batch.
            sentence_count: 1 for single texts, or 2 for text pairs.

        Returns:
            An fp16 array of shape (input_count, sentence_count * hidden_size) for each layer group, followed by the
            NLI logits, of shape (input_count, 3), if the pooling has them.
        """


@dataclass(frozen=True)
class EncoderOptions:
    """The options that a saved model needs to reproduce its encoder's features."""

    # "int8", "fp32" or "bf16". Without hardware support, "bf16" runs in fp32.
    precision: str
    preprocessing_version: int = PREPROCESSING_VERSION
    # The value of `Tokenizer.checksum` in training, or None if it was not saved.
    tokenizer_checksum: str | None = None


def _resolve_device_type(device: str) -> str:
    if device == "cpu":
        return device
    from stancelab.utils.devices import resolve_device

    return resolve_device(device).type


@dataclass
class Encoder(DropCachesOnPickleMixin):
    """A pretrained encoder with one model's options and device."""

    source: EncoderSource
    options: EncoderOptions
    # "cpu", "cuda" or "mps".
    device_type: str

    @classmethod
    def from_source(cls, source: EncoderSource, device: str = "cpu", precision: str = "auto") -> Self:
        """Create an encoder. `precision="auto"` selects int8 for a supported architecture on a CPU, else bf16."""
        if precision == "auto":
            precision = "int8" if device == "cpu" and is_supported(source.config) else "bf16"
        else:
            precision = "bf16" if precision.startswith("bf16") else "fp32"
        return cls(source, EncoderOptions(precision), _resolve_device_type(device))

    @classmethod
    def from_trainer_settings(cls, source: EncoderSource, trainer: TrainerSettings) -> Self:
        """Create an encoder with the accelerator and the precision of `trainer`."""
        return cls.from_source(source, trainer.accelerator, trainer.precision)

    @property
    def device(self) -> "torch.device":
        """The device that runs the encoder."""
        import torch

        return torch.device(self.device_type)

    @property
    def precision(self) -> str:
        """The effective precision on this device. The int8 backend runs only on a CPU."""
        if self.options.precision == "int8" and self.device_type == "cpu":
            return "int8"
        return "bf16" if self.dtype.itemsize == 2 else "fp32"

    @property
    def dtype(self) -> "torch.dtype":
        """The dtype of the weights in a floating-point backend."""
        import torch

        from stancelab.kernels.precision import has_native_bf16

        return torch.bfloat16 if self.options.precision != "fp32" and has_native_bf16(self.device) else torch.float32

    @property
    def metadata(self) -> dict[str, Any]:
        """The description of this encoder in a run's metrics."""
        return {
            "encoder": self.source.name,
            "revision": self.source.revision,
            "precision": self.precision,
            "device": self.device_type,
        }

    @cached_property
    def tokenizer(self) -> Tokenizer:
        """The tokenizer, verified against the checksum from training."""
        tokenizer = Tokenizer(
            self.source, normalize=self.options.preprocessing_version > 1, use_threads=self.device_type != "cpu"
        )
        if self.options.tokenizer_checksum not in (None, tokenizer.checksum):
            raise StanceError(
                f"Tokenization mismatch for the encoder {self.source.name}: the installed versions of transformers and "
                "tokenizers tokenize text differently from those that trained this model. Install the versions in its "
                "run's metrics.json, or train it again."
            )
        return tokenizer

    def save(self, directory: Path) -> EncoderRecord:
        """Return this encoder's record, and copy a local encoder's files into `directory`."""
        options = EncoderOptionsRecord(
            precision=self.options.precision,
            preprocessing_version=self.options.preprocessing_version,
            tokenizer_checksum=self.tokenizer.checksum,
        )
        return EncoderRecord(source=self.source.save(directory), options=options)

    @classmethod
    def from_record(cls, directory: Path, record: EncoderRecord, device: str) -> Self:
        """Recreate the encoder that `save` wrote to `directory` and described in `record`."""
        options = EncoderOptions(
            record.options.precision, record.options.preprocessing_version, record.options.tokenizer_checksum
        )
        return cls(EncoderSource.from_record(directory, record.source), options, _resolve_device_type(device))
