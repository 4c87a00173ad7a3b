"""Fixtures for the tests of `stancelab.lightning`."""

import sys
from pathlib import Path

import pytest
import torch


@pytest.fixture(autouse=True)
def single_torch_thread():
    """Run torch on one thread, which is deterministic and faster for tiny nets."""
    original_thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(original_thread_count)


@pytest.fixture
def write_user_module(monkeypatch):
    """Return a function that writes source code to mynets.py. The module is unloaded after the test."""
    monkeypatch.setattr(sys, "path", sys.path.copy())
    yield lambda source_code: Path("mynets.py").write_text(source_code, encoding="utf-8")
    sys.modules.pop("mynets", None)
