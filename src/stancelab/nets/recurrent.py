"""A unidirectional or bidirectional LSTM whose hidden states are pooled into one vector per post."""

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding, linear

from stancelab.kernels.onednn import apply_linear
from stancelab.nets.base import MAX_BATCH_TOKENS, Batch, weighted_sum

# Up to this batch size, predicting with nn.LSTM takes less time than loading the scan kernels.
_MAX_NN_LSTM_BATCH_SIZE = 16
# In prediction the scan stores no per-token activations, and large batches amortize its fixed cost per time step.
MAX_SCAN_BATCH_TOKENS = 524_288


class Recurrent(nn.Module):
    """An LSTM with weighted pooling over time.

    Args:
        width: The dimension of the word embeddings.
        hidden: The hidden size of each direction.
        bidirectional: Whether a second LSTM processes each post in reverse.
        peepholes: Whether the input, forget and output gates also depend on the previous cell state.
        target_width: The dimension of the target embedding to concatenate to each word embedding, or 0 for none.

    Attributes:
        size: The output dimension: `hidden` times the number of directions.
    """

    def __init__(self, width: int, hidden: int, bidirectional: bool, peepholes: bool, target_width: int = 0) -> None:
        super().__init__()
        direction_count = 2 if bidirectional else 1
        self.lstms = nn.ModuleList(nn.LSTM(width + target_width, hidden) for _ in range(direction_count))
        # The matrices V of the paper's Equation 2, for the input, forget and output gates.
        self.peepholes = nn.Parameter(torch.zeros(direction_count, hidden, 3 * hidden)) if peepholes else None
        self.embedding_dim = width
        self.reads_target = target_width > 0
        self.size = hidden * direction_count

    def forward(self, batch: Batch, weights: Tensor | None) -> Tensor:
        """Run the LSTM and pool its hidden states.

        Args:
            batch: The posts and their targets.
            weights: Pooling weights of shape (max_length, batch_size), or None for each direction's last state.

        Returns:
            The weighted sum of the hidden states, of shape (batch_size, size).
        """
        steps = torch.arange(len(batch.ids), device=batch.ids.device)[:, None]
        reversed_steps = torch.where(batch.mask, batch.lengths - 1 - steps, steps)
        # (direction_count, max_length, batch_size): the token position that each direction reads at each step.
        positions = torch.stack([steps.expand_as(batch.ids), reversed_steps])[: len(self.lstms)]
        token_ids = batch.ids.expand_as(positions).gather(1, positions)
        if weights is None:
            weights = (steps == batch.lengths - 1).expand_as(positions)
        else:
            weights = weights.expand_as(positions).gather(1, positions)
        run_lstm = self._run_nn_lstm if self._should_use_nn_lstm(batch) else self._run_scan
        return run_lstm(batch, token_ids, weights.float()).to(batch.vectors.dtype)

    def _should_use_nn_lstm(self, batch: Batch) -> bool:
        if self.peepholes is not None:
            return False
        if not batch.ids.is_cpu:
            return True
        is_prediction = batch.cache is not None
        return is_prediction and len(batch.lengths) <= _MAX_NN_LSTM_BATCH_SIZE and batch.ids.numel() <= MAX_BATCH_TOKENS

    def _run_nn_lstm(self, batch: Batch, token_ids: Tensor, weights: Tensor) -> Tensor:
        inputs = embedding(token_ids, batch.vectors)
        if self.reads_target:
            inputs = torch.cat([inputs, batch.target.expand_as(inputs)], -1)
        # Autocast runs cuDNN's LSTM in fp16 even when its dtype is bf16 (ATen's AutocastRNN.cpp). Without loss
        # scaling, small gradients would then underflow.
        with torch.autocast(inputs.device.type, enabled=False):
            pooled_states = []
            for direction_index, lstm in enumerate(self.lstms):
                pooled_states.append(weighted_sum(weights[direction_index], lstm(inputs[direction_index])[0]))
            return torch.cat(pooled_states, -1)

    def _project_inputs(self, batch: Batch, target: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return each distinct word's input projection, the bias plus the target's, and the recurrent weights.

        Their shapes are (word_count, direction_count, 4 * hidden_size), (direction_count, 1 or batch_size,
        4 * hidden_size) and (direction_count, 4 * hidden_size, hidden_size).
        """
        parameters = [lstm.parameters() for lstm in self.lstms]
        input_weights, recurrent_weights, input_biases, recurrent_biases = zip(*parameters, strict=True)
        word_weights = input_weights
        if self.reads_target:
            word_weights = tuple(weight[:, : self.embedding_dim] for weight in input_weights)
        projections = batch.map_distinct_words(self, lambda vectors: apply_linear(vectors, torch.cat(word_weights)))
        bias = (torch.stack(input_biases) + torch.stack(recurrent_biases))[:, None]
        if self.reads_target:
            bias = bias + torch.stack([linear(target, weight[:, self.embedding_dim :]) for weight in input_weights])
        return projections.view(len(projections), len(self.lstms), -1), bias, torch.stack(recurrent_weights)

    def _run_scan(self, batch: Batch, token_ids: Tensor, weights: Tensor) -> Tensor:
        from stancelab.kernels.lstm_scan import LstmScan  # Numba is slow to import.

        direction_count = len(self.lstms)
        sorted_indices = batch.lengths.argsort(descending=True, stable=True)
        target = batch.target[sorted_indices] if self.reads_target else batch.target
        projections, bias, recurrent_weight = self._project_inputs(batch, target)
        projections = projections.flatten(0, 1)
        if self.peepholes is not None:
            input_peephole, forget_peephole, output_peephole = self.peepholes.chunk(3, -1)
            # The candidate cell state has no peephole.
            peepholes = [input_peephole, forget_peephole, torch.zeros_like(input_peephole), output_peephole]
            recurrent_weight = torch.cat([recurrent_weight, torch.cat(peepholes, -1).mT], -1)
        projection_row_indices = (
            token_ids * direction_count + torch.arange(direction_count, device=token_ids.device)[:, None, None]
        )
        # The scan supports only these two dtypes.
        dtype = torch.bfloat16 if projections.dtype == torch.bfloat16 else torch.float32
        scan_inputs = (
            projections.to(dtype),
            bias.float(),
            recurrent_weight.to(dtype),
            weights.index_select(2, sorted_indices),
            projection_row_indices.index_select(2, sorted_indices),
        )
        cpu_inputs = [tensor.cpu() for tensor in scan_inputs]
        with torch.autocast("cpu", enabled=False):
            pooled_states: Tensor = LstmScan.apply(*cpu_inputs, batch.mask.sum(1).tolist())
        return pooled_states.to(token_ids.device).transpose(0, 1).index_select(0, sorted_indices.argsort()).flatten(1)
