"""A parent that cheats. Each time the honest clients stop, and hand over nothing that unmasks."""

import pytest

from fedflower.deployment.secure_site import CertifiedSigner
from fedflower.engines.grpc.authority import Authority
from fedflower.engines.grpc.certificates import load_credentials
from fedflower.engines.grpc.identity import Identity
from strategies.secure import ProtocolError, fixed_point, keys, member
from strategies.secure.messages import Delivery, SignedKeys
from strategies.tier import MethodRequest, Statistics
from tests.strategies.secure.cheat import Parent
from tests.strategies.secure.parties import Clients, failures, one_round, signer, whole_numbers


def all_stopped(parent, words, clients=None):
    """Check the refusals, and that no later message gets an answer."""
    clients = parent.everyone if clients is None else clients
    assert all(words in parent.refusals[k] for k in clients), parent.refusals
    assert not parent.each(clients, lambda _: Delivery(shares={}), None)
    assert not parent.confirm(parent.everyone, clients)
    assert not parent.unmask(dict.fromkeys(parent.everyone, b""), clients)
    assert not [k for k in clients if parent.grid._contexts[k + 2].state.array_records]


def with_changed(signed, by=None, **changes):
    changed = signed.keys.model_copy(update=changes)
    if by is None:
        return signed.model_copy(update={"keys": changed})
    signature = by.sign(member._signed_keys(changed))
    return SignedKeys(keys=changed, certificate=by.certificate, signature=signature)


def test_an_honest_parent_gets_one_share_of_each_member_once():
    parent = Parent()
    signatures = parent.confirm(list(parent.up_to_inputs()))
    assert [len(each.shares) for each in parent.unmask(signatures).values()] == [6] * 6
    assert not parent.unmask(signatures)


def test_it_tells_some_that_a_client_dropped_out_and_others_that_it_did_not():
    parent = Parent()
    parent.up_to_inputs()
    with_victim = parent.confirm(parent.everyone, [0, 1, 2])
    without = parent.confirm([1, 2, 3, 4, 5], [3, 4, 5])
    assert not parent.unmask(with_victim | without, [0, 1, 2])
    assert not parent.unmask(without, [3, 4, 5])
    all_stopped(parent, "is false", [0, 1, 2])
    all_stopped(parent, "only 3 signed the list of survivors, of the 5 needed", [3, 4, 5])
    assert not parent.grid.replies("unmasking")


def test_it_asks_for_a_second_list():
    parent = Parent()
    parent.up_to_inputs()
    signatures = parent.confirm(parent.everyone)
    assert not parent.confirm([1, 2, 3, 4, 5])
    assert not parent.unmask(signatures, [1, 2, 3, 4, 5])
    all_stopped(parent, "not at the step 'consistency'", [1, 2, 3, 4, 5])


def test_it_tells_everybody_that_a_client_dropped_out_and_never_gets_its_seed():
    parent = Parent()
    advertised = parent.advertise()
    parent.share(advertised)
    parent.collect()
    signatures = parent.confirm([1, 2, 3, 4, 5], parent.everyone)
    all_stopped(parent, "it is said to have dropped out", [0])
    secret = keys.combine({k: each.shares[0] for k, each in parent.unmask(signatures).items()})
    assert keys.KeyPair(secret).public == advertised[0].keys.mask_key  # so its own mask stays
    assert not parent.confirm(parent.everyone)


def test_it_says_that_nearly_all_dropped_out():
    parent = Parent()
    parent.share(parent.advertise())
    assert not parent.collect([0], senders=[1])
    all_stopped(parent, "only 2 shared their keys, of the 5 needed", [0])
    parent.collect([1, 2, 3, 4, 5])
    assert not parent.confirm([1, 2])
    all_stopped(parent, "only 2 sent their input, of the 5 needed", [1, 2])


@pytest.mark.parametrize("key", ["mask_key", "message_key"])
@pytest.mark.parametrize(
    ("by", "words"),
    [
        (None, "the signature of client-5 is false"),
        ((5, "client", "another"), "client-5 has no client's certificate from this CA"),
        ((5, "edge"), "client-5 has no client's certificate from this CA"),
        ((9,), "client-5 has no client's certificate from this CA"),
    ],
)
def test_it_swaps_a_key(key, by, words):
    parent = Parent()
    *others, last = parent.advertise()
    forged = with_changed(last, by and signer(*by), **{key: keys.KeyPair(bytes(16)).public})
    assert not parent.share([*others, forged])
    all_stopped(parent, words, range(5))
    all_stopped(parent, "lacks the keys that it has just made", [5])


def test_it_fills_the_group_with_itself_or_with_one_accomplice():
    parent = Parent()
    [victim, other] = parent.advertise([0, 1])
    assert not parent.share([victim, with_changed(other, signer(0, "edge"), name="edge-0")], [0])
    all_stopped(parent, "edge-0 has no client's certificate", [0])
    parent = Parent(min_groups={0: 3})
    assert not parent.share(parent.advertise([0, 1, 1]), [0], least=3)
    all_stopped(parent, "in the group twice", [0])


def test_it_uses_a_revoked_certificate(tmp_path):
    issuer = Authority(tmp_path / "certs")
    for k in range(2):
        issuer.add(Identity("client", k), [], 1)
    own, thief = (CertifiedSigner(load_credentials("certs", "client", k), print) for k in range(2))
    own.verify("client-1", thief.certificate, b"keys", thief.sign(b"keys"))
    [path] = issuer.revoke([Identity("client", 1)])
    path.rename("certs/client-0/revoked.crl")
    with pytest.raises(ProtocolError, match="revoked"):
        own.verify("client-1", thief.certificate, b"keys", thief.sign(b"keys"))


@pytest.mark.parametrize("difference", [{"model": 1e-30}, {"server_round": 2}, {"group_id": "2"}])
def test_it_sends_two_models(difference):
    parent = Parent()
    assert not parent.share(parent.advertise([0], **difference) + parent.advertise([1, 2, 3, 4, 5]))
    all_stopped(parent, "was sent another model, round or setting")


def test_it_declares_statistics_without_arrays():
    parent = Parent(1)
    request = parent.request(0)
    MethodRequest(statistics=Statistics({})).write(request)
    assert not parent.ask(0, request)
    all_stopped(parent, "a malformed message")


def test_it_forms_too_small_a_group():
    parent = Parent(min_groups={0: 4, 1: 4})
    advertised = parent.advertise()
    assert not parent.share(advertised[:3], [0], least=4)
    assert not parent.share(advertised[:4], [1], least=3)  # one of the four could then drop out
    assert not parent.share(advertised[2:3], [2])
    all_stopped(parent, "could be of 3 client(s), and it needs 4", [0, 1])
    all_stopped(parent, "could be of 1 client(s), and it needs 2", [2])


def test_it_shows_clients_different_groups():
    parent = Parent()
    advertised = parent.advertise()
    parent.sealed = parent.share(advertised[:3], [0]) | parent.share(advertised, [1, 2, 3, 4, 5])
    assert not parent.collect([0], senders=[1, 2])
    all_stopped(parent, "are not for this sum", [0])


def test_it_replays_a_rounds_messages():
    parent = Parent()
    parent.honestly()
    recorded = [(step, k, message) for step, k, message, _ in parent.grid.seen]
    parent.grid.seen.clear()
    for _, k, message in recorded:
        parent.ask(k, message.content)
    all_stopped(parent, "lacks the keys that it has just made")
    assert not parent.grid.replies("share keys")


def test_it_replays_old_shares_or_signatures_in_a_new_sum():
    parent = Parent()
    signatures = parent.confirm(list(parent.up_to_inputs()))
    old = parent.sealed
    new = parent.share(parent.advertise(), least=6)
    parent.sealed = old
    assert not parent.collect([0])
    all_stopped(parent, "are not for this sum", [0])
    parent.sealed = new
    parent.confirm(parent.everyone, list(parent.collect([1, 2, 3, 4, 5])))
    assert not parent.unmask(signatures, [1, 2, 3, 4, 5])
    all_stopped(parent, "is false", [1, 2, 3, 4, 5])


@pytest.mark.parametrize(("members", "least"), [(5, 5), (6, 2)])
def test_it_repeats_a_round_in_order_to_leave_one_client_out(members, least):
    parent = Parent()
    parent.honestly()
    assert not parent.share(parent.advertise()[:members], range(members), least)
    all_stopped(parent, "this same update in a sum of other clients", range(members))


def test_it_repeats_a_round_that_an_accomplice_could_have_unmasked_in_a_clients_place():
    parent = Parent()
    parent.share(parent.advertise([0, 1, 2, 3]), [0, 1, 2])  # client 3 gets shares, and sends none
    signatures = parent.confirm(list(parent.collect()))
    assert len(parent.unmask(signatures, [1, 2])) == 2
    assert not parent.share(parent.advertise([0, 4, 5]), [0])
    all_stopped(parent, "this same update in a sum of other clients", [0])


def test_an_accomplice_that_gives_members_different_scales_only_spoils_the_sum(monkeypatch):
    common, calls = fixed_point.common_exponents, iter(range(3))

    def too_coarse_but_for_the_first(*arguments):
        return [e + 64 * bool(k) for k in [next(calls)] for e in common(*arguments)]

    def agreeing(self, place, reply):
        self._revealed[place] = member.messages.read(member.Revealed, reply).model_copy(
            update={"exponents": [16, 8]}
        )

    monkeypatch.setattr(fixed_point, "common_exponents", too_coarse_but_for_the_first)
    monkeypatch.setattr("strategies.secure.parent.GroupSum._take_revealed", agreeing)
    change, report = one_round(Clients(whole_numbers(3)))
    assert not change.any()
    assert "the masks do not cancel" in failures(report)[0]
