"""A node's certificate, checked before use: a peer that refuses one only closes the socket."""

import contextlib
import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import TypeVar

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.types import PrivateKeyTypes
from cryptography.hazmat.primitives.serialization import load_pem_private_key

from fedflower.core import files
from fedflower.core.periodic import repeated
from fedflower.engines.grpc.identity import Identity, Role
from fedflower.errors import InputError

NODE_FILES = CA_CERTIFICATE, CERTIFICATE, KEY = "ca.crt", "node.crt", "node.key"
DOMAIN = "fedflower.invalid"  # reserved, so no real host has such a name
EXPIRY_NOTICE, REMINDER_SECONDS = timedelta(days=30), 86400.0
PEM = serialization.Encoding.PEM

T = TypeVar("T")


@dataclass(frozen=True)
class Credentials:
    """A node's certificate and key, and the CA that it trusts, as PEM."""

    identity: Identity
    authority: bytes = field(repr=False)
    certificate: bytes = field(repr=False)
    key: bytes = field(repr=False)
    folder: Path | None = None

    def require_usable(self, identity: Identity) -> None:
        """Raise ``InputError`` unless ``identity`` can use them now."""
        if identity != self.identity:
            raise InputError(f"The certificate is that of {self.identity}, not of {identity}.")
        require_current_authority(x509.load_pem_x509_certificate(self.authority))
        if fault := out_of_date(x509.load_pem_x509_certificate(self.certificate)):
            raise InputError(
                f"The certificate of {identity} {fault}. Check this machine's clock, or renew it "
                f"with: fedflower certs DIR --renew {identity}"
            )


def load_credentials(folder: str | Path, role: Role, number: int | None = None) -> Credentials:
    """Read and check a node's files.

    ``folder`` is the node's own, where the certificate fixes the number, or the whole folder
    that ``fedflower certs`` made.
    """
    folder = _node_folder(files.absolute(folder), role, number)
    if any(folder.glob("*.csr")) and not all((folder / x).exists() for x in NODE_FILES):
        raise InputError(
            f"{folder} needs {KEY}, which --request made at the node, and beside it {CERTIFICATE} "
            f"and {CA_CERTIFICATE}, which --sign makes at the CA. Copy those two to the node."
        )
    authority, authority_pem = read_certificate(folder / CA_CERTIFICATE)
    certificate, certificate_pem = read_certificate(folder / CERTIFICATE)
    if not is_issued_by(certificate, authority):
        raise InputError(
            f"{folder / CERTIFICATE} was not issued by the CA in {CA_CERTIFICATE}. "
            "All nodes need their files from the same fedflower certs folder."
        )
    key_pem = read_key(folder / KEY, certificate)[1]
    holder = holder_of(certificate)
    if holder is None:
        raise InputError(f"{folder / CERTIFICATE} names no cloud, edge-N or client-N.")
    if holder.role != role or number not in (None, holder.number):
        wanted = f"the role {role}" if number is None else Identity(role, number)
        raise InputError(f"{folder / CERTIFICATE} is for {holder}, not for {wanted}.")
    credentials = Credentials(holder, authority_pem, certificate_pem, key_pem, folder)
    credentials.require_usable(holder)
    return credentials


def server_name(child: Role, host: str | None) -> str:
    """Return the name that a certificate needs to be the parent of such a node at ``host``.

    A gRPC dialler cannot see its peer's certificate; it can only demand one name of it. So
    that name holds the right to be the parent as well as the host. ``None`` is any host.
    """
    label = "*" if host is None else hashlib.sha256(host.encode()).hexdigest()[:32]
    return f"{label}.parent-of-{child}.{DOMAIN}"


def holder_of(certificate: x509.Certificate) -> Identity | None:
    """Return the node that a certificate names."""
    names = certificate.subject.get_attributes_for_oid(x509.NameOID.COMMON_NAME)
    return Identity.named(str(names[0].value)) if len(names) == 1 else None


def is_issued_by(certificate: x509.Certificate, authority: x509.Certificate) -> bool:
    """Return whether the CA signed the certificate."""
    try:
        certificate.verify_directly_issued_by(authority)
    except (ValueError, TypeError, InvalidSignature):
        return False
    return True


def require_current_authority(authority: x509.Certificate) -> None:
    """Raise ``InputError`` if a CA's own certificate is out of date."""
    if fault := out_of_date(authority):
        raise InputError(
            f"The CA's certificate {fault}. Check this machine's clock, or give all nodes files "
            "from a new fedflower certs folder."
        )


def expires_soon(certificate: x509.Certificate) -> bool:
    """Tell whether a certificate is in its last 30 days and in the last quarter of its life."""
    start, end = certificate.not_valid_before_utc, certificate.not_valid_after_utc
    return end - datetime.now(UTC) < min(EXPIRY_NOTICE, (end - start) / 4)


def warn_of_expiry(pem: bytes, say: Callable[[str], None]) -> None:
    """Log a warning if a node's certificate expires soon."""
    certificate = x509.load_pem_x509_certificate(pem)
    if expires_soon(certificate):
        node, end = holder_of(certificate), certificate.not_valid_after_utc
        say(
            f"Warning: the certificate of {node} is valid only until {end:%Y-%m-%d %H:%M} UTC. "
            f"Renew it with: fedflower certs DIR --renew {node}"
        )


def watching_expiry(
    credentials: Credentials | None, say: Callable[[str], None]
) -> contextlib.AbstractContextManager[None]:
    """Check this node's certificate now, and once a day until the block ends."""
    if credentials is None:
        return contextlib.nullcontext()

    def check() -> float:
        warn_of_expiry(credentials.certificate, say)
        return REMINDER_SECONDS

    return repeated(check, "certificate")


def read_certificate(path: Path) -> tuple[x509.Certificate, bytes]:
    """Return a certificate and its PEM."""
    return _read(path, x509.load_pem_x509_certificate, "a certificate")


def read_key(path: Path, certificate: x509.Certificate) -> tuple[PrivateKeyTypes, bytes]:
    """Return the private key of a certificate, and its PEM."""
    key, pem = _read_any_key(path)
    if key.public_key() != certificate.public_key():
        raise InputError(f"{path} is not the key of the certificate beside it.")
    return key, pem


def read_own_key(path: Path) -> ec.EllipticCurvePrivateKey:
    """Return a key that ``write_key`` wrote."""
    if not isinstance(key := _read_any_key(path)[0], ec.EllipticCurvePrivateKey):
        raise InputError(f"{path} was not made by fedflower certs.")
    return key


def new_key() -> ec.EllipticCurvePrivateKey:
    """Return a key for a node or a CA."""
    return ec.generate_private_key(ec.SECP256R1())


def write_key(path: Path, key: ec.EllipticCurvePrivateKey) -> None:
    """Write a key to a private file."""
    pem = key.private_bytes(PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    files.replace(path, pem)


def publish(path: Path, pem: bytes) -> None:
    """Write a file that holds no secret. A node may run as another user than this command."""
    files.replace(path, pem)
    path.chmod(0o644)


def common_name(name: str) -> x509.Name:
    """Return the subject that has only this name."""
    return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])


def _read_any_key(path: Path) -> tuple[PrivateKeyTypes, bytes]:
    return _read(path, lambda pem: load_pem_private_key(pem, None), "an unencrypted key")


def _read(path: Path, parse: Callable[[bytes], T], kind: str) -> tuple[T, bytes]:
    try:
        pem = path.read_bytes()
        return parse(pem), pem
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, TypeError, UnsupportedAlgorithm, x509.InvalidVersion):
        raise InputError(f"{path} is not {kind} in PEM form.") from None


def _node_folder(folder: Path, role: Role, number: int | None) -> Path:
    try:
        names = {path.name for path in folder.iterdir()}
    except OSError as error:
        raise InputError(f"Cannot read the certificates in {folder}: {error.strerror}.") from None
    if names & {CERTIFICATE, KEY}:
        return folder
    if not any(map(Identity.named, names)):
        raise InputError(f"{folder} has no {CERTIFICATE}. Make certificates with fedflower certs.")
    if number is None and role != "cloud":
        raise InputError(
            f"{folder} is the folder of all nodes. Give the {role}'s id, or its own folder, "
            f"such as {folder / str(Identity(role))}."
        )
    name = str(Identity(role, number or 0))
    if name not in names:
        raise InputError(f"{folder} has nothing for {name}. Add it with fedflower certs.")
    return folder / name


def out_of_date(certificate: x509.Certificate) -> str | None:
    """Return how a certificate is out of date, if it is."""
    start, end = certificate.not_valid_before_utc, certificate.not_valid_after_utc
    now = datetime.now(UTC)
    if now < start:
        return f"is not valid until {start:%Y-%m-%d %H:%M} UTC"
    return f"expired on {end:%Y-%m-%d %H:%M} UTC" if now > end else None
