"""Detects whether a device computes bf16 in hardware."""

from functools import cache

import torch


def has_native_bf16(device: torch.device) -> bool:
    """Return whether `device` has bf16 instructions. Emulated bf16 is slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and _has_cpu_bf16()


def should_use_bf16(precision: str, device: torch.device) -> bool:
    """Return whether the setting `precision` selects bf16 on `device`."""
    return has_native_bf16(device) if precision == "auto" else precision.startswith("bf16")


@cache
def _has_cpu_bf16() -> bool:
    # torch has no public API for this. If the private one is missing, fp32 is the safe default.
    has_instructions = getattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)()
    return bool(has_instructions and torch.backends.cpu.get_cpu_capability() == "AVX512")
