"""Fixtures for the tests of `model=llm`."""

import logging

import pytest

from tests.fake_llm_server import FakeLlmServer
from tests.models.llm.llm_helpers import make_model


@pytest.fixture(autouse=True)
def isolated_environment(tmp_path, monkeypatch):
    """An empty response cache, and no API key."""
    monkeypatch.setenv("STANCELAB_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("STANCELAB_LLM_KEY", raising=False)


@pytest.fixture
def server():
    with FakeLlmServer() as running_server:
        yield running_server


@pytest.fixture
def model(server):
    return make_model(server)


@pytest.fixture
def captured_log(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("stancelab"), "propagate", True)
    return caplog
