"""Distils static word embeddings from an encoder, by encoding each word without context."""

from collections.abc import Sequence

import numpy as np
import torch

from stancelab.encoders.encoder import Encoder
from stancelab.encoders.transformers_backend import make_equal_length_batches
from stancelab.utils.console import Progress
from stancelab.utils.devices import map_in_threads

_MAX_SUBWORDS_PER_WORD = 14


class Distiller:
    """An encoder that embeds a word or a subword as the mean of its hidden states after `layer_count` layers."""

    def __init__(self, encoder: Encoder, layer_count: int | None = None) -> None:
        self.tokenizer = encoder.tokenizer
        self.device = encoder.device
        options = {} if layer_count is None else {"num_hidden_layers": layer_count}
        model = encoder.source.load_pretrained("AutoModel", dtype=encoder.dtype, **options)
        self.model = model.to(self.device).eval()

    def read_tokenizer_json(self) -> str | None:
        """Return the serialized tokenizer, which splits out-of-vocabulary words, or None if it is not serializable."""
        json_path = self.tokenizer.json_path
        return json_path.read_text(encoding="utf-8") if json_path else None

    def embed_subwords(self) -> np.ndarray:
        """Embed each entry of the encoder's vocabulary. The result has no rows if the tokenizer is not serializable."""
        subword_count = self.tokenizer.info.vocabulary_size if self.tokenizer.json_path else 0
        return self._embed_sequences([[token_id] for token_id in range(subword_count)])

    def embed_words(self, words: Sequence[str]) -> np.ndarray:
        """Return embeddings of shape (word_count, hidden_size)."""
        sequences = self.tokenizer.tokenize_texts(words)
        return self._embed_sequences([token_ids[:_MAX_SUBWORDS_PER_WORD] for token_ids in sequences])

    def _embed_sequences(self, sequences: list[list[int]]) -> np.ndarray:
        prefix, suffix = self.tokenizer.info.single_special_ids
        inputs = [[*prefix, *token_ids, *suffix] or [self.tokenizer.info.padding_id] for token_ids in sequences]

        def embed_batch(indices: np.ndarray) -> np.ndarray:
            input_ids = torch.tensor([inputs[index] for index in indices], device=self.device)
            states = self.model(input_ids=input_ids, attention_mask=torch.ones_like(input_ids)).last_hidden_state
            mean_states: np.ndarray = states.float().mean(1).cpu().numpy()
            return mean_states

        batches = make_equal_length_batches(np.array(list(map(len, inputs)), int), self.device)
        vectors = np.empty((len(inputs), self.model.config.hidden_size), np.float32)
        with Progress("Distilling vectors", len(inputs), "words") as progress:
            for indices, batch_vectors in zip(batches, map_in_threads(embed_batch, batches, self.device), strict=True):
                vectors[indices] = batch_vectors
                progress.update(len(indices))
        return vectors
