"""Spreads the linear layers of one fit over several cores, with results that do not depend on the number of cores."""

from functools import partial
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn

from stancelab.kernels.onednn import TrainingLinear, is_fp32_on_cpu
from stancelab.utils.threads import map_on_cores

# Every product has this many blocks of columns on any machine, so its rounding is the same.
_BLOCK_COUNT = 4
# A smaller weight does not amortize starting the threads.
_MIN_WEIGHT_SIZE = 2**16


def _multiply_in_blocks(left: Tensor, right: Tensor) -> Tensor:
    left_array = left.detach().numpy()
    right_array = right.detach().numpy()
    output = np.empty((len(left), right.shape[1]), np.float32)

    def multiply_block(columns: slice) -> None:
        np.matmul(left_array, right_array[:, columns], out=output[:, columns])

    boundaries = np.linspace(0, right.shape[1], _BLOCK_COUNT + 1, dtype=int)
    list(map_on_cores(multiply_block, [slice(start, end) for start, end in pairwise(boundaries)]))
    return torch.from_numpy(output)


def _run_linear(linear: nn.Linear, inputs: Tensor) -> Tensor:
    if not is_fp32_on_cpu(inputs):
        return nn.Linear.forward(linear, inputs)
    outputs: Tensor = TrainingLinear.apply(inputs.flatten(0, -2), linear.weight, _multiply_in_blocks)
    if linear.bias is not None:
        outputs = outputs + linear.bias
    return outputs.unflatten(0, inputs.shape[:-1])


def parallelize_linear_layers(model: nn.Module) -> None:
    """Make each large linear layer of `model` multiply fp32 tensors on a CPU in threads, forward and backward."""
    for module in model.modules():
        if type(module) is nn.Linear and module.weight.numel() >= _MIN_WEIGHT_SIZE:
            module.forward = partial(_run_linear, module)  # type: ignore[method-assign]
