import pytest

from fedflower.engines.grpc import dialler
from fedflower.engines.grpc.authority import Authority
from fedflower.engines.grpc.certificates import load_credentials
from fedflower.engines.grpc.identity import Identity
from tests.engines.grpc.peers import CLIENT, CLOUD, EDGE, OTHER


@pytest.fixture(autouse=True)
def _quick_redials(monkeypatch):
    monkeypatch.setattr(dialler, "SHORTEST_PAUSE", 0.01)
    monkeypatch.setattr(dialler, "LONGEST_PAUSE", 0.05)


class RoundDriver(Authority):
    def __init__(self, folder):
        super().__init__(folder)
        for node in (CLOUD, EDGE, Identity("edge", 1), CLIENT, OTHER):
            self.add(node, [], 1)

    def __getitem__(self, node):
        return load_credentials(self.folder, node.role, node.number)

    def pem(self, node, name):
        return (self.folder / str(node) / name).read_bytes()


@pytest.fixture
def ours(tmp_path):
    return RoundDriver(tmp_path / "ours")


@pytest.fixture
def theirs(tmp_path):
    return RoundDriver(tmp_path / "theirs")
