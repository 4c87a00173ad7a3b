"""Zero-shot logits from an NLI encoder's features. recipes/general_head rebuilds the bundled general heads."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from safetensors.numpy import load_file

from stancelab.core.labels import LabelSet
from stancelab.core.predictions import softmax
from stancelab.encoders.encoder import Pooling
from stancelab.encoders.hub import EncoderSource
from stancelab.encoders.hypotheses import (
    DEFINITIONS_HYPOTHESIS,
    NLI_LOGITS_SLICE,
    HypothesisEncoder,
    get_upper_layer_groups,
)
from stancelab.encoders.weights import convert_to_fp32, memory_map_arrays
from stancelab.utils.filesystem import write_arrays

HEADS_DIRECTORY = Path(__file__).parent / "heads"

# The arrays of a general head, by their keys in saved models:
#   signature       `compute_signature` of the encoder that the head was fitted on
#   layers          the encoder layers that it reads, counted from 1
#   mean, spread    each feature's mean and standard deviation in its training rows
#   slopes, bias    the coefficients, of shape (feature_count, 3), and the intercepts of FAVOR, AGAINST and NONE
HeadArrays = dict[str, np.ndarray]

# Converts least-squares outputs, which span about 0 to 1, to the scale of other models' logits.
LOGIT_SCALE = 4
# Subtracted from the NONE logit, because NLI models classify an implicit stance as neutral.
_NLI_NEUTRAL_DISCOUNT = 6.0
# NLI logits are overconfident as stance logits.
_NLI_INVERSE_TEMPERATURE = 0.6
# The indices of FAVOR, AGAINST and NONE in (entailment, neutral, contradiction).
_NLI_INDICES_BY_HYPOTHESIS = {"favor": [0, 2, 1], "against": [2, 0, 1]}
_ROW_CHUNK_SIZE = 32
_HEAD_FILE_NAME = "general_head.safetensors"


def compute_signature(source: EncoderSource) -> np.ndarray:
    """Return the SHA-256 digest of the classifier's weights, which identifies an encoder under any name or path."""
    hasher = hashlib.sha256()
    for path in sorted(source.path.glob("model*.safetensors")):
        for name, array in sorted(memory_map_arrays(path).items()):
            if name.startswith("classifier."):
                hasher.update(convert_to_fp32(array).tobytes())
    return np.frombuffer(hasher.digest(), np.uint8)


def find_general_head(source: EncoderSource) -> HeadArrays | None:
    """Return the bundled head that was fitted on the encoder `source`, or None if there is none."""
    signature = compute_signature(source)
    for path in HEADS_DIRECTORY.glob("*.safetensors"):
        head = load_file(path)
        if np.array_equal(head["signature"], signature):
            return head
    return None


def is_supported(source: EncoderSource, labels: LabelSet) -> bool:
    """Return whether `source` is an NLI encoder, and `labels` are stances or all have definitions."""
    if source.nli_label_indices is None:
        return False
    return labels.stances is not None or set(labels.definitions) == set(labels.names)


def _compute_head_logits(head: HeadArrays, features: np.ndarray) -> np.ndarray:
    """Return the logits of FAVOR, AGAINST and NONE for fp16 `features` of shape (post_count, feature_count)."""
    chunks = np.array_split(features, 1 + len(features) // _ROW_CHUNK_SIZE)
    mean = head["mean"].astype(float)
    coefficients = np.ascontiguousarray(head["slopes"].T, float)
    # einsum uses no BLAS, whose sums may depend on the number of threads.
    outputs = [np.einsum("pf,lf->pl", chunk - mean, coefficients) for chunk in chunks]
    logits: np.ndarray = LOGIT_SCALE * (np.concatenate(outputs) + head["bias"])
    return logits


def _convert_nli_logits(hypothesis_encoder: HypothesisEncoder, features: np.ndarray) -> np.ndarray:
    """Return the logits of FAVOR, AGAINST and NONE from the NLI probabilities, averaged over the hypotheses."""
    nli_logits = [
        features[:, index, NLI_LOGITS_SLICE][:, _NLI_INDICES_BY_HYPOTHESIS[name]]
        for index, name in enumerate(hypothesis_encoder.hypothesis_names)
    ]
    logits: np.ndarray = np.log(softmax(np.array(nli_logits, float)).mean(0))
    # A model of format 1 stores its discount in the predictor's bias.
    if hypothesis_encoder.feature_extractor.encoder.options.preprocessing_version > 1:
        logits = _NLI_INVERSE_TEMPERATURE * (logits - [0, 0, _NLI_NEUTRAL_DISCOUNT])
    return logits


@dataclass
class ZeroShotModel:
    """A classifier of an NLI encoder's features that needs no labelled posts.

    It scores stances with `head` or, if that is None, with the encoder's NLI logits. It scores any other label by the
    entailment probability of its definition.
    """

    head: HeadArrays | None

    @classmethod
    def from_source(cls, source: EncoderSource, labels: LabelSet) -> Self:
        """Return the model for the encoder `source`, with its general head if `labels` are stances."""
        return cls(find_general_head(source) if labels.stances else None)

    def get_pooling(self, source: EncoderSource) -> Pooling:
        """Return the pooling that gives the features for `compute_logits`."""
        if self.head:
            return Pooling(tuple((layer,) for layer in self.head["layers"].tolist()))
        return Pooling(get_upper_layer_groups(source.layer_count), has_nli_logits=True)

    def compute_logits(self, hypothesis_encoder: HypothesisEncoder, features: np.ndarray) -> np.ndarray:
        """Return logits of shape (post_count, label_count) for the `features` that `hypothesis_encoder` computed."""
        hypothesis_names = hypothesis_encoder.hypothesis_names
        if hypothesis_names == [DEFINITIONS_HYPOTHESIS]:
            nli_probabilities = softmax(features[..., NLI_LOGITS_SLICE].astype(float))
            entailment_log_probabilities: np.ndarray = np.log(nli_probabilities[..., 0])
            return _NLI_INVERSE_TEMPERATURE * entailment_log_probabilities
        if self.head:
            stance_logits = _compute_head_logits(self.head, features[:, hypothesis_names.index("favor")])
        else:
            stance_logits = _convert_nli_logits(hypothesis_encoder, features)
        return stance_logits[:, list(hypothesis_encoder.labels.stances or ())]

    def compute_regression_outputs(self, hypothesis_encoder: HypothesisEncoder, features: np.ndarray) -> np.ndarray:
        """Return the predictions of `compute_logits` on the least-squares scale of about 0 to 1."""
        logits = self.compute_logits(hypothesis_encoder, features)
        return logits / LOGIT_SCALE if self.head else softmax(logits)

    def save(self, directory: Path) -> None:
        """Write the head to `directory`, so that a new bundled head does not change a saved model's predictions."""
        if self.head:
            write_arrays(directory / _HEAD_FILE_NAME, self.head)

    @classmethod
    def load(cls, directory: Path) -> Self:
        """Load the model that `save` wrote to `directory`."""
        path = directory / _HEAD_FILE_NAME
        return cls(load_file(path) if path.exists() else None)
