"""A federation's certificate authority, kept in a folder with one subfolder for each node."""

import contextlib
import functools
import ipaddress
import secrets
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric.types import CertificatePublicKeyTypes
from cryptography.x509.oid import ExtendedKeyUsageOID

from fedflower.core import files
from fedflower.engines.grpc import certificates
from fedflower.engines.grpc.addresses import canonical_host
from fedflower.engines.grpc.certificates import (
    CA_CERTIFICATE,
    CERTIFICATE,
    KEY,
    PEM,
    common_name,
    new_key,
    publish,
    write_key,
)
from fedflower.engines.grpc.identity import PARENTS, Identity
from fedflower.engines.grpc.revocation import ACCEPTED, LIST, RevocationList, signed_list
from fedflower.engines.grpc.signing_requests import SUFFIX, SigningRequest
from fedflower.errors import InputError, setting_error

CA_KEY, PENDING_CERTIFICATE = "ca.key", ".ca.crt.pending"
CA_DAYS = 7300
CLOCK_SLACK = timedelta(hours=1)  # a new certificate should work on a machine that runs late
LOCAL_HOSTS = ("localhost", "127.0.0.1", "::1")


class Authority:
    """The CA in ``folder``, which is made if the folder has none.

    Hold the folder's lock while using it. A step that fails can be repeated.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        files.make_folder(folder)
        self.is_new = not (folder / CA_KEY).exists()
        if self.is_new:
            if (folder / CA_CERTIFICATE).exists() or (folder / KEY).exists() or self.nodes():
                raise InputError(
                    f"{folder} has a node's files but no {CA_KEY} to sign more. Use the folder "
                    "in which they were made, or a new one."
                )
            _create_ca(folder)
        if (folder / PENDING_CERTIFICATE).exists():
            (folder / PENDING_CERTIFICATE).replace(folder / CA_CERTIFICATE)
        self._certificate, self._pem = certificates.read_certificate(folder / CA_CERTIFICATE)
        certificates.require_current_authority(self._certificate)
        certificates.read_key(folder / CA_KEY, self._certificate)
        self._key = certificates.read_own_key(folder / CA_KEY)

    def nodes(self) -> list[Identity]:
        """Return the nodes that have a folder."""
        named = (Identity.named(path.name) for path in self.folder.iterdir())
        return sorted(filter(None, named), key=lambda node: node.node_id)

    def add(self, node: Identity, hosts: Sequence[str], days: float) -> None:
        """Make a node's folder, which appears whole or not at all."""
        key = new_key()
        with files.building(self.folder / str(node)) as folder:
            write_key(folder / KEY, key)
            signed = self._sign(node, key.public_key(), _names(node, hosts), days)
            publish(folder / CERTIFICATE, signed)
            publish(folder / CA_CERTIFICATE, self._pem)

    def renew(self, node: Identity, hosts: Sequence[str], days: float) -> None:
        """Replace a certificate. The key stays unless revoked, and the hosts unless given."""
        folder, public = self.folder / str(node), self._certificate_of(node).public_key()
        if self.is_revoked(node):
            key = new_key()
            write_key(folder / KEY, key)
            public = key.public_key()
        publish(folder / CERTIFICATE, self._sign(node, public, self._kept_names(node, hosts), days))

    def require_signable(self, requests: Sequence[SigningRequest]) -> None:
        """Refuse a request for a name or with a key that is another's, or with a revoked key."""
        taken = [(x, self._certificate_of(x).public_key()) for x in self.nodes()]
        taken = [(node, key) for node, key in taken if not self.is_revoked(node)]
        for request in requests:
            node, key = request.node, request.key
            if self._revocations and self._revocations.has_key(key):
                fault = "its key has been revoked. It needs a new request, from a new folder"
            elif key == self._key.public_key() or any(x != node and k == key for x, k in taken):
                fault = "its key is in use under another name"
            elif any(x == node and k != key for x, k in taken):
                fault = f"another key has that name. To replace it, first --revoke {node}"
                if node.role == "cloud":
                    fault = "the cloud has another key, which only a new CA can replace"
            else:
                taken.append((node, key))
                continue
            raise InputError(f"The request of {node} is refused: {fault}. Nothing was signed.")

    def sign(self, request: SigningRequest, hosts: Sequence[str], days: float) -> None:
        """Certify a signable request's key. Its copy marks a node whose key is never made here."""
        node, folder = request.node, self.folder / str(request.node)
        is_new = not folder.exists()
        names = _names(node, hosts) if is_new else self._kept_names(node, hosts)
        with files.building(folder) if is_new else contextlib.nullcontext(folder) as place:
            publish(place / f"{node}{SUFFIX}", request.pem)
            if not is_new and self.is_revoked(node):  # or it might be copied over the new key
                (place / KEY).unlink(missing_ok=True)
            publish(place / CA_CERTIFICATE, self._pem)
            publish(place / CERTIFICATE, self._sign(node, request.key, names, days))

    def makes_own_key(self, node: Identity) -> bool:
        """Tell whether a node's certificate came from a signing request."""
        return (self.folder / str(node) / f"{node}{SUFFIX}").exists()

    def revoke(self, nodes: Sequence[Identity]) -> list[Path]:
        """Add the nodes' certificates to the list, and return where it was written."""
        revoked = [self._certificate_of(node) for node in nodes]
        pem = signed_list(self._revocations, revoked, self._certificate, self._key)
        self._revocations = RevocationList(pem, self._certificate)
        paths = [
            folder / LIST for folder in (self.folder, self.folder / "cloud") if folder.is_dir()
        ]
        for path in paths:
            publish(path, pem)
        return paths

    def is_revoked(self, node: Identity) -> bool:
        """Tell whether the certificate in a node's folder has been revoked."""
        return self._revocations is not None and self._certificate_of(node) in self._revocations

    def expiring(self) -> list[Identity]:
        """Return the nodes whose certificates have expired, or soon will."""
        return [x for x in self.nodes() if certificates.expires_soon(self._certificate_of(x))]

    @functools.cached_property
    def _revocations(self) -> RevocationList | None:
        """Return the newest good copy of the list. A new one must never forget an entry."""
        copies = [self.folder / name for name in (LIST, f"cloud/{LIST}", f"cloud/{ACCEPTED}")]
        good, faults = [], []
        for path in filter(Path.exists, copies):
            try:
                good.append(RevocationList(path.read_bytes(), self._certificate))
            except ValueError as error:
                faults.append(f"{path} cannot be used: {error}. Restore it from the cloud's copy.")
        if faults and not good:
            raise InputError(faults[0])
        return max(good, key=lambda each: each.number, default=None)

    def _certificate_of(self, node: Identity) -> x509.Certificate:
        path = self.folder / str(node) / CERTIFICATE
        found = certificates.read_certificate(path)[0]
        ours = certificates.is_issued_by(found, self._certificate)
        if not ours or certificates.holder_of(found) != node:
            raise InputError(f"{path} is not a certificate that this CA gave to {node}.")
        return found

    def _kept_names(self, node: Identity, hosts: Sequence[str]) -> list[x509.GeneralName]:
        names, old = _names(node, hosts), self._certificate_of(node)
        if names and not hosts:
            return list(old.extensions.get_extension_for_class(x509.SubjectAlternativeName).value)
        return names

    def _sign(
        self,
        node: Identity,
        key: CertificatePublicKeyTypes,
        names: list[x509.GeneralName],
        days: float,
    ) -> bytes:
        uses = [ExtendedKeyUsageOID.SERVER_AUTH] if names else []
        uses += [ExtendedKeyUsageOID.CLIENT_AUTH] if PARENTS[node.role] else []
        end = min(datetime.now(UTC) + timedelta(days), self._certificate.not_valid_after_utc)
        signer = x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key())
        draft = (
            _draft(common_name(str(node)), key, end, is_ca=False)
            .issuer_name(self._certificate.subject)
            .add_extension(signer, critical=False)
            .add_extension(x509.ExtendedKeyUsage(uses), critical=False)
        )
        if names:
            draft = draft.add_extension(x509.SubjectAlternativeName(names), critical=False)
        return draft.sign(self._key, hashes.SHA256()).public_bytes(PEM)


def checked_hosts(hosts: Iterable[str]) -> list[str]:
    """Return the hosts in canonical form, as a connecting node names them."""
    checked = []
    for text in hosts:
        host = canonical_host(text)
        # A name in our own domain would give an edge the rights of the cloud.
        if host is None or host.endswith(certificates.DOMAIN):
            raise setting_error("host", text, "give a host name or an IP address, without a port.")
        checked.append(host)
    return checked


def _names(node: Identity, hosts: Sequence[str]) -> list[x509.GeneralName]:
    """Return the names under which a node may be a parent: none for a client."""
    children = [child for child, parents in PARENTS.items() if node.role in parents]
    if not children:
        return []
    known = list(dict.fromkeys([*hosts, *LOCAL_HOSTS]))
    places: Sequence[str | None] = known if hosts else [None]
    ours = [certificates.server_name(child, host) for child in children for host in places]
    # The plain names are for other programs, such as a SuperLink.
    return [_general_name(name) for name in (*ours, *known)]


def _general_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)


def _create_ca(folder: Path) -> None:
    key = new_key()
    name = common_name(f"fedflower CA {secrets.token_hex(4)}")
    draft = _draft(name, key.public_key(), datetime.now(UTC) + timedelta(CA_DAYS), is_ca=True)
    certificate = draft.issuer_name(name).sign(key, hashes.SHA256())
    # The key decides whether there is a CA, so its certificate must be on the disk before it.
    publish(folder / PENDING_CERTIFICATE, certificate.public_bytes(PEM))
    write_key(folder / CA_KEY, key)


def _draft(
    subject: x509.Name, key: CertificatePublicKeyTypes, end: datetime, *, is_ca: bool
) -> x509.CertificateBuilder:
    usage = x509.KeyUsage(
        digital_signature=not is_ca,
        key_cert_sign=is_ca,
        crl_sign=is_ca,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        encipher_only=False,
        decipher_only=False,
    )
    return (
        x509.CertificateBuilder()
        .subject_name(subject)
        .public_key(key)
        .serial_number(x509.random_serial_number())
        .not_valid_before(datetime.now(UTC) - CLOCK_SLACK)
        .not_valid_after(end)
        .add_extension(x509.BasicConstraints(is_ca, 0 if is_ca else None), critical=True)
        .add_extension(usage, critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key), critical=False)
    )
