"""The networks that are fine-tuned on (post, hypothesis) pairs: an encoder with a new head, or with its NLI head."""

import re
from typing import Any, Self

import torch
from torch import Tensor, nn

from stancelab.core.labels import AGAINST, FAVOR, NONE, LabelSet
from stancelab.encoders.hub import EncoderSource
from stancelab.models.finetuned import lora
from stancelab.models.finetuned.frozen_layers import remove_frozen_layers
from stancelab.models.finetuned.pruning import prune_last_layer, prune_relative_positions
from stancelab.nets.embedding import Network

# The output layer is not pretrained, so it needs a higher learning rate than the encoder.
_HEAD_LEARNING_RATE = 1e-3
# The stance that entailment, neutral and contradiction of the hypothesis "I am in favor of ..." each imply.
_STANCE_BY_NLI_LABEL = (FAVOR, NONE, AGAINST)
# An NLI model is overconfident, and calls most implicit stances neutral. These are the output layer's initial values.
_INITIAL_NLI_SCALE = 0.25
_INITIAL_NONE_BIAS = -1.25
_LAYER_INDEX_PATTERN = re.compile(r"\.(\d+)\.")


def get_layer_index(parameter_name: str) -> int | None:
    """Return the index of the layer that has `parameter_name`, or None for a parameter outside the layers."""
    match = _LAYER_INDEX_PATTERN.search(parameter_name)
    return int(match[1]) if match else None


class EncoderClassifier(Network):
    """A pretrained encoder with an output layer. Saved weights are keyed by the names of these two attributes."""

    def __init__(self, encoder: nn.Module, output_layer: nn.Module, weight_decay: float) -> None:
        super().__init__()
        self.encoder: Any = encoder
        self.classify = output_layer
        self.weight_decay = weight_decay
        self.default_scheduler = {
            "_target_": "transformers.get_linear_schedule_with_warmup",
            "num_warmup_steps": 0.1,
            "num_training_steps": None,
        }

    def get_parameter_groups(self) -> list[dict[str, Any]]:
        """Return the optimizer's parameter groups: the encoder's trainable parameters, and the output layer."""
        encoder_parameters = [parameter for parameter in self.encoder.parameters() if parameter.requires_grad]
        return [
            {"params": encoder_parameters, "weight_decay": self.weight_decay},
            {"params": list(self.classify.parameters()), "lr": _HEAD_LEARNING_RATE, "weight_decay": self.weight_decay},
        ]

    def create_default_optimizer(self, lr: float) -> torch.optim.Optimizer:
        """Return the default optimizer, AdamW."""
        return torch.optim.AdamW(self.get_parameter_groups(), lr, fused=True)

    def get_saved_tensors(self) -> dict[str, Tensor]:
        """Return the tensors to save: only the trainable parameters, with any adapters as their two factors."""
        return lora.replace_adapter_tensors(self, dict(self.get_trainable_parameters()))

    def _is_head_parameter(self, name: str) -> bool:
        """Return whether the encoder's parameter `name` belongs to a pretrained head, which is always trained."""
        return False

    def _find_top_layer_parameters(self, trainable_layer_count: int | None) -> set[str]:
        layer_index_by_name = {}
        for name, _ in self.encoder.named_parameters():
            if (layer_index := get_layer_index(name)) is not None:
                layer_index_by_name[name] = layer_index
        layer_count = max(layer_index_by_name.values(), default=0) + 1
        first_trainable_index = 0 if trainable_layer_count is None else layer_count - trainable_layer_count
        return {name for name, layer_index in layer_index_by_name.items() if layer_index >= first_trainable_index}

    def select_trainable_parameters(self, layer_count: int | None, lora_rank: int | None, lora_alpha: int) -> None:
        """Train only the head and the top `layer_count` layers or, with `lora_rank`, adapters in those layers.

        None selects all layers. The token embeddings are always frozen: the table is large, and few of its rows would
        be updated.
        """
        trainable_names = self._find_top_layer_parameters(layer_count)
        if lora_rank:
            trainable_names = lora.add_adapters(self.encoder, trainable_names, lora_rank, lora_alpha)
        for name, parameter in self.encoder.named_parameters():
            parameter.requires_grad_(name in trainable_names or self._is_head_parameter(name))

    def prune_encoder(self, frozen_layer_count: int) -> None:
        """Remove unused computations, and the lowest `frozen_layer_count` layers. This needs `can_split_encoder`."""
        prune_relative_positions(self._get_transformer())
        if frozen_layer_count:
            remove_frozen_layers(self._get_transformer(), frozen_layer_count)

    def train(self, mode: bool = True) -> Self:
        """Set the training mode of the head only."""
        # The layers' dropout stays off: on a CPU, sampling its masks takes longer than the matrix products.
        super().train(mode)
        self._get_transformer().eval()
        return self

    def _get_transformer(self) -> Any:
        """Return the part of the encoder that is not a pretrained head."""
        return self.encoder


class MeanPoolingClassifier(EncoderClassifier):
    """An encoder whose mean hidden state feeds a randomly initialized layer."""

    def __init__(
        self,
        source: EncoderSource,
        labels: LabelSet,
        dropout: float = 0,
        weight_decay: float = 0,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        encoder = source.load_pretrained("AutoModel", dtype=dtype)
        output_layer = nn.Sequential(nn.Dropout(dropout), nn.Linear(encoder.config.hidden_size, len(labels)))
        super().__init__(encoder, output_layer, weight_decay)

    def forward(self, inputs: dict[str, Tensor]) -> Tensor:
        """Return (batch, labels) logits."""
        mask = inputs["attention_mask"].unsqueeze(-1)
        hidden_states = self.encoder(**inputs).last_hidden_state.float()
        logits: Tensor = self.classify((hidden_states * mask).sum(1) / mask.sum(1))
        return logits


class NliClassifier(EncoderClassifier):
    """An NLI model whose three logits map to the stances, so that it predicts zero-shot before the first step."""

    # A saved tensor that only this class has.
    OUTPUT_WEIGHT_NAME = "classify.weight"

    def __init__(
        self,
        source: EncoderSource,
        labels: LabelSet,
        dropout: float = 0,
        weight_decay: float = 0,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        assert source.nli_label_indices and labels.stances
        nli_index_by_stance = dict(zip(_STANCE_BY_NLI_LABEL, source.nli_label_indices, strict=True))
        nli_indices = [nli_index_by_stance[stance] for stance in labels.stances]
        output_layer = nn.Linear(len(_STANCE_BY_NLI_LABEL), len(labels))
        output_layer.weight.data = _INITIAL_NLI_SCALE * torch.eye(output_layer.in_features)[nli_indices]
        output_layer.bias.data = _INITIAL_NONE_BIAS * torch.tensor([stance == NONE for stance in labels.stances])
        encoder = source.load_pretrained("AutoModelForSequenceClassification", dtype=dtype)
        super().__init__(encoder, output_layer, weight_decay)
        for name, module in encoder.named_modules():
            if isinstance(module, nn.Dropout) and self._is_head_parameter(name):
                module.p = dropout

    @staticmethod
    def is_applicable(source: EncoderSource, labels: LabelSet) -> bool:
        """Return whether `source` is an NLI model, and `labels` are stances."""
        return source.nli_label_indices is not None and labels.stances is not None

    def _is_head_parameter(self, name: str) -> bool:
        # BERT's pooler is part of its base model.
        return not name.startswith(f"{self.encoder.base_model_prefix}.") or ".pooler." in name

    def _get_transformer(self) -> Any:
        return self.encoder.base_model

    def prune_encoder(self, frozen_layer_count: int) -> None:
        """Prune the last layer too."""
        prune_last_layer(self._get_transformer())
        super().prune_encoder(frozen_layer_count)

    def forward(self, inputs: dict[str, Tensor]) -> Tensor:
        """Return (batch, labels) logits."""
        logits: Tensor = self.classify(self.encoder(**inputs).logits.float())
        return logits
