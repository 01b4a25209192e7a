import pytest

from fedflower import InputError
from fedflower.engines.grpc.addresses import Address
from fedflower.engines.grpc.identity import Identity


def test_names_and_node_ids_are_fixed_and_invert():
    known = {"cloud": 1, "edge-0": 1_000_000, "edge-999999": 1_999_999, "client-3": 2_000_003}
    for name, node_id in known.items():
        identity = Identity.of_node(node_id)
        assert (str(identity), identity.node_id) == (name, node_id)
        assert Identity.named(name) == identity


@pytest.mark.parametrize("name", ["", "cloud-0", "edge", "edge-01", "client--1", "client-3\n"])
def test_a_node_has_one_name(name):
    assert Identity.named(name) is None


@pytest.mark.parametrize("parts", [("client", -1), ("edge", 10**6), ("cloud", 1), ("king", 0)])
def test_an_impossible_identity_is_refused(parts):
    with pytest.raises(InputError):
        Identity(*parts)


@pytest.mark.parametrize(
    ("text", "spelled", "is_local"),
    [
        (80, "127.0.0.1:80", True),
        (":80", "127.0.0.1:80", True),
        ("LocalHost:0", "localhost:0", True),
        ("[0:0::1]:80", "[::1]:80", True),
        ("Cloud.Example.:80", "cloud.example:80", False),
        ("192.0.2.1:65535", "192.0.2.1:65535", False),
    ],
)
def test_addresses(text, spelled, is_local):
    assert (str(Address.parse(text)), Address.parse(text).is_local) == (spelled, is_local)


@pytest.mark.parametrize("text", ["", "host", "host:", "::1:80", "a:65536", "http://a:80", "a b:1"])
def test_what_is_no_address_is_refused(text):
    with pytest.raises(InputError, match="not an address"):
        Address.parse(text)
