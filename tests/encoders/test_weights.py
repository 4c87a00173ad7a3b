"""Memory-mapped weights equal those that the safetensors library loads."""

from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from stancelab.encoders.weights import convert_to_fp32, memory_map_arrays


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
def test_map_arrays_reads_each_float_type(dtype):
    weight = torch.linspace(-3, 3, 15).view(5, 3).to(dtype)
    save_file({"position_ids": torch.arange(3), "weight": weight}, "model.safetensors", {"format": "pt"})
    arrays = memory_map_arrays(Path("model.safetensors"))
    assert list(arrays) == ["weight"]
    np.testing.assert_array_equal(convert_to_fp32(arrays["weight"][[4, 0]]), weight[[4, 0]].float())
