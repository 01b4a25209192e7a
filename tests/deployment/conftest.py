import pytest

from fedflower.client import deployed


@pytest.fixture(autouse=True)
def _no_client_is_warm(monkeypatch):
    monkeypatch.setattr(deployed, "_loaders", {})
