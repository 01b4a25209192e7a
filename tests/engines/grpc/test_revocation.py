from pathlib import Path

import pytest
from cryptography import x509

from fedflower import InputError
from fedflower.cli.main import main
from fedflower.engines.grpc.certificates import load_credentials
from fedflower.engines.grpc.revocation import Revocations


def certs(*flags, folder="certs"):
    main(["certs", folder, "--clients=2", *flags])


def certificate(k):
    return Path(f"certs/client-{k}/node.crt").read_bytes()


def at_the_cloud(say=print):
    return Revocations(load_credentials("certs", "cloud"), say)


def test_the_list_is_a_standard_one_and_covers_every_certificate_of_the_key():
    certs()
    stolen = certificate(0)
    certs("--renew=all")
    certs("--revoke=client-0")
    listed = x509.load_pem_x509_crl(Path("certs/revoked.crl").read_bytes())
    authority = x509.load_pem_x509_certificate(Path("certs/ca.crt").read_bytes())
    assert listed.is_signature_valid(authority.public_key())
    assert [x.serial_number for x in listed] == [
        x509.load_pem_x509_certificate(certificate(0)).serial_number
    ]
    assert [*map(at_the_cloud().is_revoked, (stolen, certificate(0), certificate(1)))] == [
        True,
        True,
        False,
    ]
    certs("--renew=all")
    assert at_the_cloud().is_revoked(certificate(0))
    certs("--renew=client-0")
    assert load_credentials("certs", "client", 0).certificate == certificate(0)
    assert [*map(at_the_cloud().is_revoked, (stolen, certificate(0)))] == [True, False]


@pytest.mark.parametrize("fault", ["damaged", "no newer", "another CA's", "empty"])
def test_a_bad_list_is_refused_and_the_last_good_one_outlasts_a_restart(fault):
    certs(), certs("--revoke=client-0"), certs(folder="other")
    older = Path("certs/revoked.crl").read_bytes()
    certs("--revoke=client-1")
    for _ in range(3):
        certs("--revoke=client-0", folder="other")
    said, lists = [], {"no newer": older, "damaged": older[:200], "empty": b""}
    running = at_the_cloud(said.append)
    Path("certs/cloud/revoked.crl").write_bytes(
        lists.get(fault, Path("other/revoked.crl").read_bytes())
    )
    running.read_file(), running.read_file()
    assert len(said) == 2
    assert fault.replace("empty", "damaged") in said[1]
    assert running.is_revoked(certificate(1))
    assert at_the_cloud().is_revoked(certificate(1))


def test_a_cloud_does_not_start_on_a_damaged_list_alone_nor_is_one_extended(capsys):
    certs(), certs("--revoke=client-0")
    for folder in ("certs", "certs/cloud"):
        Path(folder, "revoked.crl").write_text("?")
    with pytest.raises(InputError, match="damaged, and there is no earlier one"):
        at_the_cloud()
    for flag, words in (("client-1", "damaged"), ("cloud", "new CA"), ("client-9", "give one of")):
        with pytest.raises(SystemExit):
            certs(f"--revoke={flag}")
        assert words in capsys.readouterr().err
