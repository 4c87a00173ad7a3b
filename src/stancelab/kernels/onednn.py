"""Matrix multiplication through PyTorch's private oneDNN operators, with portable fallbacks."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from stancelab.utils.console import log

# oneDNN compiles a kernel for each distinct row count, so int8 inputs are padded to a multiple of this.
INT8_ROW_MULTIPLE = 8

Matmul = Callable[[torch.Tensor], torch.Tensor]


def round_up_row_count(row_count: int) -> int:
    """Round `row_count` up by at most an eighth, since oneDNN compiles and caches a kernel for each distinct shape."""
    multiple = 1 << max(0, row_count.bit_length() - 4)
    return row_count + -row_count % multiple


@cache
def _log_fallback(operator_name: str) -> None:
    log.warning("This PyTorch lacks a working %s, so stancelab uses a slower equivalent.", operator_name)


@cache
def _get_linear_operator() -> Any:
    """Return oneDNN's private fp32 operator, or None where it is missing or slow."""
    # MKL indicates an x86 build. On other processors oneDNN has only slow reference kernels.
    if not torch.backends.mkl.is_available():
        return None
    try:
        operator = torch.ops.mkldnn._linear_pointwise.default
        operator(torch.ones(1, 1), torch.ones(1, 1), None, "none", [], "")
    except (AttributeError, RuntimeError):
        _log_fallback("mkldnn._linear_pointwise")
        return None
    return operator


def _call_linear_operator(inputs: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    output: torch.Tensor = _get_linear_operator()(inputs, weight, None, "none", [], "")
    return output


def multiply_for_training(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """Return `left @ right`, without recording a gradient.

    For a training step's shapes, NumPy's OpenBLAS is about a quarter faster than oneDNN on AVX2, and copies no
    transposed operand. It is used only when torch has one thread, since their thread pools would compete for cores.
    """
    if left.dtype != torch.float32:
        return left @ right
    if torch.get_num_threads() == 1 or not _get_linear_operator():
        return torch.from_numpy(left.detach().numpy() @ right.detach().numpy())
    return _call_linear_operator(left, right.T)


class TrainingLinear(torch.autograd.Function):
    """A linear layer without a bias, whose forward and backward passes use the matrix product `multiply`."""

    @staticmethod
    def forward(ctx: Any, inputs: torch.Tensor, weight: torch.Tensor, multiply: Callable[..., torch.Tensor]) -> Any:
        """Return `inputs @ weight.T`."""
        ctx.save_for_backward(inputs, weight)
        ctx.multiply = multiply
        return multiply(inputs, weight.T)

    @staticmethod
    def backward(ctx: Any, grad_output: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        """Return the gradients that are required of `inputs` and `weight`."""
        inputs, weight = ctx.saved_tensors
        grad_inputs = ctx.multiply(grad_output, weight) if ctx.needs_input_grad[0] else None
        grad_weight = ctx.multiply(grad_output.T, inputs) if ctx.needs_input_grad[1] else None
        return grad_inputs, grad_weight, None


def is_fp32_on_cpu(inputs: torch.Tensor) -> bool:
    """Return whether PyTorch would multiply `inputs` in fp32 on a CPU."""
    return inputs.is_cpu and inputs.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")


def apply_linear(inputs: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """Return `inputs @ weight.T` for two matrices, through oneDNN or OpenBLAS if they are fp32 on a CPU.

    PyTorch dispatches fp32 matrix multiplication to MKL, which on AMD processors has as little as half oneDNN's speed.
    """
    if not (is_fp32_on_cpu(inputs) and _get_linear_operator()):
        return torch.nn.functional.linear(inputs, weight)
    if not torch.is_grad_enabled():
        return _call_linear_operator(inputs, weight)
    output: torch.Tensor = TrainingLinear.apply(inputs, weight, multiply_for_training)
    return output


def _create_onednn_matmul(quantized_weight: torch.Tensor) -> Matmul:
    """Use oneDNN's int8 kernel, which has 2 to 9 times the speed of fp32 and no public API in PyTorch."""
    packed_weight = torch.ops.onednn.qlinear_prepack(quantized_weight, None)
    weight_scale = torch.ones(1)
    weight_zero_point = torch.zeros(1, dtype=torch.long)
    operator = torch.ops.onednn.qlinear_pointwise.default
    return lambda inputs: operator(
        inputs, 1.0, 0, packed_weight, weight_scale, weight_zero_point, None, 1.0, 0, torch.float32, "none", [], ""
    )


def _create_fallback_matmul(quantized_weight: torch.Tensor) -> Matmul:
    """Compute the same sums in fp32, which represents them exactly: they are integers far below 2²⁴."""
    weight = quantized_weight.float()
    return lambda inputs: torch.nn.functional.linear(inputs.float(), weight)


def create_int8_matmul(quantized_weight: torch.Tensor) -> Matmul:
    """Return a function that computes `inputs @ quantized_weight.T` exactly, from uint8 and int8 to fp32."""
    if not torch.backends.mkl.is_available():
        return _create_fallback_matmul(quantized_weight)
    try:
        matmul = _create_onednn_matmul(quantized_weight)
        matmul(torch.zeros(INT8_ROW_MULTIPLE, quantized_weight.shape[1], dtype=torch.uint8))
    except (AttributeError, RuntimeError):
        _log_fallback("onednn.qlinear_pointwise")
        return _create_fallback_matmul(quantized_weight)
    return matmul
