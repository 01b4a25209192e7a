"""Keys that are made at the node."""

import base64
import shutil
import stat
from pathlib import Path

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from fedflower import InputError
from fedflower.engines.grpc.certificates import PEM, common_name, load_credentials, read_own_key
from fedflower.engines.grpc.grid import listen
from fedflower.engines.grpc.identity import Identity
from fedflower.engines.grpc.revocation import Revocations
from tests.cli.test_certs import certificate, contents, days_left, hosts, run
from tests.engines.grpc.peers import start_node, until


def enrol(node, folder, flags=""):
    shown = run(f"{folder} --request {node}"), run(f"c --sign {folder}/{node}.csr {flags}")
    for name in ("node.crt", "ca.crt"):
        shutil.copy(Path("c", node, name), folder)
    return shown


def write_request(file, name="client-1", key=None, extension=None):
    subject = common_name(name) if isinstance(name, str) else name
    draft = x509.CertificateSigningRequestBuilder(subject)
    draft = draft.add_extension(extension, critical=False) if extension else draft
    request = draft.sign(key or ec.generate_private_key(ec.SECP256R1()), hashes.SHA256())
    Path(file).write_bytes(request.public_bytes(PEM))
    return request


def test_nodes_with_their_own_keys_connect_and_the_ca_holds_none():
    for node in ("cloud", "edge-0", "client-0"):
        asked, signed = enrol(node, node, "--host 127.0.0.1 --days 9")
        assert asked.splitlines()[1] in signed.splitlines()  # the fingerprint
        assert f"Signed {node}: " in signed
        assert stat.S_IMODE(Path(node, "node.key").stat().st_mode) == 0o600
    assert [name for name, text in contents().items() if b"PRIVATE" in text] == ["c/ca.key"]
    assert (days_left("edge-0"), "127.0.0.1" in hosts("edge-0")) == (9, True)
    with listen(0, Identity("edge"), load_credentials("edge-0", "edge")) as grid:
        start_node(grid.port, credentials=load_credentials("client-0", "client"))
        until(grid.get_node_ids)
    run("made --clients 1")  # a signed certificate has the rights of one that is made whole
    made = load_credentials("made", "client", 0).certificate
    ours, theirs = certificate("client-0"), x509.load_pem_x509_certificate(made)
    assert [x.oid for x in ours.extensions] == [x.oid for x in theirs.extensions]
    assert not ours.extensions.get_extension_for_class(x509.BasicConstraints).value.ca


@pytest.mark.parametrize("was_made_here", [False, True])
def test_a_revoked_node_comes_back_only_with_a_new_request(was_made_here):
    run("c --clients 1" if was_made_here else "c")
    if was_made_here:
        run("c --revoke client-0")
    enrol("client-0", "old")
    assert not Path("c/client-0/node.key").exists()
    run("c --renew all --days 3")
    assert certificate("client-0").public_key() == read_own_key(Path("old/node.key")).public_key()
    assert "makes a new --request" in run("c --revoke client-0")
    run("c --renew all --clients 1")
    for line in ("c --renew client-0", "c --sign old/client-0.csr"):
        with pytest.raises(InputError, match="revoked"):
            run(line)
    enrol("client-0", "new")
    assert not Path("c/client-0/node.key").exists()
    listed = Revocations(load_credentials("c", "cloud"), print)
    held = (load_credentials(folder, "client").certificate for folder in ("old", "new"))
    assert list(map(listed.is_revoked, held)) == [True, False]


def test_no_key_is_replaced_and_a_folder_that_is_not_ready_says_so():
    run("c")
    first, key = run("site --request client-0"), Path("site/node.key").read_bytes()
    assert run("site --request client-0") == first
    with pytest.raises(InputError, match="which --sign makes at the CA"):
        load_credentials("site", "client")
    for line, reason in [
        ("site --request client-1", "no key or certificate is replaced"),
        ("c --request client-1", "no key or certificate is replaced"),
        ("c/cloud --request cloud", "no key or certificate is replaced"),
        ("site", "no ca.key"),
        ("site --sign site/client-0.csr", "no ca.key"),
        ("new --request leeds", "as client-3"),
        ("new --request edge-0 --host a.example", "no other flag"),
        ("c/ca.crt --request edge-0", "Cannot write a key"),
    ]:
        with pytest.raises(InputError, match=reason):
            run(line)
    assert Path("site/node.key").read_bytes() == key
    enrol("client-0", "site")
    with pytest.raises(InputError, match="which --request made at the node"):
        load_credentials("c", "client", 0)


def test_a_bad_request_is_refused_and_nothing_is_signed():
    run("c --clients 1")
    before, good = contents(), write_request("good.csr")
    der = good.public_bytes(serialization.Encoding.DER).replace(b"client-1", b"client-2")
    lines = Path("good.csr").read_bytes().splitlines()
    Path("changed.csr").write_bytes(b"\n".join([lines[0], base64.b64encode(der), lines[-1]]))
    write_request("ca.csr", "client-2", extension=x509.BasicConstraints(True, None))
    write_request(
        "host.csr", "client-2", extension=x509.SubjectAlternativeName([x509.DNSName("a")])
    )
    write_request("two.csr", x509.Name([*common_name("client-2"), *common_name("edge-0")]))
    write_request("nobody.csr", "\x1b[2Jleeds")
    write_request("curve.csr", "client-2", ec.generate_private_key(ec.SECP384R1()))
    write_request("client-2.csr", "edge-0")
    write_request("leeds.csr", "edge-0")
    write_request("taken.csr", "client-0")
    write_request("twice.csr", "client-1")
    write_request("cloud.csr", "cloud")
    write_request("borrowed.csr", "client-2", read_own_key(Path("c/client-0/node.key")))
    for file, reason in {
        "changed.csr": "not signed by its own key",
        "ca.csr": "asks for extensions",
        "host.csr": "asks for extensions",
        "two.csr": "not one node",
        "nobody.csr": r"x1b\[2Jleeds', and not one node",
        "curve.csr": "P-256",
        "client-2.csr": "rename it edge-0.csr",
        "leeds.csr": "rename it edge-0.csr",
        "taken.csr": "first --revoke client-0",
        "twice.csr": "another key has that name",
        "cloud.csr": "only a new CA",
        "borrowed.csr": "in use under another name",
        "c/client-0/node.key": "not a signing request",
        "absent.csr": "Cannot read",
        "good.csr --revoke client-0": "a second command",
    }.items():
        with pytest.raises(InputError, match=reason):
            run(f"c --sign good.csr --sign {file}")
    assert contents() == before


def test_a_request_survives_e_mail_and_may_be_signed_again():
    run("site --request edge-0")
    text = Path("site/edge-0.csr").read_text().replace("\n", "\r\n")
    Path("Edge-0(1).txt").write_bytes(f"Here it is:\r\n{text}Regards".encode("utf-8-sig"))
    run("c --sign Edge-0(1).txt --host a.example")
    run("c --sign site/edge-0.csr --days 2")
    assert (days_left("edge-0"), "a.example" in hosts("edge-0")) == (2, True)
