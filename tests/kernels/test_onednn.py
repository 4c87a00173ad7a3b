"""The private oneDNN operators are used on x86, and their absence is logged."""

import platform

import pytest
import torch
from torch.overrides import TorchFunctionMode

from stancelab.kernels import onednn

pytestmark = pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="needs an x86 processor")


def get_operator_names(function, *arguments):
    operator_names = set()

    class OperatorRecorder(TorchFunctionMode):
        def __torch_function__(self, operator, types, args=(), kwargs=None):
            operator_names.add(str(operator))
            return operator(*args, **(kwargs or {}))

    with OperatorRecorder():
        function(*arguments)
    return operator_names


@torch.inference_mode()
def test_apply_linear_in_prediction_runs_in_onednn():
    inputs = torch.ones(2, 3)
    weight = torch.ones(4, 3)
    onednn.apply_linear(inputs, weight)  # The first call also runs the operator to detect whether it works.
    assert "mkldnn._linear_pointwise.default" in get_operator_names(onednn.apply_linear, inputs, weight)


def test_int8_matmul_runs_in_onednn():
    matmul = onednn.create_int8_matmul(torch.ones(16, 16, dtype=torch.int8))
    assert "onednn.qlinear_pointwise.default" in get_operator_names(matmul, torch.ones(8, 16, dtype=torch.uint8))


def test_int8_matmul_logs_fallback_once(monkeypatch):
    warnings = []
    monkeypatch.setattr(torch.ops.onednn, "qlinear_prepack", lambda *_: torch.ops.onednn.missing_operator)
    monkeypatch.setattr(onednn.log, "warning", lambda message, *values: warnings.append(message % values))
    onednn._log_fallback.cache_clear()
    for _ in range(2):
        onednn.create_int8_matmul(torch.ones(16, 16, dtype=torch.int8))
    assert len(warnings) == 1
    assert "onednn.qlinear_pointwise" in warnings[0]
