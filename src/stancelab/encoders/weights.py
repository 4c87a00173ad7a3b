"""Memory-maps safetensors files as NumPy arrays.

The safetensors library returns a view only as a torch tensor, and importing torch takes longer than encoding a post.
"""

import json
from pathlib import Path
from typing import Any

import numpy as np

_HEADER_SIZE_BYTES = 8
# NumPy has no bf16, so those values are mapped as their bits, which `convert_to_fp32` decodes.
_BF16_BITS_DTYPE = np.dtype("<u2")
_DTYPE_BY_NAME: dict[str, Any] = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": _BF16_BITS_DTYPE, "I8": "i1"}


def memory_map_arrays(path: Path) -> dict[str, np.ndarray]:
    """Return copy-on-write views of the floating-point and int8 arrays in a valid safetensors file."""
    file_bytes = np.asarray(np.memmap(path, np.uint8, "c"))
    data_offset = _HEADER_SIZE_BYTES + int.from_bytes(file_bytes[:_HEADER_SIZE_BYTES].tobytes(), "little")
    entry_by_name = json.loads(file_bytes[_HEADER_SIZE_BYTES:data_offset].tobytes())
    entry_by_name.pop("__metadata__", None)
    arrays = {}
    for name, entry in entry_by_name.items():
        if entry["dtype"] in _DTYPE_BY_NAME:
            start, end = entry["data_offsets"]
            array_bytes = file_bytes[data_offset + start : data_offset + end]
            arrays[name] = array_bytes.view(_DTYPE_BY_NAME[entry["dtype"]]).reshape(entry["shape"])
    return arrays


def convert_to_fp32(array: np.ndarray) -> np.ndarray:
    """Return an fp32 copy of a floating-point array from `memory_map_arrays`, or of a part of one."""
    if array.dtype == _BF16_BITS_DTYPE:
        return (array.astype(np.uint32) << 16).view(np.float32)
    return array.astype(np.float32)
